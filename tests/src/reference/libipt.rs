//! Intel's libipt 2, loaded at run time so that this crate builds without it.
#![allow(unsafe_code, reason = "libipt is a C library")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use libloading::Library;

use crate::generator::pt::{BUS_RATIO, MTC_PERIOD, TSC_PER_CTC};
use crate::generator::{Branch, Mapping};

const PTE_EOS: c_int = 7;
const PTS_EVENT_PENDING: c_int = 1;

type Handle = *mut c_void;

/// The start of `struct pt_config`. libipt takes what lies beyond `size` as zero.
#[repr(C)]
struct Config {
    size: usize,
    begin: *const u8,
    end: *const u8,
    callback_cpu_and_errata: [u64; 11],
    crystal_to_tsc: [u32; 2],
    mtc_period: u8,
    nominal_ratio: u8,
    padding_and_flags: [u8; 6],
}

impl Config {
    /// Without `timing`, libipt does not work out the times of MTC and CYC packets.
    fn new(trace: &[u8], timing: bool) -> Self {
        let bounds = trace.as_ptr_range();
        Self {
            size: match timing {
                true => size_of::<Self>(),
                false => std::mem::offset_of!(Self, callback_cpu_and_errata),
            },
            begin: bounds.start,
            end: bounds.end,
            callback_cpu_and_errata: [0; 11],
            crystal_to_tsc: [1, TSC_PER_CTC as u32],
            mtc_period: MTC_PERIOD as u8,
            nominal_ratio: BUS_RATIO,
            // `keep_tcal_on_ovf`
            padding_and_flags: [0, 0, 2, 0, 0, 0],
        }
    }
}

/// `struct pt_block`. `struct pt_insn` is smaller, and also begins with `ip`.
#[repr(C)]
#[derive(Default)]
struct Item {
    ip: u64,
    end_ip: u64,
    isid_mode_iclass: [c_int; 3],
    ninsn: u16,
    rest: [u8; 18],
}

/// Room for a `struct pt_event`.
type Event = [u64; 8];

/// The instruction decoder and the block decoder have the same functions.
struct Layer {
    alloc: unsafe extern "C" fn(*const Config) -> Handle,
    free: unsafe extern "C" fn(Handle),
    set_image: unsafe extern "C" fn(Handle, Handle) -> c_int,
    sync_forward: unsafe extern "C" fn(Handle) -> c_int,
    get_offset: unsafe extern "C" fn(Handle, *mut u64) -> c_int,
    next: unsafe extern "C" fn(Handle, *mut Item, usize) -> c_int,
    event: unsafe extern "C" fn(Handle, *mut Event, usize) -> c_int,
}

struct Api {
    instructions: Layer,
    blocks: Layer,
    errstr: unsafe extern "C" fn(c_int) -> *const c_char,
    iscache_alloc: unsafe extern "C" fn(*const c_char) -> Handle,
    iscache_free: unsafe extern "C" fn(Handle),
    iscache_set_limit: unsafe extern "C" fn(Handle, u64) -> c_int,
    iscache_add_file: unsafe extern "C" fn(Handle, *const c_char, u64, u64, u64) -> c_int,
    image_alloc: unsafe extern "C" fn(*const c_char) -> Handle,
    image_free: unsafe extern "C" fn(Handle),
    image_add_cached: unsafe extern "C" fn(Handle, Handle, c_int, *const c_void) -> c_int,
    /// Keeps the functions loaded.
    _library: Library,
}

static API: LazyLock<Result<Api, libloading::Error>> = LazyLock::new(|| {
    // SAFETY: libipt has no initializers, and each field has the type that intel-pt.h declares.
    unsafe {
        let library = Library::new("libipt.so.2")?;
        let layer = |prefix: &str| -> Result<Layer, libloading::Error> {
            let name = |function: &str| format!("pt_{prefix}_{function}").into_bytes();
            Ok(Layer {
                alloc: *library.get(&name("alloc_decoder"))?,
                free: *library.get(&name("free_decoder"))?,
                set_image: *library.get(&name("set_image"))?,
                sync_forward: *library.get(&name("sync_forward"))?,
                get_offset: *library.get(&name("get_offset"))?,
                next: *library.get(&name("next"))?,
                event: *library.get(&name("event"))?,
            })
        };
        Ok(Api {
            instructions: layer("insn")?,
            blocks: layer("blk")?,
            errstr: *library.get(b"pt_errstr")?,
            iscache_alloc: *library.get(b"pt_iscache_alloc")?,
            iscache_free: *library.get(b"pt_iscache_free")?,
            iscache_set_limit: *library.get(b"pt_iscache_set_limit")?,
            iscache_add_file: *library.get(b"pt_iscache_add_file")?,
            image_alloc: *library.get(b"pt_image_alloc")?,
            image_free: *library.get(b"pt_image_free")?,
            image_add_cached: *library.get(b"pt_image_add_cached")?,
            _library: library,
        })
    }
});

/// Whether libipt is installed.
pub fn available() -> bool {
    API.is_ok()
}

/// An object of libipt's, with the function that frees it.
struct Owned(Handle, unsafe extern "C" fn(Handle));

impl Owned {
    fn new(handle: Handle, free: unsafe extern "C" fn(Handle)) -> Result<Self> {
        if handle.is_null() {
            bail!("libipt could not allocate an object");
        }
        Ok(Self(handle, free))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle came from the allocator that goes with this function, and is freed once.
        unsafe { self.1(self.0) }
    }
}

/// The code of a process, in libipt's image section cache.
///
/// A new image is cold. Sections then stay mapped, with their block caches, from one trace to the
/// next, which is libipt's fastest set-up for many small samples.
pub struct Image {
    api: &'static Api,
    image: Owned,
    _cache: Owned,
}

impl Image {
    /// An image of these mappings.
    pub fn new(mappings: &[Mapping]) -> Result<Self> {
        let api = API
            .as_ref()
            .map_err(|error| anyhow!("loading libipt: {error}"))?;
        // SAFETY: names and address spaces may be null, the handles are live, and libipt copies the path.
        unsafe {
            let cache = Owned::new((api.iscache_alloc)(null()), api.iscache_free)?;
            let image = Owned::new((api.image_alloc)(null()), api.image_free)?;
            // The default limit of 0 would unmap a section, and drop its block cache, on leaving it.
            api.check((api.iscache_set_limit)(cache.0, u64::MAX))?;
            for Mapping {
                path,
                start,
                length,
                offset,
            } in mappings
            {
                let path = CString::new(path.as_os_str().as_encoded_bytes())?;
                let section =
                    (api.iscache_add_file)(cache.0, path.as_ptr(), *offset, *length, *start);
                api.check((api.image_add_cached)(
                    image.0,
                    cache.0,
                    api.check(section)?,
                    null(),
                ))?;
            }
            Ok(Self {
                api,
                image,
                _cache: cache,
            })
        }
    }

    /// The address of every instruction from the first PSB of `trace`, by the instruction decoder.
    pub fn addresses(&mut self, trace: &[u8]) -> Result<Vec<u64>> {
        let mut addresses = Vec::new();
        self.decode(&self.api.instructions, trace, |item| {
            if item.ip != 0 {
                addresses.push(item.ip);
            }
        })?;
        Ok(addresses)
    }

    /// The number of instructions from the first PSB of `trace`, by the block decoder. Blocks are
    /// as long as libipt can make them: they do not end at calls or jumps.
    pub fn count_instructions(&mut self, trace: &[u8]) -> Result<u64> {
        let mut count = 0;
        self.decode(&self.api.blocks, trace, |block| {
            count += u64::from(block.ninsn)
        })?;
        Ok(count)
    }

    /// Visits each item, and perhaps an empty one at the end. Any error but the end of the trace fails.
    fn decode(&mut self, layer: &Layer, trace: &[u8], mut visit: impl FnMut(&Item)) -> Result<()> {
        let config = Config::new(trace, false);
        let (mut item, mut event, mut offset) = (Item::default(), Event::default(), 0);
        // SAFETY: the trace and the image outlive the decoder, which only reads the trace, and
        // libipt writes no more of an item or an event than the size that it is given.
        let status = unsafe {
            let decoder = Owned::new((layer.alloc)(&config), layer.free)?;
            self.api.check((layer.set_image)(decoder.0, self.image.0))?;
            let mut status = (layer.sync_forward)(decoder.0);
            while status >= 0 {
                if status & PTS_EVENT_PENDING != 0 {
                    status = (layer.event)(decoder.0, &mut event, size_of::<Event>());
                } else {
                    (item.ip, item.ninsn) = (0, 0);
                    status = (layer.next)(decoder.0, &mut item, size_of::<Item>());
                    visit(&item);
                }
            }
            (layer.get_offset)(decoder.0, &mut offset);
            status
        };
        if status != -PTE_EOS {
            let place = || format!("at offset {offset:#x}, address {:#x}", item.ip);
            self.api
                .check(status)
                .map_err(|error| error.context(place()))?;
        }
        Ok(())
    }
}

/// What a CPU ran from one start of tracing to the next.
pub struct Stay {
    /// The low 56 bits of the TSC at the start.
    pub tsc: u64,
    /// The taken branches. Starts are among them, but not stops, or the last before an overflow.
    pub branches: Vec<Branch>,
}

/// Decodes the trace of a CPU that runs several programs. `choose` says which of `images` has the
/// CPU at a time.
pub fn stays(trace: &[u8], images: &[Image], choose: impl Fn(u64) -> usize) -> Result<Vec<Stay>> {
    // `enum pt_event_type`, and `ptic_call` to `ptic_jump`.
    const ENABLED: u32 = 0;
    const DISABLED: u32 = 1;
    const ASYNC_DISABLED: u32 = 2;
    const OVERFLOW: u32 = 6;
    const ALWAYS_TAKEN: std::ops::RangeInclusive<u32> = 2..=4;
    let (api, config) = (images[0].api, Config::new(trace, true));
    let layer = &api.instructions;
    let (mut item, mut event, mut stays) = (Item::default(), Event::default(), Vec::<Stay>::new());
    // The last instruction, and the address that would follow it without a branch.
    let mut last: Option<(u64, u64)> = None;
    // SAFETY: as in `Image::decode`.
    let status = unsafe {
        let decoder = Owned::new((layer.alloc)(&config), layer.free)?;
        let mut status = (layer.sync_forward)(decoder.0);
        while status >= 0 {
            let (reached, next) = if status & PTS_EVENT_PENDING != 0 {
                status = (layer.event)(decoder.0, &mut event, size_of::<Event>());
                let [kind, tsc, _, _, _, address, ..] = event;
                match kind as u32 {
                    ENABLED | OVERFLOW => {
                        api.check((layer.set_image)(decoder.0, images[choose(tsc)].image.0))?;
                        let branches = vec![(0, address)];
                        stays.push(Stay { tsc, branches });
                        (None, None)
                    }
                    DISABLED => (None, None),
                    ASYNC_DISABLED => (Some(address), None),
                    _ => continue,
                }
            } else {
                item.ip = 0;
                status = (layer.next)(decoder.0, &mut item, size_of::<Item>());
                // `struct pt_insn` has its class at byte 16, and its size at byte 35.
                let class = item.isid_mode_iclass[0] as u32;
                let after = item.ip + u64::from(item.rest[5]);
                let after = if ALWAYS_TAKEN.contains(&class) {
                    0
                } else {
                    after
                };
                (Some(item.ip).filter(|ip| *ip != 0), Some((item.ip, after)))
            };
            if let (Some((from, after)), Some(to), Some(stay)) = (last, reached, stays.last_mut())
                && to != after
            {
                stay.branches.push((from, to));
            }
            last = next;
        }
        status
    };
    if status != -PTE_EOS {
        api.check(status)?;
    }
    Ok(stays)
}

impl Api {
    fn check(&self, status: c_int) -> Result<c_int> {
        if status < 0 {
            // SAFETY: pt_errstr returns a static string for any code.
            let message = unsafe { CStr::from_ptr((self.errstr)(-status)) };
            bail!("libipt: {}", message.to_string_lossy());
        }
        Ok(status)
    }
}
