//! Makes one stack of an unwound one and the calls that the hardware saw.
//!
//! Unwinding reads the real stack, so it wins wherever it had rules. The hardware's calls go stale
//! after a `longjmp`, an exception or a signal, but they need no rules.

use profiler_ebpf::annotation::MAX_USER_FRAMES;
use profiler_ebpf::unwind::Kind;

use super::Code;
use super::stitch::{Call, History};
use crate::unwind::{End, Unwound};

const LONGEST_INSTRUCTION: u64 = 15;

/// Whether `frame`, the last byte of a call instruction, belongs to `call`.
fn is_same(call: &Call, frame: u64) -> bool {
    frame.wrapping_sub(call.from) < LONGEST_INSTRUCTION
}

/// `user` has a leaf. Unless it `had_rules`, it is a chain of frame pointers or the leaf alone.
pub fn combine<'a>(
    user: &mut Unwound<'a>,
    had_rules: bool,
    history: &History,
    code: &mut Code<'a, '_>,
) {
    let space = &code.process.space;
    let mut calls = history.calls.iter().rev().peekable();
    // The frames that have been dealt with, and the place of the next in the unwound stack.
    let (mut frames, mut next) = (vec![user.frames[0]], 1);
    let reached_root = had_rules && user.end == End::Root;
    // The frames since the last one that both stacks have.
    let mut added = 0;
    while let Some(call) = calls.peek() {
        let (callee, mapping) = frames[frames.len() - 1];
        match user.frames.get(next) {
            Some(&frame) if is_same(call, frame.0) => {
                frames.push(frame);
                (next, added) = (next + 1, 0);
            }
            None if reached_root => break,
            // They differ. A frame pointer that the callee did not set up skips frames, or leads astray.
            Some(_)
                if added == 0
                    && (had_rules && code.rule(callee) != Kind::FRAME_POINTER
                        || !mapping.is_some_and(|at| (at.start..=callee).contains(&call.to))) =>
            {
                break;
            }
            _ => {
                frames.push((call.from, space.find(call.from)));
                added += 1;
            }
        }
        calls.next();
    }

    let rest = &user.frames[next..];
    if added == 0 && (reached_root || !rest.is_empty()) {
        frames.extend(rest);
    } else if history.is_whole {
        user.end = End::Root;
    } else if user.end == End::Root {
        // Nothing says how many frames lie between the last call and the rest.
        user.end = End::Depth;
    }
    if frames.len() > MAX_USER_FRAMES {
        frames.truncate(MAX_USER_FRAMES);
        user.end = End::Depth;
    }
    user.frames = frames;
}
