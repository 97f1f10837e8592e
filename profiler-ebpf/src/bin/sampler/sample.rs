//! What happens at each overflow of the sampling event.

use core::mem::size_of;
use core::ptr;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_F_USER_STACK};
use aya_ebpf::helpers::{
    bpf_get_current_cgroup_id, bpf_get_stack, bpf_ktime_get_ns, bpf_perf_event_output,
};
use aya_ebpf::macros::{perf_event, raw_tracepoint};
use aya_ebpf::maps::PerfEventByteArray;
use aya_ebpf::programs::{PerfEventContext, RawTracePointContext};
use profiler_ebpf::annotation::{Annotation, MAX_FRAMES};
use profiler_ebpf::cpu::Word;
use profiler_ebpf::filter::Task;

use crate::maps::{Cpu, PLAIN_OUTPUT, SCRATCH, Scratch, TRACE_OUTPUT};
use crate::task::Current;

const ENOSPC: i64 = 28;

/// Writes a record for a task in the scope. The macro returns 0 to the kernel, so the sampling
/// event itself never writes one.
#[perf_event]
pub fn on_sample(context: PerfEventContext) -> u32 {
    if let (Some(cpu), Some(task)) = (Cpu::current(), Current::get()) {
        let outcome = match task.filter.rejection(&task) {
            Some(rejection) => rejection,
            None => keep(&context, cpu, &task),
        };
        cpu.count(outcome);
    }
    0
}

/// Notes when the running task got this CPU. It is attached only while tracing.
#[raw_tracepoint]
pub fn on_switch(_: RawTracePointContext) -> u32 {
    if let Some(cpu) = Cpu::current() {
        // SAFETY: the helper has no preconditions.
        cpu.set(Word::SwitchedInNs, unsafe { bpf_ktime_get_ns() });
    }
    0
}

#[inline(always)]
fn keep(context: &PerfEventContext, cpu: Cpu, task: &Current) -> Word {
    let Some(scratch) = SCRATCH.get_ptr_mut(0) else {
        return Word::OutputFailed;
    };
    // SAFETY: the value is per CPU, and the kernel does not nest perf-event programs.
    let scratch = unsafe { &mut *scratch };
    let kernel_frames = stack(context, scratch, 0, 0);
    let user_frames = stack(context, scratch, kernel_frames, BPF_F_USER_STACK);
    // SAFETY: the context is the kernel's, and the helpers have no preconditions.
    scratch.annotation = unsafe {
        Annotation {
            switched_in_ns: cpu.get(Word::SwitchedInNs),
            period: (*context.ctx).sample_period,
            cgroup_id: bpf_get_current_cgroup_id(),
            comm: task.comm(),
            kernel_frames: kernel_frames as u32,
            user_frames: user_frames as u32,
            ktime_ns: bpf_ktime_get_ns(),
        }
    };
    let size = size_of::<Annotation>() + (kernel_frames + user_frames) * size_of::<u64>();

    match output(context, &TRACE_OUTPUT, scratch, size) {
        0 => return Word::Written,
        error if error == -ENOSPC => cpu.count(Word::SnapshotDropped),
        _ => {}
    }
    match output(context, &PLAIN_OUTPUT, scratch, size) {
        0 => Word::Written,
        error if error == -ENOSPC => Word::RingFull,
        error => {
            aya_log_ebpf::debug!(
                context,
                "the output event refused a sample: error {}",
                error
            );
            Word::OutputFailed
        }
    }
}

/// Puts one half of the stack at index `first`, and returns its length.
#[inline(always)]
fn stack(context: &PerfEventContext, scratch: &mut Scratch, first: usize, flags: u32) -> usize {
    const ROOM: usize = MAX_FRAMES * size_of::<u64>();
    // SAFETY: `first` is at most `MAX_FRAMES`, which leaves `ROOM` bytes.
    let bytes = unsafe {
        let into = scratch.frames.as_mut_ptr().add(first);
        bpf_get_stack(context.as_ptr(), into.cast(), ROOM as u32, flags.into())
    };
    // A mask, not a comparison: LLVM divides before it compares, and older verifiers lose the bound.
    const { assert!((MAX_FRAMES + 1).is_power_of_two()) };
    (bytes.max(0) as usize / size_of::<u64>()) & MAX_FRAMES
}

/// `PerfEventByteArray::output`, but with the result.
#[inline(always)]
fn output(
    context: &PerfEventContext,
    events: &PerfEventByteArray,
    scratch: &Scratch,
    size: usize,
) -> i64 {
    let (events, record) = (
        ptr::from_ref(events).cast_mut(),
        ptr::from_ref(scratch).cast_mut(),
    );
    // SAFETY: the array is a transparent wrapper of its map, and `size` is within `scratch`.
    unsafe {
        bpf_perf_event_output(
            context.as_ptr(),
            events.cast(),
            BPF_F_CURRENT_CPU,
            record.cast(),
            size as u64,
        )
    }
}
