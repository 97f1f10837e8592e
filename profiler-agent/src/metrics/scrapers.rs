//! Prometheus takes the first value of a series as its baseline, so what a series gained before it
//! was first scraped would be in no rate. Each scraper is therefore shown a new series at its
//! starting value once.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::Instant;

use foldhash::HashMap;
use prometheus::proto::{MetricFamily, MetricType};

use super::top::MEMORY;

/// Past this, the one that has been away longest is forgotten.
const MAX_SCRAPERS: usize = 8;

struct Scraper {
    last_scrape: Instant,
    /// The value that each series last had, and when.
    shown: HashMap<u64, (f64, Instant)>,
}

#[derive(Default)]
pub struct Scrapers(HashMap<IpAddr, Scraper>);

impl Scrapers {
    /// Holds back the growth of the series that were not in this scraper's last scrape.
    pub fn introduce_new_series(
        &mut self,
        address: IpAddr,
        families: &mut [MetricFamily],
        now: Instant,
    ) {
        let last_scrape = self.0.get(&address).map(|scraper| scraper.last_scrape);
        if last_scrape.is_none() && self.0.len() == MAX_SCRAPERS {
            let oldest = self.0.values().map(|scraper| scraper.last_scrape).min();
            self.0
                .retain(|_, scraper| Some(scraper.last_scrape) != oldest);
        }
        let scraper = self.0.entry(address).or_insert(Scraper {
            last_scrape: now,
            shown: HashMap::default(),
        });
        for family in families
            .iter_mut()
            .filter(|family| family.get_field_type() == MetricType::COUNTER)
        {
            let name = family.name().to_owned();
            for series in family.mut_metric() {
                let labels: Vec<_> = series
                    .get_label()
                    .iter()
                    .map(|label| label.value())
                    .collect();
                let key = scraper.shown.hasher().hash_one((&name, labels));
                let mut counter = series.get_counter().clone();
                let (before, when) = scraper
                    .shown
                    .get(&key)
                    .map_or((0.0, None), |&(value, when)| (value, Some(when)));
                if when != last_scrape {
                    counter.set_value(counter.get_value().min(before));
                }
                scraper.shown.insert(key, (counter.get_value(), now));
                series.set_counter(counter);
            }
        }
        scraper.last_scrape = now;
        scraper.shown.retain(|_, (_, when)| now - *when <= MEMORY);
    }
}
