//! Walks the frames of any runtime, in small steps. All state is in the [`Walk`], whose content the
//! verifier does not follow, so it checks each kind of step once.

use bytemuck::{Pod, Zeroable};

use super::tables::{ENTRY_WORDS, SEED, entry_index, hint_index, sent_indices};
use super::{Code, End, Entry, Found, Frame, Kind, PIECE_BYTES, Piece, TEXTS, python};
use crate::unwind::Memory;
use crate::unwind::tables::Tables;

/// The most steps for one sample. A frame takes five or so, and each reads little.
pub const MAX_STEPS: u32 = 8192;

/// How many pieces of code a walk remembers, so that recursion is not hashed over and over.
const RECENT: usize = 8;

/// What a walk needs of the machine.
pub trait Host: Memory + Tables {
    /// Copies `len` bytes, at most [`PIECE_BYTES`], from `address`. Returns whether it could.
    fn read_bytes(&self, address: u64, len: u64, into: &mut [u64; 32]) -> bool;
    /// Writes a word of the tables.
    fn set_word(&self, index: u32, word: u64);
    /// Gives the agent a piece. Returns whether there was room.
    fn send(&self, piece: &Piece) -> bool;
}

/// The thread that is walked.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Thread {
    /// Its thread pointer.
    pub pointer: u64,
    /// The index of its hint in the tables.
    pub hint: u64,
}

const FINDING: u64 = 0;
const DESCRIBING: u64 = 1;
const HASHING: u64 = 2;
const SENDING: u64 = 3;

/// A walk in progress.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Walk {
    entry: Entry,
    thread: Thread,
    /// The runtime's own state, which starts as zeros.
    state: [u64; 6],
    phase: u64,
    /// The frame that is being named, and the address of its code.
    frame: Frame,
    address: u64,
    code: Code,
    /// How far its texts have been read.
    text: u64,
    offset: u64,
    piece: Piece,
    /// Addresses and their keys. The thread stands still, so its frames keep their code alive.
    recent: [[u64; 2]; RECENT],
}

impl Walk {
    /// Starts on the thread with the global ID `tid`, by the entry in `slot`. Returns its identity.
    #[inline(always)]
    pub fn start(&mut self, host: &impl Host, slot: u32, tid: u32, pointer: u64) -> Option<u64> {
        let words: &mut [u64; ENTRY_WORDS as usize] = bytemuck::cast_mut(&mut self.entry);
        for (index, word) in (entry_index(slot)..).zip(words) {
            *word = host.word(index)?;
        }
        let hint = hint_index(tid).into();
        self.thread = Thread { pointer, hint };
        self.phase = FINDING;
        clear(&mut self.state);
        clear(self.recent.as_flattened_mut());
        host.word(entry_index(slot))
            .filter(|&identity| identity != 0 && identity == self.entry.identity)
    }

    /// Goes on, and returns a frame if that completed one.
    #[inline(always)]
    pub fn step(&mut self, host: &impl Host) -> Result<Option<Frame>, End> {
        if self.phase >= HASHING {
            return Ok(self.read_piece(host));
        }
        match self.entry.kind {
            Kind::PYTHON => self.ask::<python::Python>(host),
            _ => Err(End::Unreadable),
        }
    }

    #[inline(always)]
    fn ask<R: Runtime>(&mut self, host: &impl Host) -> Result<Option<Frame>, End> {
        let layout = bytemuck::cast_ref(&self.entry.layout);
        if self.phase == DESCRIBING {
            R::describe(layout, self.address, &mut self.code, host).ok_or(End::Unreadable)?;
            (self.piece.facts, self.piece.salt) = (self.code.facts, self.code.salt);
            self.frame.key = self.piece.first_hash(host.word(SEED).unwrap_or(0));
            self.rewind(HASHING);
            return Ok(None);
        }
        let runtime: &mut R = bytemuck::cast_mut(&mut self.state);
        let Found::Frame {
            code,
            position,
            is_entry,
        } = runtime.next(layout, self.entry.root, &self.thread, host)?
        else {
            return Ok(None);
        };
        let [recent, key] = self.recent[recent_index(code)];
        self.address = code;
        self.frame = Frame {
            key: if code == 0 { 0 } else { key },
            position,
            is_entry: is_entry.into(),
        };
        if code == 0 || code == recent {
            return Ok(Some(self.frame));
        }
        self.phase = DESCRIBING;
        Ok(None)
    }

    #[inline(always)]
    fn rewind(&mut self, phase: u64) {
        (self.phase, self.text, self.offset, self.piece.index) = (phase, 0, 0, 0);
    }

    /// The texts are read once for their key, and again only if they must be sent.
    #[inline(always)]
    fn read_piece(&mut self, host: &impl Host) -> Option<Frame> {
        let (text, piece) = (self.code.texts[self.text as usize & 3], &mut self.piece);
        let len = text.len.wrapping_sub(self.offset).min(PIECE_BYTES as u64);
        clear(&mut piece.bytes);
        (piece.text, piece.len) = (self.text as u16, len as u16);
        let address = text.address.wrapping_add(self.offset);
        self.offset += len;
        if !host.read_bytes(address, len, &mut piece.bytes) {
            (piece.len, self.offset) = (Piece::UNREADABLE, text.len);
        }
        if self.offset >= text.len {
            (self.text, self.offset) = (self.text + 1, 0);
        }
        piece.is_last = (self.text / TEXTS as u64) as u16;
        // Makes what follows read the state anew, so that the verifier sees one path to it.
        let this = core::hint::black_box(self);
        if this.phase == SENDING {
            this.send(host)
        } else {
            this.hash(host)
        }
    }

    #[inline(always)]
    fn hash(&mut self, host: &impl Host) -> Option<Frame> {
        self.frame.key = self.piece.add_to(self.frame.key);
        if self.piece.is_last == 0 {
            return None;
        }
        let [first, second] = sent_indices(self.frame.key);
        let key = Some(self.frame.key);
        if host.word(first) == key || host.word(second) == key {
            return self.finish();
        }
        self.piece.key = self.frame.key;
        self.rewind(SENDING);
        None
    }

    #[inline(always)]
    fn send(&mut self, host: &impl Host) -> Option<Frame> {
        if !host.send(&self.piece) {
            return self.finish();
        }
        self.piece.index += 1;
        if self.piece.is_last == 0 {
            return None;
        }
        let [first, second] = sent_indices(self.frame.key);
        let is_free = host.word(first) == Some(0);
        host.set_word(if is_free { first } else { second }, self.frame.key);
        self.finish()
    }

    #[inline(always)]
    fn finish(&mut self) -> Option<Frame> {
        self.recent[recent_index(self.address)] = [self.address, self.frame.key];
        self.phase = FINDING;
        Some(self.frame)
    }
}

/// The part of a runtime that runs in eBPF. The type itself is the state of its walk, of six words.
pub trait Runtime: Pod {
    /// Its form of [`Entry::layout`].
    type Layout: Pod;

    /// Takes one step towards the next frame of `thread`.
    fn next(
        &mut self,
        layout: &Self::Layout,
        root: u64,
        thread: &Thread,
        host: &impl Host,
    ) -> Result<Found, End>;

    /// Fills in `code` for an `address` that [`Self::next`] found.
    fn describe(
        layout: &Self::Layout,
        address: u64,
        code: &mut Code,
        host: &impl Host,
    ) -> Option<()>;
}

/// Plain zeros would become a call of `memset`, which in eBPF is a loop over bytes.
#[inline(always)]
fn clear(words: &mut [u64]) {
    words.fill(core::hint::black_box(0));
}

#[inline(always)]
fn recent_index(address: u64) -> usize {
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % RECENT
}
