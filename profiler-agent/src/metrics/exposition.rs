//! What of the metrics outlives a reload.
//!
//! New settings get new [`Metrics`], which count from zero. What the earlier ones had reached is added
//! to them at each scrape, so no counter falls.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use anyhow::Result;
use prometheus::proto::{Metric, MetricFamily, MetricType};
use prometheus::{Registry, TextEncoder};

use super::Metrics;
use super::scrapers::Scrapers;
use super::top::{EXPIRY, MEMORY};
use super::workloads::WorkloadLabels;

/// By name. Each has its description, without series, and those by their labels' values.
type Carried = BTreeMap<String, (MetricFamily, BTreeMap<Vec<String>, Series>)>;

struct Series {
    reached: Metric,
    /// When [`Metrics`] last had it.
    seen: Instant,
}

#[derive(Default)]
pub struct Exposition {
    /// The metrics of the parts that last as long as the agent.
    lasting: Registry,
    max_series: usize,
    carried: Carried,
    scrapers: Scrapers,
    pub labels: WorkloadLabels,
}

impl Metrics {
    /// Also serves what is in `lasting`, and so will those that take over.
    pub fn serve_with(&mut self, lasting: Registry) {
        debug_assert!(count_series(&lasting.gather()) <= Exposition::SERIES);
        self.exposition.lasting = lasting;
    }

    /// Goes on with `next`, from the values that these have reached.
    pub fn hand_over(&mut self, next: Self, now: Instant) {
        let mut last = std::mem::replace(self, next);
        let mut families = last.gather();
        last.exposition.add_carried(&mut families, now);
        let carried = &mut last.exposition.carried;
        for mut family in families {
            if family.get_field_type() == MetricType::GAUGE {
                continue;
            }
            let series = family.take_metric().into_iter();
            let entry = carried.entry(family.name().to_owned());
            let (_, known) = entry.or_insert((family, BTreeMap::new()));
            known.extend(series.map(|reached| (labels(&reached), Series { reached, seen: now })));
        }
        self.exposition = Exposition {
            max_series: self.exposition.max_series,
            ..last.exposition
        };
    }
}

impl Exposition {
    /// The room for the lasting series: those of HTTP, reloads, history and both exporters.
    pub const SERIES: usize = 30;

    pub fn new(max_series: usize) -> Self {
        Self {
            max_series,
            ..Self::default()
        }
    }

    pub fn render(
        &mut self,
        mut families: Vec<MetricFamily>,
        scraper: Option<IpAddr>,
        now: Instant,
    ) -> Result<String> {
        self.add_carried(&mut families, now);
        families.extend(self.lasting.gather());
        self.add_resting(&mut families, now);
        if let Some(scraper) = scraper {
            self.scrapers
                .introduce_new_series(scraper, &mut families, now);
        }
        // Last, because a series stays the same one when its workload's labels change.
        self.labels.add_to(&mut families);
        Ok(TextEncoder::new().encode_to_string(&families)?)
    }

    fn add_carried(&mut self, families: &mut [MetricFamily], now: Instant) {
        for family in families {
            let Some((_, known)) = self.carried.get_mut(family.name()) else {
                continue;
            };
            for metric in family.mut_metric() {
                if let Some(series) = known.get_mut(&labels(metric)) {
                    series.seen = now;
                    add(metric, &series.reached);
                }
            }
        }
        self.carried.retain(|_, (_, known)| {
            known.retain(|_, series| now - series.seen <= MEMORY);
            !known.is_empty()
        });
    }

    /// Series that have not grown since the reload stay, like any that rest, while there is room.
    fn add_resting(&self, families: &mut Vec<MetricFamily>, now: Instant) {
        let mut room = self.max_series.saturating_sub(count_series(families));
        for (name, (description, known)) in &self.carried {
            let resting = known
                .values()
                .filter(|series| series.seen != now && now - series.seen <= EXPIRY);
            for Series { reached, .. } in resting {
                let Some(left) = room.checked_sub(width(reached)) else {
                    return;
                };
                room = left;
                let index = families.iter().position(|family| family.name() == name);
                let index = index.unwrap_or_else(|| {
                    families.push(description.clone());
                    families.len() - 1
                });
                families[index].mut_metric().push(reached.clone());
            }
        }
    }
}

/// The lines that `families` take in a scrape.
fn count_series(families: &[MetricFamily]) -> usize {
    let metrics = families.iter().flat_map(MetricFamily::get_metric);
    metrics.map(width).sum()
}

fn width(metric: &Metric) -> usize {
    match metric.get_histogram().get_bucket().len() {
        0 => 1,
        // With +Inf, the sum and the count.
        buckets => buckets + 3,
    }
}

fn labels(metric: &Metric) -> Vec<String> {
    let pairs = metric.get_label().iter();
    pairs.map(|pair| pair.value().to_owned()).collect()
}

fn add(metric: &mut Metric, earlier: &Metric) {
    let mut counter = metric.get_counter().clone();
    counter.set_value(counter.get_value() + earlier.get_counter().get_value());
    metric.set_counter(counter);

    let (mut histogram, earlier) = (metric.get_histogram().clone(), earlier.get_histogram());
    histogram.set_sample_count(histogram.get_sample_count() + earlier.get_sample_count());
    histogram.set_sample_sum(histogram.get_sample_sum() + earlier.get_sample_sum());
    let mut buckets = histogram.get_bucket().to_vec();
    for (bucket, earlier) in buckets.iter_mut().zip(earlier.get_bucket()) {
        bucket.set_cumulative_count(bucket.cumulative_count() + earlier.cumulative_count());
    }
    histogram.set_bucket(buckets);
    metric.set_histogram(histogram);
}
