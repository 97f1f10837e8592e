//! The sample types, and the samples.

use std::io::{self, Write};
use std::ops::Range;

use foldhash::HashMap;
use prost::encoding::encode_varint;

use super::code::Code;
use super::{Strings, labels, notes, schema, wire};
use crate::profile::{Operations, Profile, State, Weight};

/// Every sample type. A profile has the groups that it needs, and the second type is its event.
pub const TYPES: [(&str, &str); 19] = [
    ("samples", "count"),
    ("cpu", "nanoseconds"),
    ("waits", "count"),
    ("off_cpu", "nanoseconds"),
    ("traced_instructions", "count"),
    ("traced_calls", "count"),
    ("traced_time", "nanoseconds"),
    ("taken_branches", "count"),
    ("predicted_branches", "count"),
    ("mispredicted_branches", "count"),
    ("spe_latency_cycles", "count"),
    ("spe_operations", "count"),
    ("spe_accesses", "count"),
    ("spe_access_latency_cycles", "count"),
    ("spe_l1d_misses", "count"),
    ("spe_llc_misses", "count"),
    ("spe_tlb_misses", "count"),
    ("spe_branches", "count"),
    ("spe_mispredictions", "count"),
];
pub const SAMPLES: Range<usize> = 0..2;
pub const WAITS: Range<usize> = 2..4;
pub const TRACE: Range<usize> = 4..7;
pub const BRANCHES: Range<usize> = 7..10;
/// In the order of [`Operations::COUNTS`]. A sample has these beside its [`SAMPLES`].
pub const OPERATIONS: Range<usize> = 10..10 + Operations::COUNTS.len();

struct Encoder<'a, 'b> {
    profile: &'a Profile,
    strings: &'b mut Strings<'a>,
    /// The indices of the types that are written.
    columns: Vec<usize>,
    labels: HashMap<(u32, State), Vec<u8>>,
    has_waits: bool,
    numbers: Vec<u8>,
    sample: Vec<u8>,
    /// Whole sample fields, on their way to `out`.
    pending: Vec<u8>,
    out: &'b mut dyn Write,
}

impl Encoder<'_, '_> {
    /// Adds a sample whose `values` are those of the types in `group`.
    fn add(
        &mut self,
        locations: &[u64],
        group: Range<usize>,
        values: &[u64],
        of: (u32, State),
    ) -> io::Result<()> {
        self.sample.clear();
        self.numbers.clear();
        for &location in locations {
            encode_varint(location, &mut self.numbers);
        }
        wire::put(wire::LOCATIONS, &self.numbers, &mut self.sample);
        self.numbers.clear();
        for column in &self.columns {
            let value = group.contains(column).then(|| values[column - group.start]);
            encode_varint(value.unwrap_or(0), &mut self.numbers);
        }
        wire::put(wire::VALUES, &self.numbers, &mut self.sample);
        let labels = self.labels.entry(of).or_insert_with(|| {
            let owner = &self.profile.owners[of.0 as usize];
            labels::encode(owner, self.has_waits.then_some(of.1), self.strings)
        });
        self.sample.extend_from_slice(labels);
        wire::put(wire::SAMPLE, &self.sample, &mut self.pending);
        if self.pending.len() >= 64 << 10 {
            self.out.write_all(&self.pending)?;
            self.pending.clear();
        }
        Ok(())
    }
}

/// Gives `message` its types, and writes its sample fields to `out`.
pub fn encode<'a>(
    profile: &'a Profile,
    code: &mut Code<'a>,
    strings: &mut Strings<'a>,
    message: &mut schema::Profile,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut sampled, mut has_waits) = (Weight::default(), false);
    for (stack, &weight) in &profile.stacks {
        match stack.state {
            State::Running => sampled += weight,
            _ => has_waits = true,
        }
    }
    let has_trace = !profile.traced.is_empty() || !profile.traced_ns.is_empty();
    let groups = [
        (SAMPLES, true),
        (WAITS, has_waits),
        (TRACE, has_trace),
        (BRANCHES, !profile.branches.is_empty()),
        (OPERATIONS, !profile.operations.is_empty()),
    ];
    let groups = groups.into_iter().filter(|(_, is_needed)| *is_needed);
    let columns: Vec<_> = groups.flat_map(|(group, _)| group).collect();

    let mut types: [(&'a str, &'a str); TYPES.len()] = TYPES;
    if let Some(measure) = notes::sampled(profile).filter(|measure| !measure.counts_time) {
        types[1] = (&measure.name, "count");
    }
    let written = columns.iter().map(|&at| strings.value_type(types[at]));
    message.sample_type = written.collect();
    message.period_type = Some(strings.value_type(types[1]));
    message.period = (sampled.period / sampled.samples.max(1)) as i64;
    let shown = match sampled.samples {
        0 if has_waits => WAITS.start + 1,
        0 if has_trace => TRACE.start,
        _ => SAMPLES.start + 1,
    };
    message.default_sample_type = strings.index(types[shown].0);

    let mut encoder = Encoder {
        profile,
        strings,
        columns,
        labels: HashMap::default(),
        has_waits,
        numbers: Vec::new(),
        sample: Vec::new(),
        pending: Vec::new(),
        out,
    };
    // Neighbours of one program and owner compress far better, and are read with a warm cache.
    let mut owners = Vec::from_iter(0..profile.owners.len());
    owners.sort_by_key(|&owner| &profile.owners[owner].process);
    let mut ranks = vec![0; owners.len()];
    (0u32..)
        .zip(owners)
        .for_each(|(rank, owner)| ranks[owner] = rank);
    let mut stacks = Vec::from_iter(&profile.stacks);
    stacks.sort_by_cached_key(|(stack, _)| ranks[stack.owner as usize]);
    for (stack, weight) in stacks {
        let group = match stack.state {
            State::Running => SAMPLES,
            _ => WAITS,
        };
        let locations = code.stack(&stack.frames, stack.truncated);
        let mut values = [0; TYPES.len()];
        values[group].copy_from_slice(&[weight.samples, weight.period]);
        if let Some(operations) = profile.operations.get(stack) {
            values[OPERATIONS].copy_from_slice(&operations.estimates());
        }
        encoder.add(
            &locations,
            0..TYPES.len(),
            &values,
            (stack.owner, stack.state),
        )?;
    }
    for (&(owner, function), traced) in &profile.traced {
        let (locations, values) = (
            [code.function(function)],
            [traced.instructions, traced.calls, 0],
        );
        encoder.add(&locations, TRACE, &values, (owner, State::Running))?;
    }
    for (&owner, &time) in &profile.traced_ns {
        encoder.add(&[], TRACE, &[0, 0, time], (owner, State::Running))?;
    }
    // As a stack, the branch is the caller of its target.
    for (edge, taken) in &profile.branches {
        let ends =
            [&edge.to, &edge.from].map(|end| code.stack(std::slice::from_ref(end), false)[0]);
        let values = [taken.count, taken.predicted, taken.mispredicted];
        encoder.add(&ends, BRANCHES, &values, (edge.owner, State::Running))?;
    }
    encoder.out.write_all(&encoder.pending)
}
