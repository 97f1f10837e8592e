//! The packets of ETMv4 and ETE, parsed without any state.

use super::element::AtomRun;
use super::{Config, Event, Transaction};

/// An address, relative to the last three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Address {
    /// Which of them it is based on, 0 for the newest.
    pub base: u8,
    /// The low bits that the packet replaces.
    pub mask: u64,
    pub bits: u64,
}

/// The payload of a context packet. An ID that is left out has not changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ContextChange {
    pub info: u8,
    pub vmid: Option<u32>,
    pub context_id: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packet {
    /// The first two bytes of an alignment synchronization packet.
    Zeros,
    Discard,
    Overflow,
    TraceInfo {
        uncommitted: u32,
        cycle_threshold: u32,
    },
    TraceOn,
    Timestamp {
        mask: u64,
        bits: u64,
    },
    /// The return address is the next address packet.
    Exception {
        kind: u16,
        /// Whether that address is also the target of the branch before.
        is_at_target: bool,
    },
    CycleCount {
        commit: u32,
        over_threshold: Option<u32>,
    },
    Commit(u32),
    /// Adds atoms, cancels elements, and then may invert the newest atom that is left.
    Correction {
        atoms: AtomRun,
        cancel: u32,
        mispredict: bool,
    },
    Atoms(AtomRun),
    Address(Address, Option<ContextChange>),
    /// Without a payload, the context is the last one.
    Context(Option<ContextChange>),
    SourceAddress(Address),
    Q(Option<Address>, Option<u32>),
    Note(Event),
    /// Ignore, Timestamp Marker, or ETMv4's Exception Return, which the code shows too.
    Ignore,
}

/// Why there is no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The bytes end inside it.
    Cut,
    Bad,
}

/// The lowest header of an atom packet. All higher ones are atom packets too.
pub(super) const FIRST_ATOM_HEADER: u8 = 0xc0;
/// The most atoms in a packet.
pub(super) const MAX_ATOMS: u32 = 24;

/// The atoms of a packet with this header.
#[inline(always)]
pub(super) fn atoms(header: u8) -> AtomRun {
    const TABLE: [(u32, u8); 64] = {
        let mut table = [(0, 0); 64];
        let mut index = 0;
        while index < table.len() {
            table[index] = atom_pattern(FIRST_ATOM_HEADER + index as u8);
            index += 1;
        }
        table
    };
    let (bits, count) = TABLE[usize::from(header) % TABLE.len()];
    AtomRun {
        bits: bits.into(),
        count: count.into(),
    }
}

const fn atom_pattern(header: u8) -> (u32, u8) {
    // Formats 1 to 3 list their atoms from bit 0 up.
    let listed = header.reverse_bits() as u32;
    match header {
        0xf6..=0xf7 => (listed >> 7, 1),
        0xd8..=0xdb => (listed >> 6, 2),
        0xf8..=0xff => (listed >> 5, 3),
        0xdc..=0xdf => ([0b0111, 0b0000, 0b0101, 0b1010][header as usize & 3], 4),
        0xd5..=0xd7 => ([0b00000, 0b01010, 0b10101][header as usize - 0xd5], 5),
        0xf5 => (0b01111, 5),
        // Format 6: a run of E, and one more atom.
        _ => {
            let count = (header & 0x1f) + 4;
            ((1 << count) - 1 - (header as u32 >> 5 & 1), count)
        }
    }
}

/// The bytes that are still to be parsed.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    /// Parses the next packet.
    pub fn packet(&mut self, config: &Config) -> Result<Packet, Fault> {
        let header = self.byte()?;
        Ok(match header {
            0x00 => match self.byte()? {
                0x00 => Packet::Zeros,
                0x03 => Packet::Discard,
                0x05 => Packet::Overflow,
                _ => return Err(Fault::Bad),
            },
            0x01 => self.trace_info()?,
            0x02 | 0x03 => self.timestamp(header)?,
            0x04 => Packet::TraceOn,
            0x06 => self.exception()?,
            0x07 if !config.is_ete => Packet::Ignore,
            0x09 if config.is_ete => {
                let _exception_level = self.byte()?;
                Packet::Note(Event::Instrumentation(self.integer(8)?))
            }
            0x0a if config.is_ete => Packet::Note(Event::Transaction(Transaction::Start)),
            0x0b if config.is_ete => Packet::Note(Event::Transaction(Transaction::Commit)),
            0x0c..=0x1f => self.cycle_count(header, config)?,
            0x2d => Packet::Commit(self.count()?),
            0x2e..=0x3f => self.correction(header)?,
            0x70 | 0x88 => Packet::Ignore,
            0x71..=0x7f => Packet::Note(Event::Programmed(header & 0xf)),
            0x80 => Packet::Context(None),
            0x81 => Packet::Context(Some(self.context(config)?)),
            // These have the payloads of the long addresses 0x9a, 0x9b, 0x9d and 0x9e.
            0x82 | 0x83 | 0x85 | 0x86 => {
                Packet::Address(self.address(header + 8)?, Some(self.context(config)?))
            }
            0x90..=0x9f => Packet::Address(self.address(header)?, None),
            0xac => Packet::Q(None, Some(self.count()?)),
            0xaf => Packet::Q(None, None),
            0xa0..=0xab => Packet::Q(Some(self.address(header)?), Some(self.count()?)),
            0xb0..=0xb9 if config.is_ete => {
                const FORMS: [u8; 10] = [0, 1, 2, 3, 5, 6, 0xa, 0xb, 0xd, 0xe];
                Packet::SourceAddress(self.address(FORMS[usize::from(header & 0xf)])?)
            }
            FIRST_ATOM_HEADER.. => Packet::Atoms(atoms(header)),
            _ => return Err(Fault::Bad),
        })
    }

    /// Parses an address whose form is in the low four bits of `header`.
    ///
    /// Each form comes twice: for instructions aligned to four bytes (IS0) and to two (IS1).
    #[inline(always)]
    pub fn address(&mut self, header: u8) -> Result<Address, Fault> {
        let low = |bits: u32| u64::MAX >> (u64::BITS - bits);
        let (mask, bits) = match header & 0xf {
            base @ 0..=2 => {
                let (mask, bits) = (0, 0);
                return Ok(Address { base, mask, bits });
            }
            form @ (5 | 6) => {
                let (shift, first) = (u32::from(7 - form), u64::from(self.byte()?));
                if first & 0x80 == 0 {
                    (low(7 + shift), first << shift)
                } else {
                    let bits = first & 0x7f | u64::from(self.byte()?) << 7;
                    (low(15 + shift), bits << shift)
                }
            }
            0xa => (low(32), word_aligned(self.integer(4)?)),
            0xb => (low(32), halfword_aligned(self.integer(4)?)),
            0xd => (low(64), word_aligned(self.integer(8)?)),
            0xe => (low(64), halfword_aligned(self.integer(8)?)),
            _ => return Err(Fault::Bad),
        };
        let base = 0;
        Ok(Address { base, mask, bits })
    }

    fn trace_info(&mut self) -> Result<Packet, Fault> {
        let present = self.count()?;
        // INFO, KEY, SPEC, CYCT, and one that is reserved.
        let mut sections = [0; 5];
        for (index, section) in sections.iter_mut().enumerate() {
            if present >> index & 1 == 1 {
                *section = self.count()?;
            }
        }
        Ok(Packet::TraceInfo {
            uncommitted: sections[2],
            cycle_threshold: sections[3],
        })
    }

    fn timestamp(&mut self, header: u8) -> Result<Packet, Fault> {
        let (mut mask, mut bits) = (0, 0);
        for shift in (0..=56).step_by(7) {
            let (byte, payload) = (self.byte()?, if shift == 56 { 0xff } else { 0x7f });
            mask |= payload << shift;
            bits |= (u64::from(byte) & payload) << shift;
            if byte & 0x80 == 0 {
                break;
            }
        }
        if header & 1 == 1 {
            // The cycles since the last cycle count, which the next one includes.
            self.count()?;
        }
        Ok(Packet::Timestamp { mask, bits })
    }

    fn exception(&mut self) -> Result<Packet, Fault> {
        let info = self.byte()?;
        let high = if info & 0x80 == 0 { 0 } else { self.byte()? };
        Ok(Packet::Exception {
            kind: u16::from(high & 0x1f) << 5 | u16::from(info >> 1 & 0x1f),
            is_at_target: info & 0x41 == 0x40,
        })
    }

    fn cycle_count(&mut self, header: u8, config: &Config) -> Result<Packet, Fault> {
        let (commit, over_threshold) = match header {
            0x0c | 0x0d => {
                let byte = u32::from(self.byte()?);
                let commit = match header & 1 {
                    0 => (byte >> 4) + 1,
                    _ => config.max_speculation.saturating_sub(15 - (byte >> 4)),
                };
                (commit, Some(byte & 0xf))
            }
            0x0e | 0x0f => {
                let commit = config.cycle_counts_commit.then(|| self.count());
                let commit = commit.transpose()?.unwrap_or(0);
                let is_known = header & 1 == 0;
                (commit, is_known.then(|| self.count()).transpose()?)
            }
            _ => (u32::from(header >> 2 & 3) + 1, Some(u32::from(header & 3))),
        };
        Ok(Packet::CycleCount {
            commit: commit * u32::from(config.cycle_counts_commit),
            over_threshold,
        })
    }

    /// Cancel formats 1 to 3, and Mispredict.
    fn correction(&mut self, header: u8) -> Result<Packet, Fault> {
        const ATOMS: [(u64, u32); 4] = [(0, 0), (0b1, 1), (0b11, 2), (0b0, 1)];
        let (atoms, cancel) = match header {
            0x2e | 0x2f => (0, self.count()?),
            0x30..=0x37 => (header & 3, u32::from(header >> 2 & 1)),
            _ => (header & 1, u32::from(header >> 1 & 3) + 2),
        };
        let (bits, count) = ATOMS[usize::from(atoms)];
        Ok(Packet::Correction {
            atoms: AtomRun { bits, count },
            cancel,
            mispredict: header != 0x2e,
        })
    }

    fn context(&mut self, config: &Config) -> Result<ContextChange, Fault> {
        let info = self.byte()?;
        let mut id = |flag: u8, bytes| {
            let id = (info & flag != 0).then(|| self.integer(bytes).map(|id| id as u32));
            id.transpose()
        };
        Ok(ContextChange {
            info,
            vmid: id(0x40, config.vmid_bytes)?,
            context_id: id(0x80, config.context_id_bytes)?,
        })
    }

    /// A number of up to 32 bits, seven to a byte.
    fn count(&mut self) -> Result<u32, Fault> {
        let mut count = 0;
        for shift in (0..u32::BITS).step_by(7) {
            let byte = self.byte()?;
            count |= u32::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(count);
            }
        }
        Err(Fault::Bad)
    }

    #[inline(always)]
    fn integer(&mut self, bytes: usize) -> Result<u64, Fault> {
        let mut word = [0; 8];
        word[..bytes].copy_from_slice(self.0.split_off(..bytes).ok_or(Fault::Cut)?);
        Ok(u64::from_le_bytes(word))
    }

    #[inline(always)]
    fn byte(&mut self) -> Result<u8, Fault> {
        self.0.split_off_first().copied().ok_or(Fault::Cut)
    }
}

#[inline(always)]
fn word_aligned(payload: u64) -> u64 {
    payload & !0xffff | (payload & 0x7f00) << 1 | (payload & 0x7f) << 2
}

#[inline(always)]
fn halfword_aligned(payload: u64) -> u64 {
    payload & !0xff | (payload & 0x7f) << 1
}
