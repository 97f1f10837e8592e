//! What happens at each overflow of the sampling event.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_CURRENT_CPU;
use aya_ebpf::helpers::{bpf_get_current_cgroup_id, bpf_ktime_get_ns, bpf_perf_event_output};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::maps::PerfEventByteArray;
use aya_ebpf::programs::{PerfEventContext, RawTracePointContext};
use bytemuck::Zeroable;
use profiler_ebpf::annotation::Annotation;
use profiler_ebpf::cpu::Word;
use profiler_ebpf::filter::Task;
use profiler_ebpf::unwind::{Cursor, End};

use crate::maps::{Cpu, PLAIN_OUTPUT, SCRATCH, Scratch, TRACE_OUTPUT};
use crate::task::Current;
use crate::unwind::{self, call_chain};

const ENOSPC: i64 = 28;

/// Writes a record for a task in the scope. aya's `perf_event` macro would always return 0, which
/// keeps the sampling event from writing its own.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
pub fn on_sample(context: *mut c_void) -> u32 {
    sample(&PerfEventContext::new(context.cast()), unwind::user_stack)
}

/// The same for kernels on which eBPF must not read user memory. The output event copies the
/// registers and the stack, and the agent unwinds them.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
pub fn on_sample_copy(context: *mut c_void) -> u32 {
    sample(&PerfEventContext::new(context.cast()), |_, _, scratch| {
        scratch.annotation.end = End::Miss as u32
    })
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
fn sample(
    context: &PerfEventContext,
    user_stack: impl FnOnce(&PerfEventContext, Cpu, &mut Scratch),
) -> u32 {
    let (Some(cpu), Some(task)) = (Cpu::current(), Current::get()) else {
        return 0;
    };
    if let Some(rejection) = task.filter.rejection(&task) {
        cpu.count(rejection);
    } else if let Some(scratch) = SCRATCH.get_ptr_mut(0) {
        // SAFETY: the value is per CPU, and the kernel does not nest perf-event programs.
        let scratch = unsafe { &mut *scratch };
        // SAFETY: the context is the kernel's, and the helper has no preconditions.
        let (period, cgroup_id) =
            unsafe { ((*context.ctx).sample_period, bpf_get_current_cgroup_id()) };
        let kernel_frames = call_chain(context, scratch, 0, 0) as u16;
        let switched_in_ns = cpu.get(Word::SwitchedInNs);
        scratch.annotation = Annotation {
            switched_in_ns,
            period,
            cgroup_id,
            comm: task.comm(),
            kernel_frames,
            ..Zeroable::zeroed()
        };
        user_stack(context, cpu, scratch);
        let outcome = write(context, cpu, scratch);
        cpu.count(outcome);
        return u32::from(outcome == Word::Written) & task.filter.passes_samples;
    }
    0
}

#[inline(always)]
fn write(context: &PerfEventContext, cpu: Cpu, scratch: &mut Scratch) -> Word {
    let annotation = &mut scratch.annotation;
    // SAFETY: the helper has no preconditions.
    annotation.ktime_ns = unsafe { bpf_ktime_get_ns() };
    let size = size_of::<Annotation>()
        + 8 * annotation.frames()
        + if annotation.ticket == 0 {
            0
        } else {
            size_of::<Cursor>()
        };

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
