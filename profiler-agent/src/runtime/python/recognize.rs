//! Tells which CPython a file holds, from the file alone.

use std::ops::Range;

use profiler_ebpf::runtime::Kind;
use profiler_ebpf::runtime::python::Layout;

use super::layouts::{FIRST_PUBLISHED, LAYOUTS};
use crate::image::Image;
use crate::runtime::{Interpreter, Support, loops};

const LOOP: &str = "_PyEval_EvalFrameDefault";
/// How `_Py_DebugOffsets` begins. The version and whether the build is free-threaded follow.
const COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
/// The release level of a version that is not an alpha or a beta, after which layouts are frozen.
const RELEASE_CANDIDATE: u8 = 0xc;

pub fn interpreter(image: &Image) -> Option<Interpreter> {
    let elf = image.elf()?;
    // The section is there from 3.10 on, however the file was linked and stripped.
    let section = elf
        .section(b".PyRuntime")
        .map(|section| section.addresses.clone());
    let is_old = section.is_none();
    if is_old {
        image.exported("Py_Initialize")?;
    }
    let [eval, runtime, version, since_3_10, since_3_9, debug] = image.symbols([
        LOOP,
        "_PyRuntime",
        "Py_Version",
        "PyIter_Send",
        "PyCMethod_New",
        "_Py_NegativeRefcount",
    ]);
    let runtime = runtime.or(section);
    let word = |symbol: &Option<Range<u64>>, offset: u16| {
        let at = elf.offset(symbol.as_ref()?.start.checked_add(offset.into())?)?;
        Some(u64::from_le_bytes(
            image.bytes(at..at.checked_add(8)?, 8)?.try_into().ok()?,
        ))
    };
    let published = |offset| word(&runtime, offset).filter(|_| word(&runtime, 0) == Some(COOKIE));
    let version = published(8).or_else(|| word(&version, 0));
    let version = version.map(|version| (version as u32).to_be_bytes());
    let minor = match version {
        Some([3, minor, ..]) => Some(minor),
        Some(_) => None,
        None => since_3_10.map(|_| 10).or(since_3_9.map(|_| 9)),
    };
    let title = match (version, minor) {
        (Some([major, minor, ..]), _) => format!("Python {major}.{minor}"),
        (None, Some(minor)) => format!("Python 3.{minor}"),
        (None, None) if is_old => "Python 3.8 or older".into(),
        (None, None) => "Python".into(),
    };

    let loops = eval.and_then(|eval| loops::parts(image, eval));
    let support = || {
        if elf.arch().is_none() {
            return Err("it is not a 64-bit build");
        }
        if loops.is_none() && !is_old {
            return Err("the program that embeds it is stripped and exports none of its symbols");
        }
        let known = LAYOUTS
            .iter()
            .find(|layout| Some(layout.minor) == minor.map(u16::from));
        let (known, runtime) = known
            .zip(runtime.as_ref())
            .ok_or("this version is not one that the agent knows")?;
        if version.is_some_and(|[.., release]| release >> 4 < RELEASE_CANDIDATE) {
            return Err("it is an alpha or a beta");
        } else if published(16).is_some_and(|is_free_threaded| is_free_threaded != 0) {
            return Err("it is a free-threaded build");
        } else if debug.is_some() {
            return Err("it is a debug build");
        }
        let layout = match known.minor {
            ..FIRST_PUBLISHED => Some(*known),
            _ => as_published(known, published),
        };
        Ok(Support {
            kind: Kind::PYTHON,
            root: runtime.start,
            layout: bytemuck::cast(layout.ok_or("the offsets that it publishes make no sense")?),
        })
    };
    Some(Interpreter {
        title,
        support: support(),
        loops: loops.unwrap_or_default(),
    })
}

/// Looks up each offset at the place that `places` has for it.
fn as_published(places: &Layout, published: impl Fn(u16) -> Option<u64>) -> Option<Layout> {
    const COUNT: usize = std::mem::offset_of!(Layout, text_wide_gap) / 2;
    let mut layout = *places;
    let fields: &mut [u16] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut layout));
    for field in fields[..COUNT].iter_mut().filter(|place| **place != 0) {
        *field = published(*field)?.try_into().ok()?;
    }
    Some(layout)
}
