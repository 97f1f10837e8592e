//! OpenCSD's C interface, loaded at run time so that this crate builds without it.
#![allow(unsafe_code, reason = "OpenCSD is a C library")]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use libloading::Library;
use profiler_agent::trace::etm::Event;

use super::listing::Events;
use super::{Buffer, Code, Unit};

// From ocsd_if_types.h and trc_gen_elem_types.h.
const FRAME_MEM_ALIGN: u32 = 0x04;
const RESET_ON_4X_FSYNC: u32 = 0x20;
const FULL_DECODER: c_int = 0x02;
const MEM_SPACE_ANY: c_int = 0x1f;
const ARCH_AA64: u32 = 0x0864;
const PROFILE_CORTEX_A: u32 = 3;
const OP_DATA: c_int = 0;
const OP_EOT: c_int = 1;
const RESP_CONT: c_int = 0;
const RESP_WAIT: c_int = 3;
const INSTR_RANGE: c_int = 5;

type Tree = *mut c_void;
type Callback = unsafe extern "C" fn(*mut c_void, u32, u8, *const Element) -> c_int;

/// The start of `ocsd_generic_trace_elem`.
#[repr(C)]
struct Element {
    kind: c_int,
    isa: c_int,
    start: u64,
    end: u64,
    context: [u32; 5],
    timestamp: u64,
    cycles_and_last_instruction: [u32; 3],
    flags: u32,
    instructions: u32,
}

struct Api {
    create: unsafe extern "C" fn(c_int, u32) -> Tree,
    destroy: unsafe extern "C" fn(Tree),
    add_decoder: unsafe extern "C" fn(Tree, *const c_char, c_int, *const u32, *mut u8) -> c_int,
    add_memory: unsafe extern "C" fn(Tree, u64, c_int, *const u8, u32) -> c_int,
    set_callback: unsafe extern "C" fn(Tree, Callback, *mut c_void) -> c_int,
    process: unsafe extern "C" fn(Tree, c_int, u32, u32, *const u8, *mut u32) -> c_int,
    /// Keeps the functions loaded.
    _library: Library,
}

static API: LazyLock<Result<Api, libloading::Error>> = LazyLock::new(|| {
    // SAFETY: its initializers only register decoders, and the types are opencsd_c_api.h's.
    unsafe {
        let library = Library::new("libopencsd_c_api.so.1")?;
        Ok(Api {
            create: *library.get(b"ocsd_create_dcd_tree")?,
            destroy: *library.get(b"ocsd_destroy_dcd_tree")?,
            add_decoder: *library.get(b"ocsd_dt_create_decoder")?,
            add_memory: *library.get(b"ocsd_dt_add_buffer_mem_acc")?,
            set_callback: *library.get(b"ocsd_dt_set_gen_elem_outfn")?,
            process: *library.get(b"ocsd_dt_process_data")?,
            _library: library,
        })
    }
});

/// The library keeps its trees in a global list without a lock.
static IN_USE: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// Whether OpenCSD is installed.
pub fn available() -> bool {
    API.is_ok()
}

/// The instruction ranges of the ETMv4 trace in `buffer`.
pub fn ranges(buffer: &Buffer, code: &Code) -> Result<Events> {
    let mut events = Events::new();
    decode(buffer, code, |id, range| {
        events.entry(id).or_default().push(Event::Range {
            start: range.start,
            end: range.end,
            executed: range.flags & 1 == 1,
        });
    })?;
    Ok(events)
}

/// The instructions in the ETMv4 trace in `buffer`.
pub fn count_instructions(buffer: &Buffer, code: &Code) -> Result<u64> {
    let mut count = 0;
    decode(buffer, code, |_, range| {
        count += u64::from(range.instructions)
    })?;
    Ok(count)
}

fn decode<F: FnMut(u8, &Element)>(buffer: &Buffer, code: &Code, mut range: F) -> Result<()> {
    unsafe extern "C" fn take<F: FnMut(u8, &Element)>(
        range: *mut c_void,
        _index: u32,
        id: u8,
        element: *const Element,
    ) -> c_int {
        // SAFETY: `range` is the closure of `decode`, and the element is valid during the call.
        let (range, element) = unsafe { (&mut *range.cast::<F>(), &*element) };
        if element.kind == INSTR_RANGE {
            range(id, element);
        }
        RESP_CONT
    }

    let api = API.as_ref().map_err(|error| anyhow!("OpenCSD: {error}"))?;
    let _alone = IN_USE.lock();
    let (bytes, mut failures, mut id) = (&buffer.bytes, 0, 0);
    // SAFETY: the code, the trace and the closure all outlive the tree, which is checked for null.
    let response = unsafe {
        let flags = FRAME_MEM_ALIGN | RESET_ON_4X_FSYNC;
        let tree = (api.create)((!buffer.is_framed).into(), flags);
        ensure!(!tree.is_null(), "OpenCSD could not allocate a tree");
        for config in buffer.units.iter().map(etm4_config) {
            let name = c"ETMV4I".as_ptr();
            failures |= (api.add_decoder)(tree, name, FULL_DECODER, config.as_ptr(), &mut id);
        }
        for (address, image) in &code.0 {
            let len = image.len() as u32;
            failures |= (api.add_memory)(tree, *address, MEM_SPACE_ANY, image.as_ptr(), len);
        }
        failures |= (api.set_callback)(tree, take::<F>, (&raw mut range).cast());
        let (len, mut used) = (bytes.len() as u32, 0);
        let response = (api.process)(tree, OP_DATA, 0, len, bytes.as_ptr(), &mut used);
        let response = response.max((api.process)(tree, OP_EOT, 0, 0, null(), &mut used));
        (api.destroy)(tree);
        response
    };
    ensure!(failures == 0, "OpenCSD refused its settings");
    ensure!(response < RESP_WAIT, "OpenCSD stopped with {response}");
    Ok(())
}

/// `ocsd_etmv4_cfg`.
fn etm4_config(unit: &Unit) -> [u32; 13] {
    let (mut config, registers) = ([0; 13], unit.registers);
    config[..4].copy_from_slice(&[
        registers.idr0,
        registers.idr1,
        registers.idr2,
        registers.idr8,
    ]);
    let trace_id = unit.trace_id.into();
    config[9..].copy_from_slice(&[registers.configr, trace_id, ARCH_AA64, PROFILE_CORTEX_A]);
    config
}
