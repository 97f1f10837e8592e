//! The code that eBPF has described, by its key. Processes that have the same code share it.

use std::cell::OnceCell;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_ebpf::runtime::tables::{SEED, sent_indices};
use profiler_ebpf::runtime::{Frame, PIECE_BYTES, Piece, TEXTS};

use super::{Function, Outcome, Place, Runtime};
use crate::unwind::Store;

/// Code is dropped once this much has been used or added twice over since its last use.
const GENERATION_BYTES: usize = 8 << 20;
/// Beyond this many, code that lacks pieces is given up.
const MAX_PARTIAL: usize = 256;

/// A piece of code of a runtime.
pub struct Code {
    /// A digest of all the rest.
    pub key: u64,
    facts: u64,
    texts: [Vec<u8>; TEXTS],
    /// Filled in by its first sample, which knows its runtime and its process.
    function: OnceCell<(&'static dyn Runtime, Function)>,
}

/// A frame: its code, and where it is in that.
pub type Position = (Rc<Code>, u32);

impl Code {
    /// Its function, and the line at `position`.
    pub fn at(&self, position: u32) -> Option<(&Function, u32)> {
        let (runtime, function) = self.function.get()?;
        Some((function, runtime.line(self.facts, &self.texts, position)))
    }

    /// Its names are there twice: as they came, and as text.
    fn size(&self) -> usize {
        size_of::<Self>() + 128 + self.texts.iter().map(Vec::len).sum::<usize>() * 3 / 2
    }
}

/// Code that lacks pieces.
#[derive(Default)]
struct Partial {
    /// The index of the piece that it needs next.
    next: u16,
    /// The facts of its first piece, and the hash so far.
    facts: u64,
    hash: u64,
    texts: [Vec<u8>; TEXTS],
}

pub struct Codes {
    store: Store,
    partial: HashMap<u64, Partial>,
    recent: HashMap<u64, Rc<Code>>,
    recent_bytes: usize,
    older: HashMap<u64, Rc<Code>>,
}

impl Codes {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            partial: HashMap::default(),
            recent: HashMap::default(),
            recent_bytes: 0,
            older: HashMap::default(),
        }
    }

    /// The secret that keys depend on.
    pub fn seed(&self) -> u64 {
        self.store.get(SEED)
    }

    /// Several CPUs may send the same pieces at once, and any may give up half way.
    pub fn add(&mut self, piece: &Piece) {
        if self.get(piece.key).is_some() {
            return;
        }
        if self.partial.len() >= MAX_PARTIAL && !self.partial.contains_key(&piece.key) {
            self.partial.clear();
        }
        let seed = self.seed();
        let partial = self.partial.entry(piece.key).or_default();
        if partial.next != piece.index || usize::from(piece.text) >= TEXTS {
            return;
        }
        if piece.index == 0 {
            (partial.facts, partial.hash) = (piece.facts, piece.first_hash(seed));
        }
        (partial.next, partial.hash) = (piece.index.wrapping_add(1), piece.add_to(partial.hash));
        let text = &mut partial.texts[usize::from(piece.text)];
        match bytemuck::bytes_of(&piece.bytes)[..PIECE_BYTES].get(..piece.len.into()) {
            Some(bytes) => text.extend(bytes),
            None => text.clear(),
        }
        // The texts were read twice, and a process could have changed them in between.
        if piece.is_last != 0
            && let Some(Partial {
                facts,
                hash,
                mut texts,
                ..
            }) = self.partial.remove(&piece.key)
            && hash == piece.key
        {
            texts.iter_mut().for_each(Vec::shrink_to_fit);
            self.keep(Rc::new(Code {
                key: piece.key,
                facts,
                texts,
                function: OnceCell::new(),
            }));
        }
    }

    /// Finds the code of every frame of `runtime`, or fails for all of them.
    pub(super) fn name(
        &mut self,
        places: Vec<Place<Frame>>,
        runtime: &'static dyn Runtime,
        source: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>,
    ) -> Result<Vec<Place<Position>>, Outcome> {
        let (mut named, mut failure) = (Vec::with_capacity(places.len()), None);
        for place in places {
            let frame = match place {
                Place::Runtime(frame) => frame,
                Place::Native(index) => {
                    named.push(Place::Native(index));
                    continue;
                }
            };
            let Some(code) = self.get(frame.key) else {
                self.ask_again(frame.key);
                failure = Some(Outcome::NameLost);
                continue;
            };
            let function = || (runtime, runtime.function(code.facts, &code.texts, source));
            if !code.function.get_or_init(function).1.is_hidden {
                named.push(Place::Runtime((code, frame.position)));
            }
        }
        failure.map_or(Ok(named), Err)
    }

    fn get(&mut self, key: u64) -> Option<Rc<Code>> {
        if let Some(code) = self.recent.get(&key) {
            return Some(Rc::clone(code));
        }
        let code = self.older.remove(&key)?;
        self.keep(Rc::clone(&code));
        Some(code)
    }

    fn keep(&mut self, code: Rc<Code>) {
        if self.recent_bytes >= GENERATION_BYTES {
            self.older.keys().for_each(|&key| self.ask_again(key));
            (self.older, self.recent_bytes) = (std::mem::take(&mut self.recent), 0);
        }
        self.recent_bytes += code.size();
        self.recent.insert(code.key, code);
    }

    fn ask_again(&self, key: u64) {
        for index in sent_indices(key) {
            if self.store.get(index) == key {
                self.store.set(index, 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    fn pieces(salt: u64, texts: &[Vec<u8>; TEXTS]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (text, bytes) in (0..).zip(texts) {
            for chunk in bytes.chunks(PIECE_BYTES) {
                let (index, len) = (pieces.len() as u16, chunk.len() as u16);
                let mut piece = Piece {
                    salt,
                    index,
                    text,
                    len,
                    ..Piece::zeroed()
                };
                bytemuck::bytes_of_mut(&mut piece.bytes)[..chunk.len()].copy_from_slice(chunk);
                pieces.push(piece);
            }
        }
        pieces.last_mut().unwrap().is_last = 1;
        let key = pieces
            .iter()
            .fold(pieces[0].first_hash(0), |hash, piece| piece.add_to(hash));
        pieces.iter_mut().for_each(|piece| piece.key = key);
        pieces
    }

    #[test]
    fn code_is_whole_or_missing_and_memory_is_bounded() {
        let mut random = fastrand::Rng::with_seed(8);
        let mut codes = Codes::new(Store::new(None).unwrap());
        let mut keys = Vec::new();
        for number in 1..6000 {
            let mut text = || vec![random.u8(..); random.usize(1..4000)];
            let texts = [text(), text(), text()];
            let (pieces, is_lossy) = (pieces(number, &texts), number % 3 == 0);
            let key = pieces[0].key;
            keys.push(key);
            // Two CPUs at once.
            let mut next = [0, 0];
            while next != [pieces.len(); 2] {
                let next = &mut next[random.usize(..2)];
                if let Some(piece) = pieces.get(*next) {
                    *next += 1;
                    match random.u8(..16) {
                        0 if is_lossy => {}
                        1 if is_lossy => codes.add(&Piece {
                            bytes: [7; _],
                            ..*piece
                        }),
                        _ => codes.add(piece),
                    }
                }
            }
            assert!(codes.get(key).map_or(is_lossy, |code| code.texts == texts));
            assert!(codes.get(keys[0]).is_some(), "what is in use stays");
        }
        let kept = codes.recent.values().chain(codes.older.values());
        assert!(kept.map(|code| code.size()).sum::<usize>() < 2 * GENERATION_BYTES + (64 << 10));
        assert!(codes.get(keys[1]).is_none() && codes.partial.len() <= MAX_PARTIAL);
    }
}
