//! `pprof`: gzipped `perftools.profiles.Profile`.

mod code;
mod schema;

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::About;
use crate::process::Placement;
use crate::profile::{Owner, Profile};
use code::Code;

#[cfg(test)]
pub use schema::Profile as Encoded;

pub fn write(profile: &Profile, about: &About, out: &mut impl Write) -> io::Result<()> {
    let mut strings = Strings(IndexSet::from(["".into()]));
    let mut message = schema::Profile::default();
    add_samples(profile, &mut strings, &mut message);
    if let Some((start, duration)) = about.time {
        message.time_nanos = start
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos() as i64;
        message.duration_nanos = duration.as_nanos() as i64;
    }
    message.string_table = strings.0.into_iter().map(Cow::into_owned).collect();
    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&message.encode_to_vec())?;
    gzip.try_finish()
}

struct Strings<'a>(IndexSet<Cow<'a, str>>);

impl<'a> Strings<'a> {
    fn index(&mut self, text: &'a str) -> i64 {
        self.add(text.into())
    }

    fn add(&mut self, text: Cow<'a, str>) -> i64 {
        self.0.insert_full(text).0 as i64
    }

    fn value_type(&mut self, (kind, unit): (&'a str, &'a str)) -> schema::ValueType {
        schema::ValueType {
            r#type: self.index(kind),
            unit: self.index(unit),
        }
    }

    fn labels(&mut self, owner: &'a Owner) -> Vec<schema::Label> {
        let texts = [
            ("comm", Some(&owner.comm)),
            ("workload", Some(&owner.workload)),
            ("cgroup", owner.cgroup.as_ref()),
        ];
        let place = Placement::of(owner.cgroup.as_deref().unwrap_or_default());
        let parts = [
            ("unit", place.unit.map(Cow::from)),
            ("container_id", place.container_id.map(Cow::from)),
            ("pod_uid", place.pod_uid.map(Cow::from)),
        ];
        let pid = schema::Label {
            key: self.index("pid"),
            str: 0,
            num: owner.pid.into(),
        };
        let texts = texts
            .into_iter()
            .map(|(key, text)| (key, text.map(|text| Cow::from(&**text))))
            .chain(parts)
            .filter_map(|(key, text)| Some((key, text?)));
        texts
            .map(|(key, text)| schema::Label {
                key: self.index(key),
                str: self.add(text),
                num: 0,
            })
            .chain([pid])
            .collect()
    }
}

/// IDs are indices plus one, since 0 means none.
fn id(index: usize) -> u64 {
    index as u64 + 1
}

fn add_samples<'a>(profile: &'a Profile, strings: &mut Strings<'a>, message: &mut schema::Profile) {
    let measure = match profile.measure() {
        Some(measure) if !measure.counts_time => (&*measure.name, "count"),
        _ => ("cpu", "nanoseconds"),
    };
    let types = [
        ("samples", "count"),
        measure,
        ("traced_instructions", "count"),
        ("traced_calls", "count"),
    ];
    let types = &types[..if profile.traced.is_empty() { 2 } else { 4 }];
    message.sample_type = types.iter().map(|&kind| strings.value_type(kind)).collect();
    message.period_type = Some(strings.value_type(measure));
    message.default_sample_type =
        message.sample_type[if types.len() == 4 && profile.stacks.is_empty() {
            2
        } else {
            1
        }]
        .r#type;
    if let Some((stack, _)) = profile.stacks.first() {
        let all = profile.weights()[stack.measure as usize];
        message.period = (all.period / all.samples) as i64;
    }

    let mut code = Code::new(profile);
    let mut sample = |location_id, values: [u64; 4], owner: u32| schema::Sample {
        location_id,
        value: values[..types.len()]
            .iter()
            .map(|&value| value as i64)
            .collect(),
        label: strings.labels(&profile.owners[owner as usize]),
    };
    for (stack, weight) in &profile.stacks {
        message.sample.push(sample(
            code.stack(&stack.frames, stack.truncated),
            [weight.samples, weight.period, 0, 0],
            stack.owner,
        ));
    }
    for (&(owner, function), traced) in &profile.traced {
        message.sample.push(sample(
            vec![code.function(function)],
            [0, 0, traced.instructions, traced.calls],
            owner,
        ));
    }
    code.write(strings, message);
}
