//! The calls that are being timed, and the strands that are inside them. A strand is a thread, or
//! a goroutine.
//!
//! Each call is kept under the depth of its frame, so recursion needs no stack, and what a
//! `longjmp` or an exception leaves behind is overwritten by the next call there or ages out.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use profiler_ebpf::annotation::Occasion;
use profiler_ebpf::trigger::{MAX_TRIGGERS, Tally};

use crate::maps::settings;
use crate::record::note;
use crate::registers::{ARCH, GOROUTINE, Registers};
use crate::requests;
use crate::task::Current;

#[map]
pub static CALLS: LruHashMap<CallKey, Call> = LruHashMap::with_max_entries(1, 0);
#[map]
static STRANDS: LruHashMap<[u64; 2], Strand> = LruHashMap::with_max_entries(1, 0);
/// An entry for each CPU and trigger.
#[map]
static TALLIES: Array<Tally> = Array::with_max_entries(1, aya_ebpf::bindings::BPF_F_MMAPABLE);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CallKey {
    pub pid: u32,
    pub trigger: u32,
    /// The strand, or the value that matches a pair.
    pub id: u64,
    /// How far down its stack the call's frame is. It is 0 for pairs and system calls.
    pub depth: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Call {
    pub start_ns: u64,
    pub return_address: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Strand {
    /// The depth of the outermost probed function that it is in, or 0.
    pub depth: u64,
    /// A bit for each trigger whose pair or system call it is in.
    pub spans: u16,
    /// Not zero once it has passed a point of a request.
    pub serves_requests: u16,
    /// The trigger that it entered last, which pays for its waits.
    pub trigger: u16,
    /// Whether the agent holds samples or waits of it.
    pub is_recorded: u16,
}

/// This CPU's counts for a trigger. A preempted program can lose one.
#[inline(always)]
pub fn tally(trigger: u32) -> Option<&'static mut Tally> {
    // SAFETY: the helper has no preconditions, and array values live as long as the program.
    unsafe {
        let index = bpf_get_smp_processor_id() * MAX_TRIGGERS as u32 + trigger;
        TALLIES.get_ptr_mut(index).map(|tally| &mut *tally)
    }
}

/// A thread's stack grows down, and never moves.
#[inline(always)]
pub fn thread_depth(sp: u64) -> u64 {
    !sp
}

#[inline(always)]
pub fn strand(pid: u32, id: u64) -> Option<&'static mut Strand> {
    // SAFETY: entries are preallocated, and only the strand itself uses its own.
    STRANDS
        .get_ptr_mut([pid.into(), id])
        .map(|strand| unsafe { &mut *strand })
}

/// The current strand and its last trigger, if it is inside a probed call. A record is to follow.
/// `needed_since` may be set to a time before which no earlier record of it is of use.
#[inline(always)]
pub fn recorded_strand(task: &Current, needed_since: &mut u64) -> Option<(u64, u32)> {
    let mut id = task.tid().into();
    let found = match strand(task.pid(), id) {
        Some(found) if found.spans != 0 => Some(found),
        // A jump out of the call has passed no probe.
        Some(found) if found.depth != 0 => Some(found)
            .filter(|found| thread_depth(Registers::current().get(ARCH.sp)) >= found.depth),
        Some(found) => Some(found)
            .filter(|found| requests::are_open(task.pid(), found.trigger.into(), needed_since)),
        None if settings()?.has_goroutines != 0 => {
            id = Registers::current().get(GOROUTINE);
            // The register may hold anything, and an address is never as small as a thread ID.
            strand(task.pid(), id).filter(|_| id >> 32 != 0)
        }
        None => None,
    }?;
    found.is_recorded = 1;
    Some((id, found.trigger.into()))
}

/// Puts the strand `id` inside a call, which may be a request that any thread can end.
#[inline(always)]
pub fn enter(id: u64, call: &CallKey, is_request: bool) {
    let span = u16::from(call.depth == 0 && !is_request) << (call.trigger % 16);
    if let Some(strand) = strand(call.pid, id) {
        strand.spans |= span;
        strand.serves_requests |= u16::from(is_request);
        if call.depth != 0 && strand.depth.wrapping_sub(1) >= call.depth {
            strand.depth = call.depth;
        }
        strand.trigger = call.trigger as u16;
    } else {
        let strand = Strand {
            depth: call.depth,
            spans: span,
            serves_requests: is_request.into(),
            trigger: call.trigger as u16,
            is_recorded: 0,
        };
        let _ = STRANDS.insert([call.pid.into(), id], strand, 0);
    }
}

/// Takes the strand `call.id` out of a call.
#[inline(always)]
pub fn leave(context: *mut c_void, call: &CallKey) {
    let Some(strand) = strand(call.pid, call.id) else {
        return;
    };
    if call.depth == 0 {
        strand.spans &= !(1 << (call.trigger % 16));
    } else if call.depth <= strand.depth {
        strand.depth = 0;
    }
    if strand.spans == 0 && strand.depth == 0 && strand.serves_requests == 0 {
        forget(context, call.pid, call.id, strand);
    }
}

#[inline(always)]
pub fn forget(context: *mut c_void, pid: u32, id: u64, strand: &Strand) {
    let is_recorded = strand.is_recorded != 0;
    let _ = STRANDS.remove([pid.into(), id]);
    if is_recorded {
        note(context, Occasion::CallsLeft, 0, id, &[0; 3]);
    }
}
