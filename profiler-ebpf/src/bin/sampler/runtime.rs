//! Ends a record with the frames of the process's language runtime, if the agent has found one.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_task, bpf_loop, bpf_probe_read_kernel, generated,
};
use profiler_ebpf::runtime::tables::{self, LATEST, THREAD_POINTER};
use profiler_ebpf::runtime::{End, Frame, Header, Host, MAX_FRAMES, MAX_STEPS, Piece, Walk};
use profiler_ebpf::unwind::tables::Tables;
use profiler_ebpf::unwind::{Cursor, Memory};

use crate::maps::{Loaded, STACKS, Scratch, TABLES, Workspace};
use crate::unwind::UserMemory;

/// Pieces wait for the reader's next round, unless the ring holds this much.
const WAKEUP_BYTES: u64 = 256 << 10;

#[repr(C)]
pub struct State {
    header: Header,
    walk: Walk,
}

/// Adds to a record that has its user frames, and returns how many bytes that was.
#[inline(always)]
pub fn add_frames(workspace: Workspace) -> usize {
    (black_box(runtime_frames(workspace)) as usize & (MAX_FRAMES + 1)) * size_of::<Frame>()
}

/// Returns the number of frames, with one for the header. Like the next two, this is a global
/// function, which the verifier checks once and not once for each way to it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn runtime_frames(mut workspace: Workspace) -> u32 {
    if runtime_start(workspace) == 0 {
        return 0;
    }
    extern "C" fn step(_: u64, workspace: &Workspace) -> i64 {
        // Some verifiers want to see that it is one of the two.
        (black_box(runtime_step(*workspace)) & 1).into()
    }
    // SAFETY: the callback has the signature that the helper calls, and takes this context.
    unsafe {
        bpf_loop(
            MAX_STEPS,
            step as *mut c_void,
            (&raw mut workspace).cast(),
            0,
        )
    };
    workspace.scratch().map_or(0, |scratch| {
        put(scratch, 0, bytemuck::cast(scratch.runtime.header));
        scratch.runtime.header.frames + 1
    })
}

/// Returns 0 if there is nothing to walk.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn runtime_start(workspace: Workspace) -> u32 {
    workspace.scratch().and_then(start).is_some().into()
}

#[inline(always)]
fn start(scratch: &mut Scratch) -> Option<()> {
    let offset = Loaded.word(THREAD_POINTER).filter(|&offset| offset != 0)?;
    let pid = Some((scratch.annotation.process_key >> 32) as u32).filter(|&pid| pid != 0)?;
    // The agent has yet to see a process whose mappings are not loaded.
    let is_new = scratch.annotation.mappings_as_of == 0;
    let State { header, walk } = &mut scratch.runtime;
    // Through the map, or the verifier would go on once for each slot.
    header.frames = tables::slot(&Loaded, pid)
        .or_else(|| Some(Loaded.word(LATEST).filter(|_| is_new)? as u32))?;
    // SAFETY: the helpers have no preconditions, and check the address.
    let pointer = unsafe { bpf_probe_read_kernel((bpf_get_current_task() + offset) as *const u64) };
    let (slot, tid) = (
        black_box(&*header).frames,
        bpf_get_current_pid_tgid() as u32,
    );
    *header = Header {
        identity: walk.start(&Loaded, slot, tid, pointer.ok()?)?,
        frames: 0,
        end: End::Depth as u32,
    };
    Some(())
}

/// Returns 1 to stop.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn runtime_step(workspace: Workspace) -> u32 {
    let Some(scratch) = workspace.scratch() else {
        return 1;
    };
    let State { header, walk } = &mut scratch.runtime;
    match walk.step(&Loaded) {
        Ok(None) => 0,
        Ok(Some(_)) if header.frames as usize >= MAX_FRAMES => 1,
        Ok(Some(frame)) => {
            header.frames += 1;
            let index = header.frames as usize;
            put(scratch, index, bytemuck::cast(frame));
            0
        }
        Err(end) => {
            header.end = end as u32;
            1
        }
    }
}

/// Writes the header, or from the `index` 1 on a frame.
#[inline(always)]
fn put(scratch: &mut Scratch, index: usize, words: [u64; 2]) {
    let cursor = usize::from(scratch.annotation.ticket != 0) * size_of::<Cursor>() / 8;
    let at = scratch.annotation.frames() + cursor + 2 * (black_box(index) & (MAX_FRAMES + 1));
    [scratch.words[at], scratch.words[at + 1]] = words;
}

impl Memory for Loaded {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        UserMemory.read(address)
    }
}

impl Host for Loaded {
    #[inline(always)]
    fn read_bytes(&self, address: u64, len: u64, into: &mut [u64; 32]) -> bool {
        let (into, len) = (into.as_mut_ptr().cast(), black_box(len) as u32 & 255);
        // SAFETY: `into` has room, and the helper checks the address.
        unsafe { generated::bpf_probe_read_user(into, len, address as *const c_void) == 0 }
    }

    #[inline(always)]
    fn set_word(&self, index: u32, word: u64) {
        if let Some(at) = TABLES.get_ptr_mut(index) {
            // SAFETY: array values live as long as the program.
            unsafe { at.write_volatile(word) };
        }
    }

    #[inline(always)]
    fn send(&self, piece: &Piece) -> bool {
        let wakeup = if STACKS.query(BPF_RB_AVAIL_DATA.into()) < WAKEUP_BYTES {
            BPF_RB_NO_WAKEUP
        } else {
            BPF_RB_FORCE_WAKEUP
        };
        STACKS.output::<Piece>(piece, wakeup.into()).is_ok()
    }
}
