//! A simulated CPU, whose ring loses records, and on which the odd tasks are in the scope.

use fastrand::Rng;
use perf_event_open_sys::bindings as abi;

use super::*;
use crate::record::{Event, Layout, TscClock};

const TICK: u64 = 1000;

fn events() -> Events {
    let fields = abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME | abi::PERF_SAMPLE_CPU;
    let mut events = Events::default();
    events.add(Event {
        layout: Layout {
            sample_type: fields.into(),
            sample_id_all: true,
            ..Layout::default()
        },
        ..Event::default()
    });
    events
}

#[derive(Default)]
struct Machine {
    time: u64,
    ring: Vec<u8>,
    buffer: Vec<u8>,
    /// How many more records the ring has no room for.
    full_for: u32,
    has_lost: bool,
}

impl Machine {
    fn write(&mut self, kind: u32, body: &[u64], task: u32) {
        self.time += 1;
        if let Some(left) = self.full_for.checked_sub(1) {
            (self.full_for, self.has_lost) = (left, true);
            return;
        }
        if std::mem::take(&mut self.has_lost) {
            self.write(abi::PERF_RECORD_LOST, &[0, 1], task);
        }
        let header = u64::from(kind) | (32 + 8 * body.len() as u64) << 48;
        let trailer = [u64::from(task) * (1 << 32 | 1), self.time, 0];
        let words = [&[header], body, &trailer].concat();
        self.ring
            .extend(words.into_iter().flat_map(u64::to_le_bytes));
    }

    fn check(&mut self, task: u32) {
        if task % 2 == 1 {
            self.write(abi::PERF_RECORD_SAMPLE, &[], task);
        }
    }

    /// Its address is the task's ID.
    fn operate(&mut self, task: u32) {
        self.time += 1;
        for (header, payload) in [(0xb0, task.into()), (0x71, self.time)] {
            self.buffer.push(header);
            self.buffer.extend(payload.to_le_bytes());
        }
    }
}

/// Returns the operations that were made in and out of the scope, those kept, and the losses.
fn simulate(seed: u64, is_lossy: bool) -> ([u64; 2], u64, Losses) {
    let (mut random, events) = (Rng::with_seed(seed), events());
    let (mut machine, mut vouching) = (Machine::default(), Vouching::default());
    let (mut task, mut next_tick, mut made) = (0, TICK, [0; 2]);
    let (mut kept, mut losses) = (0, Losses::default());
    let mut consume = |record: Record<'_>| match record {
        Record::Sample(sample) => {
            let maker = u64::from_le_bytes(sample.user_stack.frames[0]);
            assert_eq!(
                (maker, maker % 2),
                (sample.task.tid.into(), 1),
                "seed {seed}"
            );
            kept += 1;
        }
        Record::SpeLosses(more) => losses += more,
        _ => {}
    };
    let switch_odds = 1 << random.u32(1..10);
    for batch in (0..10).rev() {
        let mut ring = Vec::new();
        for step in (0..300).rev() {
            machine.time += random.u64(..50);
            if machine.time >= next_tick {
                next_tick += TICK;
                machine.check(task);
            }
            machine.operate(task);
            made[task as usize % 2] += 1;
            if random.u32(..switch_odds) == 0 || (batch, step) == (0, 0) {
                machine.check(task);
                task = random.u32(..6);
                machine.write(abi::PERF_RECORD_SWITCH_CPU_WIDE, &[0], task);
            }
            if is_lossy && random.u8(..20) == 0 {
                machine.full_for = random.u32(..6);
            }
            // The buffer is drained a while after the ring.
            if step == batch {
                ring = std::mem::take(&mut machine.ring);
            }
        }
        let drained = Drained {
            pieces: vec![(0, std::mem::take(&mut machine.buffer))],
            clock: TscClock::new(0, 1, 0),
            tick_ns: TICK,
            ..Drained::default()
        };
        vouching.add(&drained, [&ring, &[]], &events, false);
        for (_, record) in split(&ring) {
            vouching.deliver(events.parse(record).unwrap().unwrap(), &mut consume);
        }
        vouching.end_batch(batch == 0, &mut consume);
        assert!(vouching.cpus[&0].pending.len() < 600);
    }
    (made, kept, losses)
}

#[test]
fn the_scope_gets_all_of_its_operations_and_no_other() {
    for seed in 0..100 {
        let ([outside, inside], kept, losses) = simulate(seed, false);
        assert_eq!(
            (kept, losses[Loss::OutOfScope]),
            (inside, outside),
            "seed {seed}"
        );
    }
}

#[test]
fn a_lost_mark_never_credits_the_wrong_task() {
    let mut all_kept = 0;
    for seed in 0..100 {
        let ([outside, inside], kept, losses) = simulate(seed, true);
        let left_out = losses[Loss::OutOfScope] + losses[Loss::Unowned];
        assert_eq!(kept + left_out, inside + outside, "seed {seed}");
        all_kept += kept;
    }
    assert!(all_kept > 10_000, "{all_kept}");
}

#[test]
fn what_a_task_did_before_it_entered_the_scope_is_left_out() {
    let (mut machine, mut vouching, events) = (Machine::default(), Vouching::default(), events());
    machine.write(abi::PERF_RECORD_SWITCH_CPU_WIDE, &[0], 1);
    // The filter rejected it at a tick.
    machine.operate(1);
    machine.time += 2 * TICK;
    machine.check(1);
    machine.operate(1);
    machine.write(abi::PERF_RECORD_COMM, &[1 << 32 | 1, 0], 1);
    machine.operate(1);
    let after_exec = machine.time;
    machine.check(REAPED);
    let drained = Drained {
        pieces: vec![(0, machine.buffer)],
        clock: TscClock::new(0, 1, 0),
        tick_ns: TICK,
        ..Drained::default()
    };
    vouching.add(&drained, [&machine.ring, &[]], &events, false);
    let mut kept = Vec::new();
    for (_, record) in split(&machine.ring) {
        vouching.deliver(events.parse(record).unwrap().unwrap(), &mut |record| {
            if let Record::Sample(sample) = record {
                kept.push((sample.task.tid, sample.time));
            }
        });
    }
    assert_eq!(
        (kept, vouching.losses[Loss::Unowned]),
        (vec![(1, after_exec)], 2)
    );
}
