//! Where the time went: of slow calls, or of the waits of a profile.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

use foldhash::HashMap;
use serde_json::{Value, json};

use super::top::percent;
use crate::profile::{Profile, SlowCall, Stack, State};

const ROWS: usize = 20;
const CALLS: usize = 10;
/// How many callers are shown at each end of a long path.
const PATH_ENDS: usize = 4;

/// The time of one function on the CPU, or of one reason to wait in one place.
pub struct Part<'a> {
    /// What the thread was doing.
    pub state: State,
    /// The function, or the reason.
    pub name: &'a str,
    /// The functions of user space that led there most of the time, innermost first.
    pub callers: Vec<&'a str>,
    /// How long.
    pub ns: u64,
}

/// The parts of the profile's time in the states that `keep` accepts, the longest first.
pub fn breakdown(profile: &Profile, keep: impl Fn(State) -> bool) -> Vec<Part<'_>> {
    // What all of a slow call's stacks share says nothing.
    let roots: Vec<Vec<_>> = profile
        .timeline
        .slow
        .iter()
        .map(|call| profile.functions_of(&call.stack).rev().collect())
        .collect();
    let callers = |stack: &Stack| {
        let shared = |root: &Vec<u32>| {
            profile
                .functions_of(stack)
                .rev()
                .zip(root)
                .take_while(|(own, root)| own == *root)
                .count()
        };
        let outer = roots
            .iter()
            .map(shared)
            .max()
            .unwrap_or(0)
            .saturating_sub(1);
        let within = profile
            .functions_of(stack)
            .take(stack.frames.len() - outer)
            .skip(1);
        let mut names: Vec<_> = within
            .map(|at| profile.function(at))
            .filter(|(_, module)| !module.is_kernel)
            .map(|(name, _)| &**name)
            .collect();
        names.dedup();
        names
    };
    let mut parts = HashMap::<_, (Part, u64)>::default();
    for (stack, weight) in profile.stacks.iter().filter(|(stack, _)| keep(stack.state)) {
        let leaf = profile
            .function(profile.frames[stack.frames[0] as usize].function)
            .0;
        let (state, callers) = (stack.state, callers(stack));
        let is_probe = |function| {
            let (name, module) = profile.function(function);
            module.is_kernel && name.contains("uprobe")
        };
        let name = if state == State::Running && profile.functions_of(stack).any(is_probe) {
            "[probe]"
        } else if state == State::Running {
            leaf
        } else {
            profile.reason(stack)
        };
        let place = if state == State::Blocked {
            callers.clone()
        } else {
            Vec::new()
        };
        let new = Part {
            state,
            name,
            callers: Vec::new(),
            ns: 0,
        };
        let (part, heaviest) = parts.entry((state, name, place)).or_insert((new, 0));
        part.ns += weight.period;
        if weight.period >= *heaviest {
            (part.callers, *heaviest) = (callers, weight.period);
        }
    }
    let mut parts: Vec<_> = parts.into_values().map(|(part, _)| part).collect();
    parts.sort_by(|a, b| {
        (Reverse(a.ns), a.name, &a.callers).cmp(&(Reverse(b.ns), b.name, &b.callers))
    });
    parts
}

/// The nanoseconds in each of [`State::ALL`].
pub fn by_state(profile: &Profile) -> [u64; 4] {
    let mut times = [0; 4];
    for (stack, weight) in &profile.stacks {
        times[stack.state as usize] += weight.period;
    }
    times
}

/// Lists the slow calls, and says where their time went.
pub fn write_calls(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let mut calls = Vec::from_iter(&profile.timeline.slow);
    calls.sort_by_key(|call| Reverse(duration(call)));
    for call in calls.iter().take(CALLS) {
        let owner = &profile.owners[call.stack.owner as usize];
        let time =
            jiff::Zoned::try_from(call.ended_at).map(|time| time.strftime("%T%.3f").to_string());
        let plural = if call.samples == 1 { "" } else { "s" };
        let trace = match call.traced_ns {
            0 => "no hardware trace".to_owned(),
            ns => format!("trace covers {:.0}%", percent(ns, duration(call))),
        };
        writeln!(
            out,
            "{} took {:.2?} at {} in {} (pid {}, thread {}): {} sample{plural}, {trace}",
            call.trigger,
            Duration::from_nanos(duration(call)),
            time.unwrap_or_default(),
            owner.comm,
            owner.pid,
            call.tid,
            call.samples
        )?;
    }
    if let more @ 1.. = calls.len().saturating_sub(CALLS) {
        writeln!(out, "... and {more} more calls")?;
    }
    if let Some(call) = calls.first() {
        let names: Vec<_> = profile
            .functions_of(&call.stack)
            .map(|at| &**profile.function(at).0)
            .collect();
        writeln!(out, "  in {}", path(&names))?;
    }
    let whole = calls.iter().copied().map(duration).sum();
    write_states(profile, whole, out)?;
    write_parts(&breakdown(profile, |_| true), whole, out)
}

/// The waits of a profile, if it has any.
pub fn write_waits(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let parts = breakdown(profile, |state| state != State::Running);
    if parts.is_empty() {
        return Ok(());
    }
    let whole = by_state(profile).iter().sum();
    write_states(profile, whole, out)?;
    write_parts(&parts, whole, out)
}

/// The slow calls, for `summary`.
pub fn calls_json(profile: &Profile) -> Value {
    let call = |call: &SlowCall| {
        json!({
            "trigger": call.trigger,
            "duration_ns": duration(call),
            "pid": profile.owners[call.stack.owner as usize].pid,
            "tid": call.tid,
            "samples": call.samples,
            "traced_ns": call.traced_ns,
            "truncated": call.stack.truncated,
        })
    };
    profile.timeline.slow.iter().map(call).collect()
}

fn write_states(profile: &Profile, whole: u64, out: &mut impl Write) -> io::Result<()> {
    let times = by_state(profile);
    let share = |(state, ns)| format!("{} {:.1}%", label(state), percent(ns, whole));
    let mut shares: Vec<_> = State::ALL.into_iter().zip(times).map(share).collect();
    // A call can be too short for a sample, or have more waits than are held.
    let unknown = percent(whole.saturating_sub(times.iter().sum()), whole);
    shares.extend((unknown >= 0.05).then(|| format!("not sampled {unknown:.1}%")));
    writeln!(out, "\n{}", shares.join(", "))
}

fn write_parts(parts: &[Part<'_>], whole: u64, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "\n      TIME   SHARE  STATE      WHERE")?;
    for part in parts.iter().take(ROWS) {
        let (time, share) = (Duration::from_nanos(part.ns), percent(part.ns, whole));
        let place = match (part.state, path(&part.callers)) {
            (_, callers) if callers.is_empty() => part.name.to_owned(),
            (State::Running, callers) => format!("{} < {callers}", part.name),
            (_, callers) => format!("{}, in {callers}", part.name),
        };
        writeln!(
            out,
            "{time:>10.2?} {share:6.1}%  {:9}  {place}",
            label(part.state)
        )?;
    }
    if let more @ 1.. = parts.len().saturating_sub(ROWS) {
        writeln!(out, "... and {more} more")?;
    }
    Ok(())
}

fn path(names: &[&str]) -> String {
    match names.len().checked_sub(2 * PATH_ENDS + 2) {
        None => names.join(" < "),
        Some(_) => [
            &names[..PATH_ENDS],
            &["..."],
            &names[names.len() - PATH_ENDS..],
        ]
        .concat()
        .join(" < "),
    }
}

fn label(state: State) -> &'static str {
    if state == State::Running {
        "on CPU"
    } else {
        state.name()
    }
}

fn duration(call: &SlowCall) -> u64 {
    call.end - call.start
}
