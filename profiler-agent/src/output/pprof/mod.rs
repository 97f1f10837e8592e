//! `pprof`: gzipped `perftools.profiles.Profile`.
//!
//! A location's address is its offset in its file, under a mapping that starts at 0. So profiles of
//! different processes merge, and no address-space layout is given away.

mod schema;

use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::{About, TRUNCATED};
use crate::profile::{Owner, Profile};

#[cfg(test)]
pub use schema::Profile as Encoded;

pub fn write(profile: &Profile, about: &About, out: &mut impl Write) -> io::Result<()> {
    let mut strings = Strings(IndexSet::from([""]));
    let mut message = schema::Profile::default();
    add_code(profile, &mut strings, &mut message);
    add_samples(profile, &mut strings, &mut message);
    if let Some((start, duration)) = about.time {
        message.time_nanos = start
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos() as i64;
        message.duration_nanos = duration.as_nanos() as i64;
    }
    message.string_table = strings.0.into_iter().map(str::to_owned).collect();
    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&message.encode_to_vec())?;
    gzip.try_finish()
}

struct Strings<'a>(IndexSet<&'a str>);

impl<'a> Strings<'a> {
    fn index(&mut self, text: &'a str) -> i64 {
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
        let pid = schema::Label {
            key: self.index("pid"),
            str: 0,
            num: owner.pid.into(),
        };
        let texts = texts
            .into_iter()
            .filter_map(|(key, text)| Some((key, text?)));
        texts
            .map(|(key, text)| schema::Label {
                key: self.index(key),
                str: self.index(text),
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

fn add_code<'a>(profile: &'a Profile, strings: &mut Strings<'a>, message: &mut schema::Profile) {
    for (index, module) in profile.modules.iter().enumerate() {
        let (filename, build_id) = (strings.index(&module.path), strings.index(&module.build_id));
        message.mapping.push(schema::Mapping {
            id: id(index),
            memory_limit: 1,
            filename,
            build_id,
            has_functions: true,
        });
    }
    for (index, function) in profile.functions.iter().enumerate() {
        message.function.push(schema::Function {
            id: id(index),
            name: strings.index(&function.name),
        });
    }
    for frame in &profile.frames {
        let module = profile.functions[frame.function as usize].module as usize;
        let limit = &mut message.mapping[module].memory_limit;
        *limit = frame.offset.saturating_add(1).max(*limit);
        add_location(
            message,
            id(module),
            frame.offset,
            id(frame.function as usize),
        );
    }
    // pprof takes the first mapping for the main program.
    message.mapping.sort_by_key(|mapping| {
        let module = &profile.modules[mapping.id as usize - 1];
        !module.path.starts_with('/') || module.file_name().contains(".so")
    });
}

fn add_location(
    message: &mut schema::Profile,
    mapping_id: u64,
    address: u64,
    function_id: u64,
) -> u64 {
    let id = id(message.location.len());
    message.location.push(schema::Location {
        id,
        mapping_id,
        address,
        line: vec![schema::Line { function_id }],
    });
    id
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

    let function_id = id(message.function.len());
    message.function.push(schema::Function {
        id: function_id,
        name: strings.index(TRUNCATED),
    });
    let truncated = add_location(message, 0, 0, function_id);
    let mut sample = |location_id, values: [u64; 4], owner: u32| schema::Sample {
        location_id,
        value: values[..types.len()]
            .iter()
            .map(|&value| value as i64)
            .collect(),
        label: strings.labels(&profile.owners[owner as usize]),
    };
    for (stack, weight) in &profile.stacks {
        let locations = stack
            .frames
            .iter()
            .map(|&frame| id(frame as usize))
            .chain(stack.truncated.then_some(truncated));
        message.sample.push(sample(
            locations.collect(),
            [weight.samples, weight.period, 0, 0],
            stack.owner,
        ));
    }
    for (&(owner, function), traced) in &profile.traced {
        let module = profile.functions[function as usize].module;
        let location = add_location(message, id(module as usize), 0, id(function as usize));
        message.sample.push(sample(
            vec![location],
            [0, 0, traced.instructions, traced.calls],
            owner,
        ));
    }
}
