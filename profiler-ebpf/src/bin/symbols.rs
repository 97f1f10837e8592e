//! Has the kernel name one of its addresses. The agent runs it directly: it is attached to nothing.

#![no_std]
#![no_main]
#![allow(unsafe_code, reason = "every helper call is unsafe")]

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_snprintf;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::SYMBOL_BYTES;

#[path = "sampler/object.rs"]
mod object;

#[map]
static SYMBOL: Array<[u8; SYMBOL_BYTES]> = Array::with_max_entries(1, BPF_F_MMAPABLE);
static FORMAT: [u8; 4] = *b"%pS\0";

/// Writes `name+0xoffset/0xsize [module]` for its argument, or the bare address.
#[raw_tracepoint]
fn name(context: RawTracePointContext) -> u32 {
    let Some(symbol) = SYMBOL.get_ptr_mut(0) else {
        return 0;
    };
    let (mut address, format) = (context.arg::<u64>(0), FORMAT.as_ptr().cast());
    // SAFETY: the sizes are those of `symbol` and `address`.
    unsafe { bpf_snprintf(symbol.cast(), SYMBOL_BYTES as u32, format, &mut address, 8) as u32 }
}
