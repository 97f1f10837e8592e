//! Times every wait, and takes stacks for them within a rate.
//!
//! A wait that begins without a stack is added to what its thread owes. When that passes a limit
//! during a system call, the stack is taken as the call returns, where it is still the same. So
//! waits are sampled by their length, and a long one always has a stack of its own.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::annotation::Occasion;
use profiler_ebpf::cpu::Word;
use profiler_ebpf::filter::Task;
use profiler_ebpf::trigger::HITS_PER_WAIT;
use profiler_ebpf::wait::{
    BLOCKED, CPU_STACKS, OWED_NS, RUNNABLE, THREAD_STACKS, THROTTLED, Times, WaitSettings,
};

use crate::calls;
use crate::maps::{Cpu, Workspace, settings};
use crate::record::{Record, note, now, programs};
use crate::registers::{Registers, member};
use crate::task::{Current, is_in_scope};

const TASK_DEAD: u32 = 0x80;
const PROCESS_SLOTS: u32 = 1024;
/// How often a process that keeps running is announced.
const ANNOUNCEMENT_NS: u64 = 1_000_000_000;

/// Keyed by `task_struct` address.
#[map]
static WAITS: HashMap<u64, Thread> = HashMap::with_max_entries(1, 0);
/// For each remainder of a process ID, when to announce it next.
#[map]
static ANNOUNCED: Array<u64> = Array::with_max_entries(PROCESS_SLOTS, 0);
/// A new entry of [`WAITS`], which is too large for the stack.
// SAFETY: it is made of integers.
static NEW_THREAD: Thread = unsafe { core::mem::zeroed() };

#[repr(C)]
#[derive(Clone, Copy)]
struct Thread {
    /// When it left its CPU, or 0 if no wait is being timed.
    left_ns: u64,
    /// When it could run again, or 0.
    woken_ns: u64,
    /// The time of its waits without a stack: outside system calls, and inside.
    owed: [Times; 2],
    /// The state of its rate of stacks, for the same two.
    stacks_due_ns: [u64; 2],
    tid: u32,
    is_in_syscall: u8,
    is_throttled: u8,
    has_stack: u8,
    owes_stack: u8,
}

programs!("raw_tp", on_wait, on_wait_copy, switch);
programs!("raw_tp", on_waited, on_waited_copy, pay);

#[inline(always)]
fn thread(task: u64) -> Option<&'static mut Thread> {
    // SAFETY: entries are preallocated, and the scheduler's locks order the programs that use one.
    WAITS
        .get_ptr_mut(task)
        .map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
fn is_throttled(task: u64, settings: &WaitSettings) -> bool {
    settings.throttle_count != 0
        && member::<u32>(member(task, settings.run_queue), settings.throttle_count) != 0
}

/// `sched_switch(preempt, prev, next)`, in `prev`.
#[inline(always)]
fn switch<const UNWINDS: bool>(context: *mut c_void) -> Option<u32> {
    let (cpu, time) = (Cpu::current()?, now());
    let arguments = RawTracePointContext::new(context);
    let is_preempted = arguments.arg::<u64>(0) as u8 != 0;
    if let Some(task) = Current::get().filter(|task| !task.is_idle()) {
        announce(context, &task, time);
        begin::<UNWINDS>(context, &task, arguments.arg(1), is_preempted, time);
    }
    let owes_stack = end(context, arguments.arg(2), time);
    cpu.set(Word::OwesStack, owes_stack.unwrap_or(0).into());
    None
}

/// Tells the agent of a process that may need probes.
#[inline(always)]
fn announce(context: *mut c_void, task: &Current, time: u64) -> Option<()> {
    settings().filter(|settings| settings.has_probes != 0)?;
    // SAFETY: array values live as long as the program.
    let due = unsafe { &mut *ANNOUNCED.get_ptr_mut(task.pid() % PROCESS_SLOTS)? };
    if time >= *due {
        *due = time + ANNOUNCEMENT_NS;
        if is_in_scope() {
            note(context, Occasion::ProcessRan, 0, 0, &[0; 3]);
        }
    }
    Some(())
}

#[inline(always)]
fn begin<const UNWINDS: bool>(
    context: *mut c_void,
    task: &Current,
    address: u64,
    is_preempted: bool,
    time: u64,
) -> Option<()> {
    let (cpu, settings) = (Cpu::current()?, settings()?);
    let state: u32 = member(address, settings.waits.state);
    if state & TASK_DEAD != 0 && !is_preempted {
        thread(address)?;
        return WAITS.remove(address).ok();
    }
    let mut strand = 0;
    if settings.has_triggers != 0
        && let Some((id, trigger)) = calls::recorded_strand(task, &mut 0)
    {
        strand = id;
        calls::tally(trigger)?.hits += HITS_PER_WAIT;
    }
    let is_profiled = settings.waits.is_profiled != 0;
    if strand == 0 && !(is_profiled && is_in_scope()) {
        return None;
    }
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "a copy would be on the stack"
    )]
    let Some(thread) = thread(address).or_else(|| {
        WAITS.insert(address, &NEW_THREAD, 0).ok()?;
        thread(address)
    }) else {
        cpu.count(Word::WaitUntracked);
        return None;
    };
    let is_runnable = is_preempted || state == 0;
    let syscall = Registers::current().syscall();
    thread.tid = task.tid();
    thread.left_ns = time;
    thread.woken_ns = if is_runnable { time } else { 0 };
    thread.is_throttled = (is_runnable && is_throttled(address, &settings.waits)).into();
    thread.is_in_syscall = (syscall >= 0).into();
    thread.has_stack = 0;

    let [outside, inside] = &mut thread.stacks_due_ns;
    let due = if syscall >= 0 { inside } else { outside };
    // Outside a system call there is no later chance, so the next such wait stands for those before.
    let is_owed = syscall < 0 && sum(&thread.owed[0]) >= OWED_NS;
    if strand == 0 && !is_owed {
        *due = THREAD_STACKS.take(*due, time)?;
        let cpu_due = CPU_STACKS.take(cpu.get(Word::WaitStacksDueNs), time)?;
        cpu.set(Word::WaitStacksDueNs, cpu_due);
    }
    let mut record = Record::begin(context, Workspace::Switch, task, Occasion::WaitBegins)?;
    let mark = &mut record.annotation().mark;
    (mark.strand, mark.syscall, mark.is_profiled) = (strand, syscall, is_profiled.into());
    mark.state = match (is_runnable, thread.is_throttled) {
        (false, _) => BLOCKED,
        (true, 0) => RUNNABLE,
        (true, _) => THROTTLED,
    } as u8;
    if syscall < 0 {
        mark.times = thread.owed[0];
    }
    record.add_kernel_stack();
    if record.finish_marked::<UNWINDS>(cpu, false) {
        thread.has_stack = 1;
        if syscall < 0 {
            thread.owed[0] = [0; 3];
        }
    }
    Some(())
}

/// `sched_wakeup(task)`.
#[raw_tracepoint]
pub fn on_wakeup(context: RawTracePointContext) -> u32 {
    let address = context.arg(0);
    if let Some(thread) = thread(address)
        && thread.left_ns != 0
        && thread.woken_ns == 0
        && let Some(settings) = settings()
    {
        thread.woken_ns = now();
        thread.is_throttled = is_throttled(address, &settings.waits).into();
    }
    0
}

/// Ends the wait of the thread that gets the CPU, and returns whether it owes a stack.
#[inline(always)]
fn end(context: *mut c_void, address: u64, time: u64) -> Option<u8> {
    let thread = thread(address).filter(|thread| thread.left_ns != 0)?;
    let woken = if thread.woken_ns == 0 {
        time
    } else {
        thread.woken_ns
    };
    let queued = time.saturating_sub(woken);
    let throttled = queued * u64::from(thread.is_throttled);
    let times = [
        woken.saturating_sub(thread.left_ns),
        queued - throttled,
        throttled,
    ];
    thread.left_ns = 0;
    if thread.has_stack != 0 {
        note(context, Occasion::WaitEnds, thread.tid, 0, &times);
    } else if thread.is_in_syscall == 0 {
        add(&mut thread.owed[0], &times);
    } else {
        add(&mut thread.owed[1], &times);
        thread.owes_stack = (sum(&thread.owed[1]) >= OWED_NS).into();
    }
    Some(thread.owes_stack)
}

/// `sys_exit`: writes the stack that the thread owes.
#[inline(always)]
fn pay<const UNWINDS: bool>(context: *mut c_void) -> Option<u32> {
    let cpu = Cpu::current().filter(|cpu| cpu.get(Word::OwesStack) != 0)?;
    cpu.set(Word::OwesStack, 0);
    // SAFETY: the helper has no preconditions.
    let thread = thread(unsafe { bpf_get_current_task() })?;
    thread.owes_stack = 0;
    let task = Current::get()?;
    let mut record = Record::begin(context, Workspace::Task, &task, Occasion::Waited)?;
    let mark = &mut record.annotation().mark;
    mark.times = core::mem::take(&mut thread.owed[1]);
    (mark.syscall, mark.is_profiled) = (Registers::current().syscall(), 1);
    record.finish_marked::<UNWINDS>(cpu, false);
    None
}

#[inline(always)]
fn sum(times: &Times) -> u64 {
    times[0] + times[1] + times[2]
}

#[inline(always)]
fn add(into: &mut Times, times: &Times) {
    *into = [into[0] + times[0], into[1] + times[1], into[2] + times[2]];
}
