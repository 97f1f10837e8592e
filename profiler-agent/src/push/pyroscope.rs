//! Pyroscope's `/ingest`: one gzipped pprof for each set of labels, which go in the query.

use super::series::Series;
use super::{Request, Window, unix_nanos};
use crate::labels;
use crate::output::{About, Format};
use crate::profile::{Importer, Owner, Profile, Stack};

/// The server's default limit is 2048 bytes.
const MAX_VALUE_CHARS: usize = 500;
/// The server keeps a series for each set of labels, and these add nothing to the names.
const IDS: [(&str, &str); 2] = [("pod_uid", "pod"), ("container_id", "container")];

pub fn request(window: &Window, series: &Series<'_>) -> Request {
    let mut profile = Profile::default();
    let mut copy = Importer::new(&mut profile, &window.profile);
    for &(stack, weight) in &series.stacks {
        let stack = Stack {
            owner: 0,
            ..copy.stack(stack)
        };
        *copy.into.stacks.entry(stack).or_default() += weight;
    }
    // The server would make a series of each thread's name.
    profile.owners.clear();
    profile.owners.insert(Owner::default());

    let about = About {
        time: Some((window.start, window.duration())),
        ..About::default()
    };
    let mut body = Vec::new();
    let written = Format::Pprof.write(&profile, &about, &mut body);
    written.expect("writing to memory does not fail");
    let seconds = |time| (unix_nanos(time) / 1_000_000_000).to_string();
    Request {
        query: vec![
            ("name", name(series)),
            ("from", seconds(window.start)),
            ("until", seconds(window.end)),
            ("format", "pprof".into()),
            ("spyName", "profiler-agent".into()),
        ],
        plain_size: body.len(),
        body,
        profiles: 1,
    }
}

/// `service{key=value,...}`, which has no way to quote.
fn name(series: &Series<'_>) -> String {
    let get = |key| labels::get(&series.labels, key);
    let is_spare = |key: &str| {
        IDS.iter()
            .any(|&(id, name)| key == id && get(name).is_some())
    };
    let labels = series.labels.iter().filter(|(key, _)| !is_spare(key));
    let labels = labels.map(|(key, value)| {
        let key = if &**key == "service" {
            "service_name"
        } else {
            key
        };
        let value: String = value.chars().take(MAX_VALUE_CHARS).collect();
        // The server trims a value, and refuses a service without a name.
        let value = Some(value.trim()).filter(|value| !value.is_empty());
        let value = value.unwrap_or("_").replace([',', '{', '}'], "_");
        format!("{key}={value}")
    });
    let is_other = |letter: char| !letter.is_ascii_alphanumeric() && !"-._/".contains(letter);
    let service = get("service").map(|name| name.replace(is_other, "_"));
    let labels = labels.collect::<Vec<_>>().join(",");
    format!("{}{{{labels}}}", service.unwrap_or_default())
}
