//! How many requests a process has open, for pairs that are matched by an argument.
//!
//! Any part of a request may be the work of a thread that has passed one of its points, so those
//! threads are recorded while any request is open.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use crate::calls::{CALLS, Call, CallKey};
use crate::record::now;

/// The depth under which the table of calls has the count, in place of a return address.
const COUNT: u64 = 4;
/// A thread goes to sleep just after its last request. That wait ends within the next.
const LINGER_NS: u64 = 1_000_000;

#[inline(always)]
fn key(pid: u32, trigger: u32) -> CallKey {
    CallKey {
        pid,
        trigger,
        id: 0,
        depth: COUNT,
    }
}

/// Counts the request at a point: it is about to begin if `change` is 1, and to end if it is -1.
#[inline(never)]
pub fn count(request: &CallKey, change: i64) {
    if CALLS.get_ptr(request).is_some() == (change > 0) {
        return;
    }
    let key = key(request.pid, request.trigger);
    let Some(count) = CALLS.get_ptr_mut(key).or_else(|| {
        let none = Call {
            start_ns: 0,
            return_address: 0,
        };
        let _ = CALLS.insert(key, none, aya_ebpf::bindings::BPF_NOEXIST.into());
        CALLS.get_ptr_mut(key)
    }) else {
        return;
    };
    // SAFETY: entries are preallocated.
    unsafe {
        if (*count).return_address == u64::from(change < 0) {
            (*count).start_ns = now();
        }
        atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(
            &raw mut (*count).return_address,
            change as u64,
        );
    }
}

/// Whether the threads of a process are to be recorded. `since` is set to when it last had no request.
#[inline(never)]
pub fn are_open(pid: u32, trigger: u32, since: &mut u64) -> bool {
    // SAFETY: the value is copied at once.
    let Some(&count) = (unsafe { CALLS.get(key(pid, trigger)) }) else {
        return false;
    };
    if count.return_address != 0 {
        *since = count.start_ns;
    }
    count.return_address != 0 || now() < count.start_ns + LINGER_NS
}
