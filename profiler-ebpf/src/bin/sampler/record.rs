//! Builds the record of the current thread, and writes it.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_RB_FORCE_WAKEUP};
use aya_ebpf::helpers::{bpf_get_current_cgroup_id, bpf_ktime_get_ns, bpf_perf_event_output};
use aya_ebpf::maps::PerfEventByteArray;
use bytemuck::Zeroable;
use profiler_ebpf::annotation::{Annotation, Mark, Occasion};
use profiler_ebpf::cpu::Word;
use profiler_ebpf::filter::Task;
use profiler_ebpf::unwind::{Cursor, End};
use profiler_ebpf::wait::Times;

use crate::maps::{Cpu, NOTE_OUTPUT, PLAIN_OUTPUT, STACKS, Scratch, TRACE_OUTPUT, Workspace};
use crate::task::Current;
use crate::unwind::{call_chain, user_stack};

const ENOSPC: i64 = 28;

/// Defines the two forms of a program that takes stacks. The second is for kernels on which eBPF
/// must not read them: the output event copies the registers and the stack for the agent.
macro_rules! programs {
    ($section:literal, $unwinding:ident, $copying:ident, $body:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        pub fn $unwinding(context: *mut core::ffi::c_void) -> u32 {
            $body::<true>(context).unwrap_or(0)
        }

        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        pub fn $copying(context: *mut core::ffi::c_void) -> u32 {
            $body::<false>(context).unwrap_or(0)
        }
    };
}
pub(crate) use programs;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// A record under construction.
pub struct Record {
    context: *mut c_void,
    workspace: Workspace,
    scratch: &'static mut Scratch,
    user: u64,
}

impl Record {
    /// Starts one without frames. It fails if a preempted task has the workspace.
    #[inline(always)]
    pub fn begin(
        context: *mut c_void,
        workspace: Workspace,
        task: &Current,
        occasion: Occasion,
    ) -> Option<Self> {
        let (scratch, user) = (workspace.scratch()?, task.tid().into());
        if workspace == Workspace::Task {
            // SAFETY: the reference is valid.
            if unsafe { ptr::read_volatile(&scratch.user) } != 0 {
                return None;
            }
            // SAFETY: as above.
            unsafe { ptr::write_volatile(&mut scratch.user, user) };
        }
        let annotation = &mut scratch.annotation;
        *annotation = Zeroable::zeroed();
        // SAFETY: the helper has no preconditions.
        annotation.cgroup_id = unsafe { bpf_get_current_cgroup_id() };
        annotation.comm = task.comm();
        annotation.mark.occasion = occasion as u8;
        annotation.mark.thread = task.tid();
        annotation.mark.uid = task.uid();
        Some(Self {
            context,
            workspace,
            scratch,
            user,
        })
    }

    #[inline(always)]
    pub fn annotation(&mut self) -> &mut Annotation {
        &mut self.scratch.annotation
    }

    #[inline(always)]
    pub fn add_kernel_stack(&mut self) {
        self.scratch.annotation.kernel_frames = call_chain(self.context, self.scratch, 0, 0) as u16;
    }

    /// Adds the user stack and writes the record, with a snapshot of the trace if it `is_traced`.
    #[inline(always)]
    pub fn finish<const UNWINDS: bool>(self, cpu: Cpu, is_traced: bool) -> Word {
        let mut runtime_bytes = 0;
        if UNWINDS {
            user_stack(self.context, self.workspace);
            runtime_bytes = crate::runtime::add_frames(self.workspace);
        }
        // `user_stack` has used a reference of its own.
        let Some(scratch) = self.workspace.scratch() else {
            return Word::OutputFailed;
        };
        if !UNWINDS {
            scratch.annotation.end = End::Miss as u32;
        }
        if self.workspace != Workspace::Task {
            return write(self.context, cpu, scratch, runtime_bytes, is_traced);
        }
        // Two tasks can both find it free if the first is preempted just then.
        // SAFETY: the reference is valid.
        let outcome = if unsafe { ptr::read_volatile(&scratch.user) } == self.user {
            write(self.context, cpu, scratch, runtime_bytes, is_traced)
        } else {
            Word::OutputFailed
        };
        scratch.user = 0;
        outcome
    }

    /// The same for a record that is not a sample of the profile. Returns whether it was written.
    #[inline(always)]
    pub fn finish_marked<const UNWINDS: bool>(self, cpu: Cpu, is_traced: bool) -> bool {
        let is_written = self.finish::<UNWINDS>(cpu, is_traced) == Word::Written;
        if !is_written {
            cpu.count(Word::MarkDropped);
        }
        is_written
    }
}

/// Writes a record that is only a mark. `about` is its `thread`, or else its `trigger`.
#[inline(never)]
pub fn note(context: *mut c_void, occasion: Occasion, about: u32, strand: u64, times: &Times) {
    let mark = Mark {
        occasion: occasion as u8,
        trigger: about as u8,
        thread: about,
        strand,
        times: *times,
        ..Zeroable::zeroed()
    };
    if output(context, &NOTE_OUTPUT, &raw const mark, size_of::<Mark>()) != 0
        && let Some(cpu) = Cpu::current()
    {
        cpu.count(Word::MarkDropped);
    }
}

/// Has the agent read the rings now. It ignores an entry that is not a page.
#[inline(always)]
pub fn wake_agent() {
    let _ = STACKS.output::<u64>(0, BPF_RB_FORCE_WAKEUP.into());
}

#[inline(always)]
fn write(
    context: *mut c_void,
    cpu: Cpu,
    scratch: &mut Scratch,
    runtime_bytes: usize,
    is_traced: bool,
) -> Word {
    let annotation = &mut scratch.annotation;
    annotation.switched_in_ns = cpu.get(Word::SwitchedInNs);
    annotation.ktime_ns = now();
    let size = size_of::<Annotation>()
        + runtime_bytes
        + 8 * annotation.frames()
        + if annotation.ticket == 0 {
            0
        } else {
            size_of::<Cursor>()
        };

    if is_traced {
        match output(context, &TRACE_OUTPUT, scratch, size) {
            0 => return Word::Written,
            error if error == -ENOSPC => cpu.count(Word::SnapshotDropped),
            _ => {}
        }
    }
    match output(context, &PLAIN_OUTPUT, scratch, size) {
        0 => Word::Written,
        error if error == -ENOSPC => Word::RingFull,
        error => {
            aya_log_ebpf::debug!(
                &context,
                "the output event refused a record: error {}",
                error
            );
            Word::OutputFailed
        }
    }
}

/// `PerfEventByteArray::output`, but with the result.
#[inline(always)]
fn output<T>(
    context: *mut c_void,
    events: &PerfEventByteArray,
    record: *const T,
    size: usize,
) -> i64 {
    // SAFETY: the array is a transparent wrapper of its map, and `size` is within `record`.
    unsafe {
        bpf_perf_event_output(
            context,
            ptr::from_ref(events).cast_mut().cast(),
            BPF_F_CURRENT_CPU,
            record.cast_mut().cast(),
            size as u64,
        )
    }
}
