//! Walks the user stack with the rules that are loaded, and hands over what is left.

use core::ffi::c_void;
use core::hint::black_box;
use core::ptr;

use aya_ebpf::bindings::{
    BPF_F_USER_STACK, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE,
};
use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_get_stack, bpf_loop,
    bpf_probe_read_user, generated,
};
use profiler_ebpf::annotation::{
    MAX_KERNEL_FRAMES, MAX_STACK_PAGES, MAX_USER_FRAMES, STACK_PAGE_BYTES, STACK_PAGES, StackPage,
};
use profiler_ebpf::unwind::tables::{
    ADDRESS_MASK, EPOCH, PAGES_NEEDED, PROCESS_KEYS, Tables, process_index,
};
use profiler_ebpf::unwind::{Cursor, End, Memory};

use crate::maps::{Loaded, STACKS, Scratch, Workspace};
use crate::registers::{ARCH, PT_REGS_WORDS, Registers, in_place, is_32_bit};

/// What a `bpf_loop` callback returns.
const GO_ON: i64 = 0;
const STOP: i64 = 1;

pub struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        // SAFETY: the helper checks the address.
        unsafe { bpf_probe_read_user(address as *const u64) }.ok()
    }
}

/// Puts the kernel's own call chain at the word `first`, and counts its entries.
#[inline(always)]
pub fn call_chain(context: *mut c_void, scratch: &mut Scratch, first: usize, flags: u32) -> usize {
    let into = scratch.words[first & MAX_KERNEL_FRAMES..][..MAX_KERNEL_FRAMES].as_mut_ptr();
    // SAFETY: `into` has room for that many words.
    let bytes = unsafe {
        bpf_get_stack(
            context,
            into.cast(),
            8 * MAX_KERNEL_FRAMES as u32,
            flags.into(),
        )
    };
    bytes.max(0) as usize / 8
}

/// Adds the user frames to the record, and says how they end.
#[inline(never)]
pub fn user_stack(context: *mut c_void, workspace: Workspace) {
    let Some(scratch) = workspace.scratch() else {
        return;
    };
    start(&mut scratch.cursor);
    // A thread that the kernel started has never been in user space.
    if scratch.cursor.registers[ARCH.sp as usize] == 0 {
        return;
    }
    if is_32_bit(&scratch.cursor.registers) {
        let first = scratch.annotation.kernel_frames.into();
        scratch.annotation.user_frames =
            call_chain(context, scratch, first, BPF_F_USER_STACK) as u16;
        scratch.annotation.end = End::Compat as u32;
        return;
    }
    let is_loaded = walk(workspace, scratch).is_some();
    if !is_loaded {
        start(&mut scratch.cursor);
        (scratch.annotation.user_frames, scratch.annotation.end) = (0, End::Miss as u32);
    }
    if scratch.annotation.end == End::Miss as u32 {
        let needed = is_loaded
            .then(|| Loaded.word(PAGES_NEEDED + scratch.slot))
            .flatten();
        hand_over(
            workspace,
            needed
                .map_or(0, |pages| pages as u32)
                .clamp(STACK_PAGES, MAX_STACK_PAGES),
        );
    }
}

/// The registers with which the thread left user space, for this interrupt or an earlier entry.
#[inline(always)]
fn start(cursor: &mut Cursor) {
    let into = cursor.registers.as_mut_ptr().cast();
    // SAFETY: `into` has room, and the helper checks the source.
    unsafe {
        generated::bpf_probe_read_kernel(into, 8 * PT_REGS_WORDS as u32, Registers::current().0)
    };
    cursor.registers[ARCH.pc as usize] = in_place(cursor.registers[ARCH.pc as usize]);
    cursor.start(
        &ARCH,
        (1 << PT_REGS_WORDS) - 1,
        Loaded.word(ADDRESS_MASK).unwrap_or(u64::MAX),
    );
}

/// Returns `None` if the process is not loaded, or if what the walk used may have been overwritten.
#[inline(always)]
fn walk(mut workspace: Workspace, scratch: &mut Scratch) -> Option<()> {
    let key = Loaded.process_key((bpf_get_current_pid_tgid() >> 32) as u32)?;
    scratch.annotation.process_key = key;
    let epoch = Loaded.word(EPOCH)?;
    scratch.slot = Loaded.process(key)?;
    scratch.annotation.mappings_as_of = Loaded.word(process_index(scratch.slot))?;
    scratch.annotation.end = End::Depth as u32;
    // SAFETY: the callback has the signature that the helper calls, and takes this context.
    unsafe {
        bpf_loop(
            MAX_USER_FRAMES as u32,
            frame as *mut c_void,
            (&raw mut workspace).cast(),
            0,
        )
    };
    let is_intact = Loaded.word(PROCESS_KEYS + scratch.slot)? == key
        && Loaded.word(process_index(scratch.slot))? == scratch.annotation.mappings_as_of
        && Loaded.word(EPOCH)? == epoch;
    is_intact.then_some(())
}

extern "C" fn frame(depth: u64, workspace: &Workspace) -> i64 {
    black_box(unwind_frame(depth, *workspace)) & STOP
}

/// Notes the frame at the cursor, and moves to its caller. All state is in a map, and this is a
/// global function, so the verifier checks it once and not once for each turn or each way to it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn unwind_frame(depth: u64, workspace: Workspace) -> i64 {
    let Some(scratch) = workspace.scratch() else {
        return STOP;
    };
    let Scratch {
        annotation,
        words,
        cursor,
        slot,
        ..
    } = scratch;
    let depth = depth as u32 as usize;
    let outcome = Loaded
        .rule_at(*slot, cursor.instruction)
        .ok_or(End::Miss)
        .and_then(|rule| {
            words[annotation.frames()] = cursor.chain_entry(depth);
            annotation.user_frames += 1;
            cursor.step(&ARCH, &rule, &UserMemory)
        });
    match outcome {
        Ok(()) => GO_ON,
        Err(end) => {
            annotation.end = end as u32;
            STOP
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hand_over(workspace: Workspace, pages: u32) -> i64 {
    let Some(scratch) = workspace.scratch() else {
        return 0;
    };
    let lowest = scratch.cursor.lowest_address(&ARCH, &UserMemory);
    let frames = scratch.annotation.frames();
    let (into, cursor) = (
        scratch.words[frames..].as_mut_ptr(),
        ptr::from_ref(&scratch.cursor),
    );
    scratch.ticket += 1;
    let mut pages_from = (lowest & !(STACK_PAGE_BYTES as u64 - 1), workspace);
    scratch.wakeup = BPF_RB_FORCE_WAKEUP;
    // SAFETY: `words` has room for a cursor after the most frames, and the callback takes this context.
    unsafe {
        generated::bpf_probe_read_kernel(into.cast(), size_of::<Cursor>() as u32, cursor.cast());
        scratch.annotation.ticket =
            scratch.ticket << 18 | (workspace as u64) << 16 | u64::from(bpf_get_smp_processor_id());
        bpf_loop(pages, page as *mut c_void, (&raw mut pages_from).cast(), 0)
    }
}

/// What a stack may send while the ring is more than half full.
const RATIONED_PAGES: u32 = 3;

/// Sends one page. Where the stack ends is not known, and an untouched page may lie within it.
extern "C" fn page(index: u64, (first_page, workspace): &(u64, Workspace)) -> i64 {
    let address = first_page.wrapping_add(u64::from(index as u32) * STACK_PAGE_BYTES as u64);
    let (Some(_), Some(scratch)) = (UserMemory.read(address), workspace.scratch()) else {
        return GO_ON;
    };
    let Scratch {
        annotation, wakeup, ..
    } = scratch;
    // A stack in a heap, as Go's are, has readable pages after it, so a few would fill the ring.
    let is_rationed = index as u32 >= RATIONED_PAGES
        && STACKS.query(BPF_RB_AVAIL_DATA.into()) > STACKS.query(BPF_RB_RING_SIZE.into()) / 2;
    if is_rationed {
        annotation.end = End::NoRoom as u32;
        return STOP;
    }
    let Some(mut entry) = STACKS.reserve::<StackPage>(0) else {
        annotation.end = End::NoRoom as u32;
        return STOP;
    };
    let page = entry.as_mut_ptr();
    // SAFETY: the entry is reserved, and the helper fills its bytes or fails.
    let error = unsafe {
        ((*page).ticket, (*page).address) = (annotation.ticket, address);
        generated::bpf_probe_read_user(
            (&raw mut (*page).bytes).cast(),
            STACK_PAGE_BYTES as u32,
            address as *const c_void,
        )
    };
    // One wake-up is enough. It is delivered after this interrupt, when the sample is there too.
    let wakeup = core::mem::replace(wakeup, BPF_RB_NO_WAKEUP);
    if error == 0 {
        entry.submit(wakeup.into());
    } else {
        entry.discard(wakeup.into());
    }
    GO_ON
}
