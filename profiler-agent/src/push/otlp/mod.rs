//! OTLP profiles: one gzipped request for a window, with a resource for each set of labels.

mod schema;
mod tables;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use prost::Message;

use super::series::Series;
use super::{Request, Window, unix_nanos};
use crate::labels::{self, Label, pod_label_key};
use crate::profile::{State, Weight};
use schema::Value;
use tables::Tables;

/// Labels under the names of OpenTelemetry's semantic conventions. Any other keeps its own.
const CONVENTIONS: [(&str, &str); 9] = [
    ("service", "service.name"),
    ("image_tag", "service.version"),
    ("node", "host.name"),
    ("namespace", "k8s.namespace.name"),
    ("pod", "k8s.pod.name"),
    ("pod_uid", "k8s.pod.uid"),
    ("container", "k8s.container.name"),
    ("container_id", "container.id"),
    ("image", "container.image.name"),
];

pub fn request(window: &Window, all: &[Series<'_>]) -> Request {
    let (mut tables, mut count) = (Tables::default(), 0);
    let pod_labels = &labels::current().pod_labels;
    let resources = all.iter().map(|series| {
        let kinds = [false, true].into_iter();
        let profiles: Vec<_> = kinds
            .filter_map(|of_waits| profile(window, series, of_waits, &mut tables))
            .collect();
        count += profiles.len() as u64;
        let scope = schema::InstrumentationScope {
            name: env!("CARGO_PKG_NAME").into(),
            version: env!("CARGO_PKG_VERSION").into(),
        };
        schema::ResourceProfiles {
            resource: Some(resource(&series.labels, pod_labels)),
            scope_profiles: vec![schema::ScopeProfiles {
                scope: Some(scope),
                profiles,
            }],
        }
    });
    let message = schema::ExportRequest {
        resource_profiles: resources.collect(),
        dictionary: Some(tables.finish()),
    };
    let plain = message.encode_to_vec();
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    let body = gzip.write_all(&plain).and_then(|()| gzip.finish());
    Request {
        query: Vec::new(),
        body: body.expect("writing to memory does not fail"),
        plain_size: plain.len(),
        profiles: count,
    }
}

/// How many profiles the body of a success rejects, and its message.
pub fn partial_success(body: &[u8]) -> (u64, String) {
    let response = schema::ExportResponse::decode(body).unwrap_or_default();
    let partial = response.partial_success.unwrap_or_default();
    let rejected = partial.rejected_profiles.max(0) as u64;
    (rejected, partial.error_message)
}

/// The message in the body of a failure.
pub fn failure(body: &[u8]) -> Option<String> {
    Some(schema::Status::decode(body).ok()?.message)
}

fn resource(labels: &[Label], pod_labels: &[String]) -> schema::Resource {
    let mut attributes = Vec::new();
    let mut add = |key: &str, value: Value| {
        attributes.push(schema::KeyValue {
            key: key.into(),
            value: Some(value.into()),
        })
    };
    for (key, value) in labels {
        let (key, text) = (&**key, Value::String(value.to_string()));
        match key {
            "image_tag" => {
                let values = vec![text.clone().into()];
                let tags = Value::Array(schema::ArrayValue { values });
                add("container.image.tags", tags);
            }
            "node" if labels::get(labels, "pod_uid").is_some() => {
                add("k8s.node.name", text.clone())
            }
            _ => {}
        }
        if let Some((_, name)) = CONVENTIONS.iter().find(|&&(own, _)| own == key) {
            add(name, text);
        } else if let Some(name) = pod_labels.iter().find(|name| pod_label_key(name) == key) {
            add(&format!("k8s.pod.label.{name}"), text);
        } else {
            add(key, text);
        }
    }
    schema::Resource { attributes }
}

/// The samples of `series`, or its waits.
fn profile<'a>(
    window: &'a Window,
    series: &Series<'a>,
    of_waits: bool,
    tables: &mut Tables<'a>,
) -> Option<schema::Profile> {
    // Stacks that the protocol cannot tell apart make one sample.
    let mut samples = IndexMap::<_, Weight, RandomState>::default();
    let mut total = Weight::default();
    for &(stack, weight) in &series.stacks {
        if (stack.state != State::Running) == of_waits {
            let owner = &window.profile.owners[stack.owner as usize];
            let key = (tables.stack(&window.profile, stack), owner.pid, &owner.comm);
            *samples.entry(key).or_default() += weight;
            total += weight;
        }
    }
    if samples.is_empty() {
        return None;
    }
    let mean = total.period / total.samples.max(1);
    // Receivers know CPU time as a count of samples with one period. A reload may change that.
    let counts_samples = !of_waits && window.event.as_ref()?.counts_time;
    let (sample_type, period_type, period) = if of_waits {
        let time = tables.value_type("off_cpu", "nanoseconds");
        (time, time, 0)
    } else if counts_samples {
        let count = tables.value_type("samples", "count");
        (count, tables.value_type("cpu", "nanoseconds"), mean)
    } else {
        let events = tables.value_type(&window.event.as_ref()?.name, "count");
        (events, events, mean)
    };
    let samples = samples
        .into_iter()
        .map(|((stack_index, pid, comm), weight)| {
            let value = if counts_samples {
                weight.samples
            } else {
                weight.period
            };
            schema::Sample {
                stack_index,
                attribute_indices: vec![
                    tables.attribute("process.pid", Value::Int(pid.into())),
                    tables.attribute("thread.name", Value::String(comm.to_string())),
                ],
                values: vec![value as i64],
            }
        });
    // By its ID a receiver knows a profile that comes twice. The field is optional.
    let mut id = vec![0; 16];
    let profile_id = getrandom::fill(&mut id).map_or(Vec::new(), |()| id);
    Some(schema::Profile {
        sample_type: Some(sample_type),
        samples: samples.collect(),
        time_unix_nano: unix_nanos(window.start),
        duration_nano: window.duration().as_nanos() as u64,
        period_type: Some(period_type),
        period: period as i64,
        profile_id,
    })
}
