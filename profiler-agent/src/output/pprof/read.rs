//! Adds a pprof file that [`super::write`] wrote to a profile. All comes back but the timeline and
//! the stacks of the trace, which pprof does not hold.

mod tables;

use std::io::Read;

use anyhow::{Context, Result, ensure};
use flate2::bufread::GzDecoder;
use foldhash::HashMap;
use indexmap::map::RawEntryApiV1;
use serde_json::{Map, Value};

use super::samples::{BRANCHES, OPERATIONS, SAMPLES, TRACE, TYPES, WAITS};
use super::{labels, wire};
use crate::profile::{Edge, Operations, Owner, Profile, Stack, State, Taken, Traced, Weight};
use tables::Tables;

/// The most that a file may unpack to.
const MAX_BYTES: u64 = 1 << 30;

/// What to take from a file.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    /// What an owner becomes, unless it is left out.
    pub owner: &'a (dyn Fn(Owner) -> Option<Owner> + Sync),
    /// Whether stacks keep their addresses. Without them, far more stacks are alike.
    pub addresses: bool,
}

impl Selection<'static> {
    /// The whole file.
    pub const ALL: Self = Self {
        owner: &Some,
        addresses: true,
    };
}

enum Row {
    /// An index into the profile's stacks.
    Stack(usize, Weight),
    Operations(Box<(Stack, Operations)>),
    Traced((u32, u32), Traced),
    TracedTime(u32, u64),
    Branch(Edge, Taken),
}

/// Adds `file` to `into`, and returns the counts of its `About`. After an error, `into` has gained no
/// sample. Totals are added whole, as by [`Profile::absorb`].
pub fn read(file: &[u8], selection: Selection, into: &mut Profile) -> Result<Map<String, Value>> {
    let mut bytes = Vec::with_capacity(file.len() * 6);
    GzDecoder::new(file)
        .take(MAX_BYTES)
        .read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < MAX_BYTES, "it is over 1 GiB");
    let (mut tables, samples) = Tables::parse(&bytes, selection.addresses)?;
    let known = into.stacks.len();
    let rows = rows(&samples, &mut tables, selection, into);
    for row in rows.inspect_err(|_| into.stacks.truncate(known))? {
        match row {
            Row::Stack(stack, weight) => into.stacks[stack] += weight,
            Row::Operations(row) => {
                *into.operations.entry(row.0).or_default() += row.1;
                into.totals.spe_losses.get_or_insert_default();
            }
            Row::Traced(key, traced) => *into.traced.entry(key).or_default() += traced,
            Row::TracedTime(owner, time) => *into.traced_ns.entry(owner).or_default() += time,
            Row::Branch(edge, taken) => *into.branches.entry(edge).or_default() += taken,
        }
    }
    into.totals += tables.notes.totals();
    Ok(tables.notes.counts)
}

/// What the samples add to `into`, which gains their stacks, but as yet no weight.
fn rows(
    samples: &[&[u8]],
    tables: &mut Tables,
    selection: Selection,
    into: &mut Profile,
) -> Result<Vec<Row>> {
    let measures = (tables.notes.measures())
        .map(|measure| measure.map(|measure| into.measures.insert_full(measure).0 as u32));
    let measure = |index: usize| measures[index].context("a sample has no event");
    // Types that a later version adds are passed over.
    let columns: Vec<_> = (tables.types.iter().enumerate())
        .map(|(at, name)| match at {
            0 | 1 => Some(at),
            _ => TYPES.iter().position(|(known, _)| known == name),
        })
        .collect();

    let mut owners = HashMap::<&[u8], Option<(u32, State)>>::default();
    let (mut rows, mut stack) = (Vec::with_capacity(samples.len()), Stack::default());
    let mut last = None;
    for mut sample in samples.iter().copied() {
        let (first, locations) = wire::field(&mut sample)?;
        let (second, numbers) = wire::field(&mut sample)?;
        ensure!(
            (first, second) == (wire::LOCATIONS, wire::VALUES),
            "another program has rewritten it"
        );
        // What is left are the labels, and those of one owner are the same bytes.
        let same = last.filter(|&(labels, _)| labels == sample);
        let of = match same
            .map(|(_, of)| of)
            .or_else(|| owners.get(sample).copied())
        {
            Some(known) => known,
            None => {
                let (owner, state) = labels::decode(sample, |index| tables.string(index))?;
                let owner = (selection.owner)(owner);
                let of = owner.map(|owner| (into.owners.insert_full(owner).0 as u32, state));
                *owners.entry(sample).or_insert(of)
            }
        };
        last = Some((sample, of));
        let Some((owner, state)) = of else { continue };
        let mut values = [0; TYPES.len()];
        for (column, value) in columns.iter().zip(wire::numbers(numbers)) {
            if let Some(column) = *column {
                values[column] = value?;
            }
        }
        let is_wait = state != State::Running;
        let weight = &values[if is_wait { WAITS } else { SAMPLES }];
        let mut ids = wire::numbers(locations);
        let mut next_id = || ids.next().context("a sample lacks a location")?;
        let row = if weight != [0, 0] {
            (stack.measure, stack.owner, stack.state) = (measure(is_wait.into())?, owner, state);
            tables.stack(locations, &mut stack, into)?;
            // Only a new stack is copied.
            let entry = into.stacks.raw_entry_mut_v1().from_key(&stack);
            let (index, samples, period) = (entry.index(), weight[0], weight[1]);
            entry.or_insert_with(|| (stack.clone(), Weight::default()));
            let weight = Weight { samples, period };
            if values[OPERATIONS].iter().any(|&value| value != 0) {
                let counts = Operations::from_estimates(&values[OPERATIONS], weight);
                rows.push(Row::Operations((stack.clone(), counts).into()));
            }
            Row::Stack(index, weight)
        } else if let [count, predicted, mispredicted] = values[BRANCHES]
            && count != 0
        {
            let edge = Edge {
                measure: measure(0)?,
                owner,
                to: tables.frame(next_id()?, into)?,
                from: tables.frame(next_id()?, into)?,
            };
            let taken = Taken {
                count,
                predicted,
                mispredicted,
            };
            Row::Branch(edge, taken)
        } else if locations.is_empty() {
            Row::TracedTime(owner, values[TRACE][2])
        } else if let [instructions, calls, _] = values[TRACE]
            && instructions | calls != 0
        {
            let traced = Traced {
                calls,
                instructions,
            };
            Row::Traced((owner, tables.function(next_id()?, into)?), traced)
        } else {
            continue;
        };
        rows.push(row);
    }
    Ok(rows)
}
