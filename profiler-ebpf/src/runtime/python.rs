//! CPython: finds the running thread's state, and follows its chain of frames.

use bytemuck::{Pod, Zeroable};

use super::{Code, End, Found, Host, Runtime, Text, Thread};

/// Before this version, a code object has only the last part of its name.
pub const FIRST_WITH_QUALIFIED_NAMES: u16 = 11;

/// Longer names and paths are cut, in bytes as they are stored.
const MAX_TEXT_BYTES: u64 = 1024;
/// Instructions beyond this much of a table have no line.
const MAX_LINE_TABLE_BYTES: u64 = 32 << 10;
/// `pthread_self` is the thread pointer on x86-64, and less than this below it on arm64.
const MAX_PTHREAD_BYTES: u64 = 4096;
/// From 3.12 on, a frame with this `owner` or a higher one only marks a call from C.
const OWNED_BY_C: u8 = 3;
/// From 3.14 on, the low bits of a reference say how it is counted.
const TAG_BITS: u64 = 3;

/// Offsets in CPython's structures. One that a version lacks is 0.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[allow(missing_docs, reason = "`cargo xtask python` has the member for each")]
pub struct Layout {
    pub runtime_interpreters: u16,
    pub interpreter_next: u16,
    pub interpreter_threads: u16,
    pub thread_next: u16,
    pub thread_id: u16,
    /// The innermost frame, or in 3.11 and 3.12 the `_PyCFrame` that has it.
    pub thread_frame: u16,
    pub cframe_frame: u16,
    pub frame_previous: u16,
    pub frame_code: u16,
    pub frame_instruction: u16,
    /// `is_entry` in 3.11, and `owner` after it.
    pub frame_entry: u16,
    pub code_name: u16,
    pub code_file: u16,
    pub code_lines: u16,
    pub code_first_line: u16,
    /// The size of a code object. From 3.11 on, its instructions follow it.
    pub code_size: u16,
    pub object_type: u16,
    /// `tp_name`, which `tp_basicsize` follows.
    pub type_name: u16,
    pub bytes_size: u16,
    pub bytes_data: u16,
    pub text_length: u16,
    pub text_state: u16,
    pub text_ascii_data: u16,
    /// How much further on the characters are if they are not all ASCII.
    pub text_wide_gap: u16,
    /// The 11 of 3.11.
    pub minor: u16,
    pub unused: [u16; 3],
}

/// [`Code::facts`]. Its texts are the name, the file and the line table.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Facts {
    /// `co_firstlineno`.
    pub first_line: u32,
    /// The bytes in each character of the name, or 0 if the name is stored in some other way.
    pub name_width: u8,
    /// The same for the file.
    pub file_width: u8,
    /// The version, which decides the form of the line table.
    pub minor: u16,
}

/// Where a walk is. Each address is 0 when there is nothing left at its level.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Python {
    has_started: u64,
    /// The next interpreter. A thread that runs in several has frames in each.
    interpreter: u64,
    /// The next thread state.
    thread: u64,
    /// Not zero if that is only the hint.
    is_hint: u64,
    /// The next frame.
    frame: u64,
    unused: u64,
}

impl Runtime for Python {
    type Layout = Layout;

    #[inline(always)]
    fn next(
        &mut self,
        layout: &Layout,
        root: u64,
        thread: &Thread,
        host: &impl Host,
    ) -> Result<Found, End> {
        if self.frame != 0 {
            return self.next_frame(layout, host).ok_or(End::Unreadable);
        }
        let step = if self.thread != 0 {
            self.next_thread(layout, thread, host)
        } else if self.interpreter != 0 {
            self.next_interpreter(layout, host)
        } else if self.has_started == 0 {
            self.begin(layout, root, thread, host)
        } else {
            return Err(End::Root);
        };
        step.map(|()| Found::Nothing).ok_or(End::Unreadable)
    }

    #[inline(always)]
    fn describe(layout: &Layout, address: u64, code: &mut Code, host: &impl Host) -> Option<()> {
        // Only a code object of the build that the layout is for has a type of this size.
        let class = field(host, address, layout.object_type)?;
        let size = field(host, class.wrapping_add(8), layout.type_name)?;
        if size != u64::from(layout.code_size) {
            return None;
        }
        let first_line = field(host, address, layout.code_first_line)? as u32;
        code.facts = u64::from(first_line) | u64::from(layout.minor) << 48;
        // Its class is looked up in the source, which may be another after a restart.
        code.salt = address * u64::from(layout.minor < FIRST_WITH_QUALIFIED_NAMES);
        let name = field(host, address, layout.code_name)?;
        code.facts |= string(layout, name, &mut code.texts[0], host)? << 32;
        let file = field(host, address, layout.code_file)?;
        code.facts |= string(layout, file, &mut code.texts[1], host)? << 40;
        // That of a frozen module may be in a page of the program that was never touched.
        let lines = field(host, address, layout.code_lines)?;
        let len = field(host, lines, layout.bytes_size).unwrap_or(0);
        code.texts[2] = Text {
            address: lines.wrapping_add(layout.bytes_data.into()),
            len: len.min(MAX_LINE_TABLE_BYTES),
        };
        Some(())
    }
}

impl Python {
    /// A process with one interpreter tries the thread state that was right last time.
    #[inline(always)]
    fn begin(&mut self, layout: &Layout, root: u64, own: &Thread, host: &impl Host) -> Option<()> {
        self.has_started = 1;
        self.interpreter = field(host, root, layout.runtime_interpreters)?;
        if self.interpreter != 0 && field(host, self.interpreter, layout.interpreter_next)? == 0 {
            self.thread = host.word(own.hint as u32)?;
            self.is_hint = self.thread;
        }
        Some(())
    }

    #[inline(always)]
    fn next_interpreter(&mut self, layout: &Layout, host: &impl Host) -> Option<()> {
        self.thread = field(host, self.interpreter, layout.interpreter_threads)?;
        self.interpreter = field(host, self.interpreter, layout.interpreter_next)?;
        Some(())
    }

    #[inline(always)]
    fn next_thread(&mut self, layout: &Layout, own: &Thread, host: &impl Host) -> Option<()> {
        let (state, is_hint) = (self.thread, self.is_hint != 0);
        (self.thread, self.is_hint) = (0, 0);
        // A state that is new, or was freed, may have this thread's ID but has no frames.
        self.frame = innermost_frame(layout, state, own, host).unwrap_or(0);
        match (self.frame != 0, is_hint) {
            (true, true) => self.interpreter = 0,
            (true, false) => host.set_word(own.hint as u32, state),
            (false, true) => {}
            (false, false) => self.thread = field(host, state, layout.thread_next)?,
        }
        Some(())
    }

    #[inline(always)]
    fn next_frame(&mut self, layout: &Layout, host: &impl Host) -> Option<Found> {
        let frame = self.frame;
        self.frame = field(host, frame, layout.frame_previous)?;
        let code = field(host, frame, layout.frame_code)? & !TAG_BITS;
        let instruction = field(host, frame, layout.frame_instruction)?;
        let entry = field(host, frame, layout.frame_entry)? as u8;
        // A frame that has not begun is before its first instruction.
        let offset = instruction.wrapping_sub(code.wrapping_add(layout.code_size.into()));
        let (code, position, is_entry) = match layout.minor {
            ..=10 => (code, instruction as u32, true),
            11 => (code, offset as u32, entry != 0),
            15.. if self.frame == 0 => return Some(Found::Nothing),
            _ if entry >= OWNED_BY_C => (0, 0, true),
            _ => (code, offset as u32, false),
        };
        Some(Found::Frame {
            code,
            position,
            is_entry,
        })
    }
}

/// That of the thread state at `state`, if it is this thread's.
#[inline(always)]
fn innermost_frame(layout: &Layout, state: u64, own: &Thread, host: &impl Host) -> Option<u64> {
    let id = field(host, state, layout.thread_id)?;
    if own.pointer.wrapping_sub(id) >= MAX_PTHREAD_BYTES {
        return None;
    }
    let frame = field(host, state, layout.thread_frame)?;
    match layout.minor {
        11 | 12 => field(host, frame, layout.cframe_frame),
        // Every chain ends in a frame that stands for nothing.
        15.. => (field(host, frame, layout.frame_previous)? != 0).then_some(frame),
        _ => Some(frame),
    }
}

/// Notes where the characters of a `str` are, and returns the size of each.
#[inline(always)]
fn string(layout: &Layout, object: u64, text: &mut Text, host: &impl Host) -> Option<u64> {
    // The bit fields `interned:2, kind:3, compact:1, ascii:1`.
    let state = field(host, object, layout.text_state)?;
    let (width, is_wide) = ((state >> 2 & 7) * (state >> 5 & 1), !state >> 6 & 1);
    let start = u64::from(layout.text_ascii_data) + is_wide * u64::from(layout.text_wide_gap);
    text.address = object.wrapping_add(start);
    let length = field(host, object, layout.text_length)?;
    text.len = length.wrapping_mul(width).min(MAX_TEXT_BYTES);
    Some(width)
}

#[inline(always)]
fn field(host: &impl Host, object: u64, offset: u16) -> Option<u64> {
    host.read(object.wrapping_add(offset.into()))
}
