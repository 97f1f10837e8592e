//! Samples are read back as they were written, whichever fields they have.

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::record::{self, Events, Layout, Record, StackCopy};

use crate::writer::*;
use crate::{open, samples};

fn random_event(random: &mut Rng) -> Event {
    Event {
        read_format: random.u64(..32),
        branch_type: random.u64(..1 << 20),
        ..Event::default()
    }
}

/// The first field that differs.
fn difference(
    found: &record::Sample<'_>,
    event: &Event,
    written: &Sample,
    unwinds: bool,
) -> Option<&'static str> {
    let has = |field| event.sample_type & field == field;
    let or = |field, value, absent| if has(field) { value } else { absent };
    let same = |field, found: &[[u8; 8]], written: &[u64]| {
        let written = if has(field) { written } else { &[] };
        found.len() == written.len()
            && found
                .iter()
                .zip(written)
                .all(|(a, b)| *a == b.to_le_bytes())
    };
    let stack = &found.user_stack;
    let has_stack = if has(REGS_USER | STACK_USER) && (unwinds || written.stack.is_empty()) {
        match stack.rest.map(|rest| rest.copy) {
            Some(StackCopy::Dump(sp, bytes)) => sp == written.ip && bytes == written.stack,
            _ => written.stack.is_empty(),
        }
    } else if has(CALLCHAIN) {
        same(CALLCHAIN, stack.frames, &written.chain[1..])
    } else {
        same(IP, stack.frames, &[written.ip])
    };
    let (branches, aux) = (
        found.branch_stack,
        found.snapshot.map_or(&[][..], |aux| aux.bytes),
    );
    Some(match () {
        () if u64::from(found.task.pid) != or(TID, written.pid, 0) => "pid",
        () if u64::from(found.task.tid) != or(TID, written.tid, 0) => "tid",
        () if found.time != or(TIME, written.time, 0) => "time",
        () if found.cpu != has(CPU).then_some(written.cpu as u32) => "cpu",
        () if found.period != or(PERIOD, written.period, Event::PERIOD) => "period",
        () if !has_stack => "stack",
        () if !same(
            BRANCH_STACK,
            branches.entries.as_flattened(),
            written.branches.as_flattened(),
        ) =>
        {
            "branches"
        }
        () if branches.hardware_index
            != event.hardware_index(written).filter(|_| has(BRANCH_STACK)) =>
        {
            "index"
        }
        () if aux != if has(AUX) { &written.aux[..] } else { &[] } => "aux",
        () => return None,
    })
}

/// Goes through all subsets of the fields, adding one field's bytes at a time.
struct Subsets {
    random: Rng,
    events: Events,
    event: Event,
    sample: Sample,
    fields: Vec<Vec<u8>>,
    record: Vec<u8>,
    checked: u32,
}

impl Subsets {
    /// The fields before this one are single words.
    const FIRST_VARIABLE: usize = 9;

    fn visit(&mut self, depth: usize, sample_type: u64) {
        if depth == Self::FIRST_VARIABLE {
            self.draw(sample_type);
        }
        let Some(&field) = FIELDS.get(depth) else {
            return self.check(sample_type);
        };
        self.visit(depth + 1, sample_type);
        // The kernel refuses both weights at once.
        if field != WEIGHT_STRUCT || sample_type & WEIGHT == 0 {
            let len = self.record.len();
            self.record
                .extend(self.fields.get(depth).map_or(&[][..], |bytes| bytes));
            self.visit(depth + 1, sample_type | field);
            self.record.truncate(len);
        }
    }

    /// Takes new values and lengths.
    fn draw(&mut self, sample_type: u64) {
        let time = self.random.u64(..);
        (self.event, self.sample) = (
            random_event(&mut self.random),
            Sample::random(&mut self.random, time),
        );
        self.fields = Vec::from(FIELDS.map(|field| {
            let mut out = Out::default();
            self.event.field(&mut out, field, &self.sample);
            out.bytes
        }));
        self.record = vec![9, 0, 0, 0, 2, 0, 8, 0];
        let chosen = FIELDS
            .iter()
            .zip(&self.fields)
            .filter(|(field, _)| sample_type & **field != 0);
        self.record.extend(chosen.flat_map(|(_, bytes)| bytes));
    }

    fn check(&mut self, sample_type: u64) {
        self.event.sample_type = sample_type;
        self.events.list()[0].layout = Layout {
            sample_type,
            read_format: self.event.read_format,
            branch_sample_type: self.event.branch_type,
            regs_user: self.event.registers,
            regs_intr: 0b1011,
            sample_id_all: true,
        };
        let wrong = match &self.events.parse(&self.record) {
            Ok(Some(Record::Sample(found))) => difference(found, &self.event, &self.sample, true),
            _ => Some("all"),
        };
        assert!(
            wrong.is_none(),
            "{wrong:?} of {:x?} {:x?}",
            self.event,
            self.sample
        );
        self.checked += 1;
    }
}

#[test]
fn every_combination_of_fields_is_read_back() {
    let mut events = Events::default();
    events.add(record::Event {
        period: Event::PERIOD,
        ..Default::default()
    });
    // This makes it an error to leave any of a sample unread.
    events.has_unknown_settings = true;
    let mut subsets = Subsets {
        random: Rng::with_seed(1),
        events,
        event: Event::default(),
        sample: Sample::default(),
        fields: Vec::new(),
        record: Vec::new(),
        checked: 0,
    };
    subsets.visit(0, 0);
    assert_eq!(subsets.checked, 3 << 23);

    for bit in (0..64).map(|bit| 1 << bit) {
        let layout = Layout {
            sample_type: bit,
            ..Layout::default()
        };
        assert_eq!(
            layout.unknown_bits().is_none(),
            FIELDS.contains(&bit),
            "{bit:#x}"
        );
    }
}

#[test]
fn events_with_different_fields_are_told_apart_in_every_form_of_file() -> Result<()> {
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        // Without an identifier, the ID must be at the same place in all.
        let (placing, place) = match random.bool() {
            true => (IDENTIFIER | TIME, IDENTIFIER | TIME),
            false => (
                IDENTIFIER | IP | TID | TIME | ADDR | ID | STREAM_ID | CPU,
                random.u64(..1 << 10) | ID | TIME,
            ),
        };
        let attr_size = 8 * random.usize(13..24);
        let events = [("a", 11), ("b", 12), ("c", 1 << 40)].map(|(name, id)| Event {
            name,
            id,
            attr_size,
            sample_type: random.u64(..1 << 25)
                & !placing
                & !random.choice([WEIGHT, WEIGHT_STRUCT]).unwrap()
                | place & placing,
            ..random_event(random)
        });
        let mut recording = Recording::of(&events);
        (recording.records.is_big, recording.is_32_bit) = (random.bool(), random.bool());
        let written: Vec<_> = (1..20)
            .map(|time| (&events[random.usize(..3)], Sample::random(random, time)))
            .collect();
        for (event, sample) in written.iter().rev() {
            event.sample(&mut recording.records, sample);
            event.comm(&mut recording.records, sample, "name");
        }
        if let Some(kind) = random.choice([None, Some(81), Some(83)]).unwrap() {
            recording = recording.compressed(kind, 300, random);
        }
        let bytes = if random.bool() {
            recording.file()
        } else {
            recording.pipe()
        };

        let (mut expected, mut comms) = (written.iter(), Vec::new());
        samples(open(&bytes)?, |found| {
            let (event, sample) = expected.next().unwrap();
            let wrong = difference(found, event, sample, !recording.records.is_big);
            assert_eq!(
                (&*found.event.name, wrong),
                (event.name, None),
                "seed {seed}"
            );
        })?;
        open(&bytes)?.read(|record| {
            if let Record::Comm {
                task,
                time,
                name: b"name",
                ..
            } = record
            {
                comms.push([task.pid.into(), task.tid.into(), time]);
            }
        })?;
        assert_eq!(expected.len(), 0, "seed {seed}");
        let written = written
            .iter()
            .map(|(_, sample)| [sample.pid, sample.tid, sample.time]);
        assert_eq!(comms, Vec::from_iter(written), "seed {seed}");
    }
    Ok(())
}

#[test]
fn branch_counters_may_come_from_another_event_of_the_group() -> Result<()> {
    let stated = Event {
        sample_type: TIME | BRANCH_STACK | AUX,
        ..Event::default()
    };
    let actual = Event {
        branch_type: BRANCH_COUNTERS,
        ..stated.clone()
    };
    let (mut recording, mut sample) = (Recording::of(&[stated]), Sample::at(1));
    (sample.branches, sample.aux) = (vec![[1, 2, 3]; 2], vec![9; 8]);
    actual.sample(&mut recording.records, &sample);
    let found = samples(open(&recording.file())?, |found| {
        difference(found, &actual, &sample, true)
    })?;
    assert_eq!(found, [None]);
    Ok(())
}
