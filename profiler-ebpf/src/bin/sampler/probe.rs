//! Times calls, and writes a record for one that was slow.
//!
//! A chain of calls has 512 bytes of stack, and the unwinder needs half. So what needs much is kept
//! out of line, and out of that chain.

use core::ffi::c_void;
use core::num::NonZeroU64;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::annotation::Occasion;
use profiler_ebpf::trigger::{BUCKETS, MAX_TRIGGERS, Site, Trigger, bucket};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::wait::Rate;

use crate::calls::{self, CALLS, Call, CallKey, tally, thread_depth};
use crate::maps::{Cpu, Workspace, settings};
use crate::record::{Record, note, now, programs, wake_agent};
use crate::registers::{ARCH, GOROUTINE, LINK, Registers};
use crate::requests;
use crate::task::{Current, is_in_scope};
use crate::unwind::UserMemory;

/// How often a trigger tells the agent where a tail call will return.
const TAIL_CALLS: Rate = Rate::new(200, 64);
/// What is left of an address without a pointer authentication code.
const ADDRESS: u64 = (1 << 48) - 1;
/// Marks the return address of a call that is jumping back to its entry.
const REENTERS: u64 = 1 << 63;
/// How old a call can be, for its inner calls to be left to it.
const RECENT_NS: u64 = 1_000_000_000;
/// The depth under which the table of calls notes a return address that has a probe.
const PROBED_CALLER: u64 = 2;

programs!("uprobe", on_probe, on_probe_copy, probe);
programs!("raw_tp", on_syscall_end, on_syscall_end_copy, syscall_end);

#[inline(always)]
fn armed(slot: u32) -> Option<&'static mut Trigger> {
    let slot = core::hint::black_box(slot) as usize % MAX_TRIGGERS;
    Some(&mut settings()?.triggers[slot]).filter(|trigger| trigger.threshold_ns != 0)
}

#[inline(always)]
fn probe<const UNWINDS: bool>(context: *mut c_void) -> Option<u32> {
    let time = now();
    // SAFETY: the context is the kernel's.
    let site: Site = bytemuck::cast(unsafe { bpf_get_attach_cookie(context) });
    let slot = u32::from(site.trigger_and_bytes & 15);
    armed(slot)?;
    tally(slot)?.hits += 1;
    let task = Current::get()?;
    let mut key = CallKey {
        pid: task.pid(),
        trigger: slot,
        id: task.tid().into(),
        depth: 0,
    };
    let mut return_address = 0;
    locate(&site, &mut key, &mut return_address)?;

    let has = |role: u8| site.roles & role != 0;
    let is_by_argument = site.key >= Site::BY_VALUE;
    let strand = if is_by_argument {
        task.tid().into()
    } else {
        key.id
    };
    if has(Site::ENTRY) && has(Site::RETURN | Site::TAIL_CALL) {
        start(&key, return_address, false);
    } // Until the agent has probed where a tail call returns, the call ends at the jump.
    let caller = CallKey {
        id: return_address,
        depth: PROBED_CALLER,
        ..key
    };
    let jumps_away = has(Site::TAIL_CALL) && CALLS.get_ptr(caller).is_none();
    if jumps_away && CALLS.get_ptr(key).is_some() {
        report_tail_call(context, slot, return_address, time);
    } else if has(Site::AFTER_CALL) && CALLS.get_ptr(caller).is_none() {
        begin(&caller, 0);
    }
    if jumps_away || has(Site::END | Site::AFTER_CALL | Site::RETURN) {
        if is_by_argument {
            requests::count(&key, -1);
        }
        if let Some(duration) = end(&key, return_address, time) {
            capture::<UNWINDS>(
                context,
                &task,
                (slot, is_by_argument),
                strand,
                time,
                duration,
            );
        }
        if !is_by_argument {
            calls::leave(context, &key);
        } else if is_in_scope() {
            calls::enter(strand, &key, true);
        }
    }
    if has(Site::ENTRY | Site::BEGIN) && !has(Site::RETURN | Site::TAIL_CALL) {
        start(&key, return_address, is_by_argument);
    }
    if has(Site::REENTRY) {
        // SAFETY: entries are preallocated, and only its strand uses this one.
        unsafe { (*CALLS.get_ptr_mut(key)?).return_address |= REENTERS };
    }
    None
}

#[inline(never)]
fn start(key: &CallKey, return_address: u64, is_request: bool) {
    if let Some(call) = CALLS.get_ptr_mut(key)
        // SAFETY: entries are preallocated, and only its strand marks one.
        && let call = unsafe { &mut *call }
        && call.return_address == return_address | REENTERS
    {
        call.return_address = return_address;
    } else if is_in_scope() {
        let mut strand = key.id;
        if is_request {
            requests::count(key, 1);
            strand = bpf_get_current_pid_tgid() & u64::from(u32::MAX);
        }
        calls::enter(strand, key, is_request);
        begin(key, return_address);
    }
}

#[inline(always)]
fn report_tail_call(context: *mut c_void, slot: u32, return_address: u64, time: u64) -> Option<()> {
    let trigger = armed(slot)?;
    trigger.tail_call_due_ns = TAIL_CALLS.take(trigger.tail_call_due_ns, time)?;
    note(context, Occasion::TailCall, slot, return_address, &[0; 3]);
    wake_agent();
    Some(())
}

/// Fills in what identifies the call at `site`.
#[inline(never)]
fn locate(site: &Site, key: &mut CallKey, return_address: &mut u64) -> Option<()> {
    let registers = Registers::current();
    if site.key >= Site::BY_VALUE {
        let base = if site.base == Site::NO_BASE {
            0
        } else {
            registers.get(site.base)
        };
        let mut value = base.wrapping_add_signed(site.displacement.into());
        if site.key == Site::BY_MEMORY {
            value = UserMemory.read(value)?;
        }
        let unused_bits = 64u32.wrapping_sub(8 * u32::from(site.trigger_and_bytes >> 4)) % 64;
        key.id = value << unused_bits >> unused_bits;
        return Some(());
    }
    if site.key == Site::BY_GOROUTINE {
        key.id = registers.get(GOROUTINE);
    }
    if site.roles & (Site::BEGIN | Site::END) != 0 {
        return Some(());
    }
    let mut sp = registers.get(ARCH.sp);
    *return_address = ADDRESS
        & if site.roles & Site::AFTER_CALL != 0 {
            sp = sp.wrapping_sub(8 * u64::from(ARCH.call_pushes));
            registers.get(ARCH.pc)
        } else if ARCH.call_pushes {
            UserMemory.read(sp)?
        } else {
            registers.get(LINK)
        };
    key.depth = if site.key == Site::BY_GOROUTINE {
        // A goroutine's stack moves as it grows. Its second word is the top.
        UserMemory.read(key.id.wrapping_add(8))?.wrapping_sub(sp) | 1
    } else {
        thread_depth(sp)
    };
    Some(())
}

#[inline(always)]
fn begin(key: &CallKey, return_address: u64) {
    let call = Call {
        start_ns: now(),
        return_address,
    };
    let _ = CALLS.insert(key, call, 0);
}

/// Counts the call that ends at `time`, and returns its duration if it is to be captured.
#[inline(never)]
fn end(key: &CallKey, return_address: u64, time: u64) -> Option<NonZeroU64> {
    // SAFETY: the value is copied at once.
    let call = *unsafe { CALLS.get(key) }?;
    let _ = CALLS.remove(key);
    // Another call is passing the exit of one that was jumped out of.
    if call.return_address & ADDRESS != return_address {
        return None;
    }
    let duration = time.saturating_sub(call.start_ns);
    let (trigger, tally) = (armed(key.trigger)?, tally(key.trigger)?);
    let bucket = core::hint::black_box(bucket(duration));
    if bucket < BUCKETS {
        tally.buckets[bucket] += 1;
    }
    tally.total_ns += duration;
    tally.longest_ns = tally.longest_ns.max(duration);
    if duration <= trigger.threshold_ns {
        return None;
    }
    if is_nested(key, time) {
        tally.nested += 1;
        return None;
    }
    let due = trigger.captures.take(trigger.capture_due_ns, time);
    tally.rate_limited += u64::from(due.is_none());
    trigger.capture_due_ns = due?;
    NonZeroU64::new(duration)
}

/// Whether an outer call of the same function is under way. One that was jumped out of has an entry
/// too, so it must be recent and, where that can be seen, still have its return address.
#[inline(always)]
fn is_nested(key: &CallKey, time: u64) -> bool {
    let depth = calls::strand(key.pid, key.id).map_or(0, |strand| strand.depth);
    // SAFETY: the value is used at once.
    let outer = unsafe { CALLS.get(CallKey { depth, ..*key }) };
    outer.is_some_and(|outer| {
        let is_on_stack = || UserMemory.read(!depth) == Some(outer.return_address & ADDRESS);
        (1..key.depth).contains(&depth)
            && time < outer.start_ns + RECENT_NS
            && (!ARCH.call_pushes || key.id > u32::MAX.into() || is_on_stack())
    })
}

#[inline(always)]
fn capture<const UNWINDS: bool>(
    context: *mut c_void,
    task: &Current,
    (slot, is_request): (u32, bool),
    strand: u64,
    time: u64,
    duration: NonZeroU64,
) -> Option<()> {
    let cpu = Cpu::current()?;
    let mut is_written = false;
    if let Some(mut record) = Record::begin(context, Workspace::Task, task, Occasion::SlowCall) {
        let annotation = record.annotation();
        (annotation.period, annotation.mark.times[0]) = (duration.get(), time);
        (annotation.mark.trigger, annotation.mark.strand) = (slot as u8, strand);
        annotation.mark.state = is_request.into();
        is_written = record.finish_marked::<UNWINDS>(cpu, true);
    }
    let tally = tally(slot)?;
    tally.captured += u64::from(is_written);
    tally.no_room += u64::from(!is_written);
    wake_agent();
    Some(())
}

/// The key of the current thread's call of the system call `number`, if a trigger times it.
#[inline(always)]
fn timed_syscall(number: i32) -> Option<CallKey> {
    let triggers = &settings()?.triggers;
    let wanted = u64::from(number as u32) + 1;
    let slot = triggers
        .iter()
        .position(|trigger| trigger.syscall == wanted)? as u32;
    let task = Current::get()?;
    armed(slot).map(|_| CallKey {
        pid: task.pid(),
        trigger: slot,
        id: task.tid().into(),
        depth: 0,
    })
}

/// `sys_enter(regs, id)`.
#[raw_tracepoint]
pub fn on_syscall(context: RawTracePointContext) -> u32 {
    if let Some(key) = timed_syscall(context.arg::<u64>(1) as i32)
        && Registers::current().syscall() >= 0
    {
        start(&key, 0, false);
    }
    0
}

/// `sys_exit(regs, ret)`.
#[inline(always)]
fn syscall_end<const UNWINDS: bool>(context: *mut c_void) -> Option<u32> {
    let task = Current::get()?;
    calls::strand(task.pid(), task.tid().into())?;
    let key = timed_syscall(Registers::current().syscall())?;
    let time = now();
    if let Some(duration) = end(&key, 0, time) {
        capture::<UNWINDS>(context, &task, (key.trigger, false), key.id, time, duration);
    }
    calls::leave(context, &key);
    None
}

/// `sched_process_exit` and `sched_process_exec`: the thread is in no call any more.
#[raw_tracepoint]
pub fn on_calls_end(context: RawTracePointContext) -> u32 {
    if let Some(task) = Current::get()
        && let Some(strand) = calls::strand(task.pid(), task.tid().into())
    {
        let (pid, id) = (task.pid(), task.tid().into());
        calls::forget(context.as_ptr(), pid, id, strand);
        for trigger in 0..MAX_TRIGGERS as u32 {
            let depth = 0;
            let _ = CALLS.remove(CallKey {
                pid,
                trigger,
                id,
                depth,
            });
        }
    }
    0
}
