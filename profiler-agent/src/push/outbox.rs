//! The bounded queue of one receiver, and the threads that empty it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::client::{Client, Outcome, Request};
use super::counters::{Cause, Tally};
use super::{Protocol, Settings};

/// The limit that OTLP recommends.
const MAX_PLAIN_BYTES: usize = 64 << 20;
/// Each failure in a row doubles the pause, between these.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);
/// The least time between two warnings.
const QUIET: Duration = Duration::from_secs(60);

pub struct Outbox(Arc<Shared>);

struct Shared {
    client: Client,
    tally: Tally,
    capacity: usize,
    retry_for: Duration,
    queue: Mutex<Queue>,
    changed: Condvar,
}

struct Queued {
    request: Request,
    expires: Instant,
}

#[derive(Default)]
struct Queue {
    /// Oldest first.
    waiting: VecDeque<Queued>,
    /// Pyroscope can refuse one series and take the rest. So its failed requests take turns here,
    /// behind all that is waiting.
    failed: VecDeque<Queued>,
    bytes: usize,
    /// The profiles that are being sent.
    under_way: u64,
    /// Attempts in a row that failed.
    failures: u32,
    /// No attempt begins before our own pause is over, nor before the one that the receiver asked for.
    back_off: Option<Instant>,
    retry_after: Option<Instant>,
    warned: Option<Instant>,
    is_closing: bool,
    /// Whether all that is left has been counted as dropped.
    is_abandoned: bool,
}

impl Queued {
    fn size(&self) -> usize {
        let query = self.request.query.iter().map(|(_, value)| value.len());
        self.request.body.len() + query.sum::<usize>()
    }
}

impl Queue {
    fn pop(&mut self) -> Option<Queued> {
        let next = self.waiting.pop_front().or_else(|| self.failed.pop_front());
        next.inspect(|next| self.bytes -= next.size())
    }

    /// The list that has the oldest request, and its place there.
    fn oldest(&mut self) -> Option<(&mut VecDeque<Queued>, usize)> {
        let failed = self.failed.iter().map(|queued| queued.expires).zip(0..);
        match (self.waiting.front(), failed.min()) {
            (first, Some((expires, at))) if first.is_none_or(|first| expires <= first.expires) => {
                Some((&mut self.failed, at))
            }
            (Some(_), _) => Some((&mut self.waiting, 0)),
            (None, _) => None,
        }
    }
}

impl Outbox {
    pub fn start(client: Client, settings: &Settings, tally: Tally) -> Result<Self> {
        // Pyroscope takes a request for each container, and may be far away.
        let threads = match client.protocol {
            Protocol::Otlp => 1,
            Protocol::Pyroscope => 4,
        };
        let outbox = Self(Arc::new(Shared {
            client,
            tally,
            capacity: settings.queue_size as usize,
            retry_for: settings.retry_for,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }));
        for _ in 0..threads {
            let shared = Arc::clone(&outbox.0);
            let thread = std::thread::Builder::new().name("push".into());
            thread.spawn(move || {
                while let Some(queued) = shared.next() {
                    let outcome = shared.client.send(&queued.request);
                    shared.settle(queued, outcome);
                }
            })?;
        }
        Ok(outbox)
    }

    /// Queues `request`, in place of the oldest ones if there is no room.
    pub fn add(&self, mut request: Request) {
        let (shared, profiles) = (&self.0, request.profiles);
        request.body.shrink_to_fit();
        let expires = Instant::now() + shared.retry_for;
        let (queued, mut queue) = (Queued { request, expires }, shared.lock());
        if queued.size() > shared.capacity || queued.request.plain_size > MAX_PLAIN_BYTES {
            shared.tally.drop(Cause::TooLarge, profiles);
            return shared.warn(&mut queue, "a request is larger than queue_size or 64 MiB");
        }
        queue.bytes += queued.size();
        queue.waiting.push_back(queued);
        shared.trim(&mut queue);
        shared.changed.notify_all();
    }

    /// Gives what is queued a last attempt, unless the receiver has asked for a pause.
    pub fn close(&self) {
        let mut queue = self.0.lock();
        (queue.is_closing, queue.back_off) = (true, None);
        self.0.changed.notify_all();
    }

    /// Waits for those attempts, until `deadline` at most.
    pub fn wait(&self, deadline: Instant) {
        let patience = deadline.saturating_duration_since(Instant::now());
        let is_busy = |queue: &mut Queue| {
            let is_paused = queue.back_off.max(queue.retry_after) >= Some(deadline);
            let is_empty = queue.waiting.is_empty() && queue.failed.is_empty();
            queue.under_way != 0 || !is_empty && !is_paused
        };
        let changed = &self.0.changed;
        drop(changed.wait_timeout_while(self.0.lock(), patience, is_busy));
    }
}

impl Drop for Outbox {
    /// A thread that is in an attempt is left to end by itself.
    fn drop(&mut self) {
        let mut queue = self.0.lock();
        let waiting = std::iter::from_fn(|| queue.pop()).map(|queued| queued.request.profiles);
        let left = waiting.sum::<u64>() + queue.under_way;
        queue.is_abandoned = true;
        self.0.changed.notify_all();
        self.0.tally.drop(Cause::Shutdown, left);
        if left != 0 {
            log::warn!("{left} profiles did not reach {}", self.0.client.url);
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until there is something to send and it may be sent.
    fn next(&self) -> Option<Queued> {
        let mut queue = self.lock();
        while !queue.is_abandoned {
            self.trim(&mut queue);
            let resume = queue.back_off.max(queue.retry_after);
            let pause = resume.and_then(|resume| resume.checked_duration_since(Instant::now()));
            // A receiver that has failed gets one request at a time.
            if pause.is_none()
                && (queue.failures == 0 || queue.under_way == 0)
                && let Some(queued) = queue.pop()
            {
                queue.under_way += queued.request.profiles;
                return Some(queued);
            }
            let pause = pause.unwrap_or(MAX_RETRY_AFTER);
            let woken = self.changed.wait_timeout(queue, pause);
            queue = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn settle(&self, queued: Queued, outcome: Outcome) {
        let (mut queue, now) = (self.lock(), Instant::now());
        if queue.is_abandoned {
            return;
        }
        let profiles = queued.request.profiles;
        queue.under_way -= profiles;
        match outcome {
            Outcome::Final { rejected, note } => {
                self.tally.sent.inc_by(profiles - rejected);
                self.tally.drop(Cause::Rejected, rejected);
                (queue.failures, queue.back_off) = (0, None);
                if !note.is_empty() {
                    self.warn(&mut queue, &note);
                }
            }
            Outcome::Retry { after, note } => {
                self.tally.retries.inc();
                self.warn(&mut queue, &format!("{note}; trying again"));
                let asked = after.map(|after| now + after.min(MAX_RETRY_AFTER));
                queue.retry_after = queue.retry_after.max(asked);
                // Requests that were under way together are one failure.
                if queue.back_off < Some(now) {
                    // A receiver that names the time knows better than a long back-off does.
                    let failures = if asked.is_some() { 0 } else { queue.failures };
                    let pause = match queue.is_closing {
                        true => BACK_OFF.1,
                        false => back_off(failures, getrandom::u32().unwrap_or(0)),
                    };
                    queue.back_off = Some(now + pause);
                    queue.failures += 1;
                }
                queue.bytes += queued.size();
                match self.client.protocol {
                    // Its one thread took the oldest.
                    Protocol::Otlp => queue.waiting.push_front(queued),
                    Protocol::Pyroscope => queue.failed.push_back(queued),
                }
                self.trim(&mut queue);
            }
        }
        self.changed.notify_all();
    }

    /// Drops what is too old, and the oldest of what does not fit.
    fn trim(&self, queue: &mut Queue) {
        while let (bytes, Some((list, at))) = (queue.bytes, queue.oldest()) {
            let oldest = &list[at];
            let (cause, note) = if oldest.expires <= Instant::now() {
                (Cause::Expired, "profiles are older than retry_for")
            } else if bytes > self.capacity {
                (Cause::QueueFull, "the queue is full")
            } else {
                return;
            };
            self.tally.drop(cause, oldest.request.profiles);
            let freed = list.remove(at).map_or(0, |oldest| oldest.size());
            queue.bytes -= freed;
            self.warn(queue, &format!("{note}; dropping the oldest"));
        }
    }

    fn warn(&self, queue: &mut Queue, note: &str) {
        if queue.warned.is_none_or(|warned| warned.elapsed() >= QUIET) {
            queue.warned = Some(Instant::now());
            log::warn!("pushing to {}: {note}", self.client.url);
        }
    }
}

/// The pause after that many earlier `failures`. Its second half is random, so that a fleet does
/// not come back all at once.
fn back_off(failures: u32, random: u32) -> Duration {
    let whole = (BACK_OFF.0 * (1 << failures.min(16))).min(BACK_OFF.1);
    whole.mul_f64(0.5 + f64::from(random) / f64::from(u32::MAX) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_untried_are_sent_first_and_the_oldest_are_dropped_first() {
        let now = Instant::now();
        let queued = |number| Queued {
            request: Request {
                query: Vec::new(),
                body: Vec::new(),
                plain_size: 0,
                profiles: number,
            },
            expires: now + Duration::from_secs(number),
        };
        let queue = || Queue {
            waiting: [2, 5].map(queued).into(),
            failed: [4, 1, 3].map(queued).into(),
            ..Queue::default()
        };
        let order = |take: fn(&mut Queue) -> Option<Queued>| {
            let mut queue = queue();
            Vec::from_iter(std::iter::from_fn(|| {
                Some(take(&mut queue)?.request.profiles)
            }))
        };
        assert_eq!(order(Queue::pop), [2, 5, 4, 1, 3]);
        let by_age = order(|queue| queue.oldest().and_then(|(list, at)| list.remove(at)));
        assert_eq!(by_age, [1, 2, 3, 4, 5]);
    }

    #[test]
    fn pauses_double_up_to_a_minute_with_jitter() {
        let millis = |failures| [0, u32::MAX].map(|random| back_off(failures, random).as_millis());
        assert_eq!(millis(0), [500, 1000]);
        assert_eq!(millis(3), [4000, 8000]);
        assert_eq!(millis(u32::MAX), [30_000, 60_000]);
    }
}
