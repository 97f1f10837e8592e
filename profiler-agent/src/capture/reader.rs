//! The thread that drains the rings. It never waits for a later stage.

use std::io::{PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use foldhash::HashMap;
use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::stream::{Batch, Status, Stream};
use super::{Capture, Counts};
use crate::record::split;

/// While this many bytes wait for the next stage, handed-over stacks are dropped. Samples are dropped
/// at twice as many, and sideband at three times.
const QUEUE_BYTES: usize = 12 << 20;
/// How often the clocks are asked how many samples there should have been.
const AUDIT_PERIOD: Duration = Duration::from_secs(10);

/// Dropping this ends the capture. The stream then yields what is left.
pub struct Stopper(#[expect(dead_code, reason = "closing it is the signal")] PipeWriter);

struct Reader {
    capture: Capture,
    batches: mpsc::Sender<Batch>,
    queued: Arc<AtomicUsize>,
    counts: Counts,
    sideband_dropped: u64,
    copies_dropped: u64,
    /// The slow calls that each CPU has captured.
    captures: HashMap<u32, u64>,
}

pub fn spawn(mut capture: Capture, tick: Duration) -> Result<(Stream, Stopper)> {
    let (stopped, stop) = std::io::pipe()?;
    let (batches, received) = mpsc::channel();
    let queued = Arc::new(AtomicUsize::new(0));
    let arming = capture.arming.take();
    let has_branches = capture.rings.format.lbr.is_some();
    let reader = Reader {
        capture,
        batches,
        queued: Arc::clone(&queued),
        counts: Counts::default(),
        sideband_dropped: 0,
        copies_dropped: 0,
        captures: HashMap::default(),
    };
    let thread = std::thread::Builder::new()
        .name("rings".into())
        .spawn(move || reader.run(&stopped, tick))?;
    Ok((
        Stream::new(received, queued, thread, has_branches, arming),
        Stopper(stop),
    ))
}

impl Reader {
    fn run(mut self, stopped: &PipeReader, tick: Duration) -> Result<()> {
        let (mut next_tick, mut next_audit) =
            (Instant::now() + tick, Instant::now() + AUDIT_PERIOD);
        loop {
            let deadline = self
                .capture
                .tracer
                .next_change()
                .map_or(next_tick, |change| change.min(next_tick));
            if self.wait(stopped, deadline)? {
                self.capture.rings.disable()?;
                self.audit();
                self.send(true);
                return Ok(());
            }
            let now = Instant::now();
            let Capture {
                tracer,
                rings,
                program,
                ..
            } = &mut self.capture;
            let timing = program.timing.clone();
            for (cpu, count) in (0..).zip(timing.iter().flat_map(|it| it.captures_by_cpu())) {
                if self.captures.insert(cpu, count).unwrap_or(0) != count {
                    tracer.snapshot_now(cpu, program, rings);
                }
            }
            tracer.attend(program, rings);
            if now >= next_tick {
                next_tick = now + tick;
                tracer.refresh_clock();
                program.refresh_cgroups()?;
                program.flush_log();
            }
            if now >= next_audit {
                next_audit = now + AUDIT_PERIOD;
                self.audit();
            }
            self.send(false);
        }
    }

    /// Sleeps until `deadline` or until a ring is filling up, or a stack is handed over. Returns whether to stop.
    fn wait(&self, stopped: &PipeReader, deadline: Instant) -> Result<bool> {
        let fds = [stopped.as_fd(), self.capture.program.stacks_fd()]
            .into_iter()
            .chain(self.capture.tracer.fds())
            .chain(self.capture.rings.fds());
        let mut fds: Vec<_> = fds
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout)))
            .context("waiting for samples")?;
        Ok(!fds[0].revents().is_empty())
    }

    /// The kernel skips an overflow, without a record, when it throttles the event, when the timer
    /// fires late, and while any process is in an eBPF map system call on that CPU.
    fn audit(&mut self) {
        let due = self.capture.rings.overflows_due();
        self.capture.program.read_counts(&mut self.counts);
        self.counts.not_delivered = self
            .counts
            .not_delivered
            .max(due.saturating_sub(self.counts.delivered()));
    }

    fn send(&mut self, is_last: bool) {
        // The second round lets everything in the first be released without waiting for a tick.
        let mut rounds = [self.capture.rings.drain(), self.capture.rings.drain()];
        // A stack's pages are written before its sample, so these are all that the rounds need.
        let (mut stack_pages, pieces) = self.capture.program.drain_stacks();
        self.capture.program.read_counts(&mut self.counts);

        let queued = if is_last {
            0
        } else {
            self.queued.load(Ordering::Relaxed)
        };
        let mut copies = self.capture.tracer.take_copies();
        if queued > QUEUE_BYTES {
            stack_pages = Vec::new();
            self.copies_dropped += copies.as_mut().map_or(0, |it| it.drain(..).len() as u64);
        }
        self.counts.snapshots_dropped += self.copies_dropped;
        for round in rounds.iter_mut().filter(|_| queued > 2 * QUEUE_BYTES) {
            let samples = std::mem::take(&mut round.samples);
            self.counts.queue_full += split(&samples)
                .filter(|(header, _)| header.kind == PERF_RECORD_SAMPLE)
                .count() as u64;
        }
        if queued > 3 * QUEUE_BYTES {
            self.sideband_dropped += rounds
                .iter()
                .map(|round| split(&round.sideband).count() as u64)
                .sum::<u64>();
            return;
        }
        let batch = Batch {
            rounds,
            stack_pages,
            copies,
            // After the rounds, so that it has all that their marks are about.
            spe: (self.capture.rings.spe.as_mut()).map(|spe| spe.drain(queued <= QUEUE_BYTES)),
            pieces,
            time: Instant::now(),
            events: self.capture.tracer.events(),
            status: Status {
                counts: self.counts,
                tracing: self.capture.tracer.is_tracing(),
                triggers: self
                    .capture
                    .program
                    .timing
                    .as_ref()
                    .map(|timing| timing.statuses())
                    .unwrap_or_default(),
            },
            sideband_dropped: std::mem::take(&mut self.sideband_dropped),
            is_last,
        };
        self.queued.fetch_add(batch.size(), Ordering::Relaxed);
        // Without a receiver the process is on its way out.
        let _ = self.batches.send(batch);
    }
}
