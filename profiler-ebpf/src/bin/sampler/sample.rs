//! What happens at each overflow of a sampling event.

use core::ffi::c_void;

use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::annotation::Occasion;
use profiler_ebpf::cpu::Word;

use crate::calls;
use crate::maps::{Cpu, Workspace};
use crate::record::{Record, now, programs};
use crate::task::Current;

// aya's `perf_event` macro would always return 0, which keeps the sampling event from writing a
// record of its own.
programs!("perf_event", on_sample, on_sample_copy, sample);
programs!(
    "perf_event",
    on_fast_sample,
    on_fast_sample_copy,
    fast_sample
);

/// Notes when the running task got this CPU. It is attached only while tracing.
#[raw_tracepoint]
pub fn on_switch(_: RawTracePointContext) -> u32 {
    if let Some(cpu) = Cpu::current() {
        cpu.set(Word::SwitchedInNs, now());
    }
    0
}

/// Writes a record for a task in the scope.
#[inline(always)]
fn sample<const UNWINDS: bool>(context: *mut c_void) -> Option<u32> {
    let (cpu, task) = (Cpu::current()?, Current::get()?);
    if let Some(rejection) = task.filter.rejection(&task) {
        cpu.count(rejection);
        return None;
    }
    let outcome = begin(context, &task, Occasion::Sample)?.finish::<UNWINDS>(cpu, true);
    cpu.count(outcome);
    Some(u32::from(outcome == Word::Written) & task.filter.passes_samples)
}

/// Writes a record for a thread that is inside a probed call.
#[inline(always)]
fn fast_sample<const UNWINDS: bool>(context: *mut c_void) -> Option<u32> {
    let task = Current::get()?;
    let mut needed_since = 0;
    let (strand, _) = calls::recorded_strand(&task, &mut needed_since)?;
    let mut record = begin(context, &task, Occasion::InCall)?;
    let mark = &mut record.annotation().mark;
    (mark.strand, mark.times[0]) = (strand, needed_since);
    record.finish_marked::<UNWINDS>(Cpu::current()?, false);
    None
}

#[inline(always)]
fn begin(context: *mut c_void, task: &Current, occasion: Occasion) -> Option<Record> {
    let mut record = Record::begin(context, Workspace::Sampler, task, occasion)?;
    // SAFETY: the context is the kernel's.
    record.annotation().period = unsafe { (*context.cast::<bpf_perf_event_data>()).sample_period };
    record.add_kernel_stack();
    Some(record)
}
