//! The names that someone may have meant.

use std::collections::BTreeSet;

use super::pattern::split_clone;
use crate::image::demangle;

/// How many are suggested.
const MAX_NAMES: usize = 5;
/// How many symbols are demangled to find them.
const MAX_CANDIDATES: usize = 512;
/// Longer names are compared only by their ends.
const MAX_COMPARED: usize = 128;

/// The closest of the names that it is offered.
pub struct Nearest {
    wanted: String,
    best: BTreeSet<(usize, usize, String)>,
}

impl Nearest {
    pub fn new(wanted: &str) -> Self {
        Self {
            wanted: wanted.to_lowercase(),
            best: BTreeSet::new(),
        }
    }

    pub fn offer(&mut self, name: &str) {
        let lower = name.to_lowercase();
        let stem = &lower[..split_clone(lower.as_bytes()).0.len()];
        // People leave out namespaces, packages and parameters.
        let tails = stem
            .match_indices([':', '.', '/'])
            .map(|(at, _)| &stem[at + 1..]);
        let bare = self
            .wanted
            .split_once('(')
            .filter(|(name, _)| !name.ends_with('.'));
        let wanted = bare.map_or(&*self.wanted, |(name, _)| name);
        let whole = tails
            .chain([stem])
            .filter_map(|tail| distance(wanted, tail))
            .min();
        let by_last = || Some(MAX_COMPARED + distance(last_word(wanted), last_word(stem))?);
        if let Some(distance) = whole.or_else(by_last) {
            self.best.insert((distance, name.len(), name.to_owned()));
            if self.best.len() > MAX_NAMES {
                self.best.pop_last();
            }
        }
    }

    /// The closest first.
    pub fn names(self) -> Vec<String> {
        self.best.into_iter().map(|(.., name)| name).collect()
    }
}

fn last_word(name: &str) -> &str {
    name.rsplit([':', '.']).next().unwrap_or(name)
}

/// How far `name` is from `wanted`, unless that is far. Both are in lower case.
fn distance(wanted: &str, name: &str) -> Option<usize> {
    let limit = most_edits(wanted.len());
    let is_comparable = wanted.len() <= MAX_COMPARED && wanted.len().abs_diff(name.len()) <= limit;
    let edits = is_comparable.then(|| strsim::osa_distance(wanted, name));
    let holds = || (wanted.len() >= 4 && name.contains(wanted)).then_some(limit + 1);
    edits.filter(|&edits| edits <= limit).or_else(holds)
}

fn most_edits(len: usize) -> usize {
    (len / 4).clamp(1, 3)
}

/// Picks raw symbols that are worth demangling, by the last word of the name.
pub struct Candidates<'a> {
    name: &'a str,
    words: Vec<&'a str>,
    last: String,
    letters: u32,
    best: BTreeSet<(usize, usize, Vec<u8>)>,
}

impl<'a> Candidates<'a> {
    pub fn new(name: &'a str, words: Vec<&'a str>) -> Self {
        let last = words.last().unwrap_or(&name).to_lowercase();
        Self {
            name,
            words,
            letters: letters(last.as_bytes()),
            last,
            best: BTreeSet::new(),
        }
    }

    pub fn offer(&mut self, symbol: &[u8]) {
        let limit = most_edits(self.last.len());
        let close = identifiers(split_clone(symbol).0).filter_map(|word| {
            // Each edit makes up for one letter at most.
            let may_be = word.len() + limit >= self.last.len()
                && (self.letters & !letters(word)).count_ones() as usize <= limit;
            let word = str::from_utf8(word).ok().filter(|_| may_be)?;
            distance(&self.last, &word.to_ascii_lowercase())
        });
        let Some(distance) = close.min() else {
            return;
        };
        let lacks = |word: &&&str| memchr::memmem::find(symbol, word.as_bytes()).is_none();
        let rank = distance + self.words.iter().filter(lacks).count();
        self.best.insert((rank, symbol.len(), symbol.to_vec()));
        if self.best.len() > MAX_CANDIDATES {
            self.best.pop_last();
        }
    }

    pub fn names(self) -> Vec<String> {
        let mut nearest = Nearest::new(self.name.split('@').next().unwrap_or_default());
        for (.., symbol) in self.best {
            // A part can be probed by its own name. Other copies go by their function's.
            let (stem, suffix) = split_clone(&symbol);
            let is_part = suffix.starts_with(b".part") && !suffix.ends_with(b".cold");
            if !suffix.ends_with(b".cold") {
                nearest.offer(&demangle(if is_part { &symbol } else { stem }));
            }
        }
        nearest.names()
    }
}

/// The set of letters in `word`, in either case.
fn letters(word: &[u8]) -> u32 {
    word.iter().fold(0, |set, byte| set | 1 << (byte & 31))
}

/// The identifiers of a symbol: those that follow their length if it is mangled, or else its last.
fn identifiers(symbol: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_mangled = symbol.starts_with(b"_Z") || symbol.starts_with(b"_R");
    let plain = symbol.rsplit(|&byte| byte == b'.').next();
    let mut rest = if is_mangled { symbol } else { &[] };
    // Rust's newer scheme has a crate's hash, with digits, before the first of them.
    if symbol.starts_with(b"_R") {
        rest = &rest[memchr::memchr(b'_', &rest[1..]).map_or(0, |at| at + 1)..];
    }
    let mangled = std::iter::from_fn(move || {
        rest = &rest[rest.iter().position(u8::is_ascii_digit)?..];
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let len = str::from_utf8(&rest[..digits]).ok()?.parse().unwrap_or(0);
        // `S1_` and `T0_` refer back, and are no lengths.
        let len = if rest.get(digits) == Some(&b'_') && len < 4 {
            0
        } else {
            len
        };
        let (word, after) = rest[digits..]
            .split_at_checked(len)
            .unwrap_or((&[], &rest[digits..]));
        rest = after;
        Some(word)
    });
    mangled.chain(plain.filter(|_| !is_mangled))
}
