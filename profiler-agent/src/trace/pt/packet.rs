//! The packets, as in the SDM's "Packet Definitions".

use super::psb::PSB;

/// The address in a TIP or FUP packet, compressed against the one before (SDM, "IP Compression").
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The bits that the packet gives.
    bits: u64,
    /// The bits that are those of the last address.
    kept: u64,
}

impl Ip {
    /// Returns the whole address, given the one before.
    #[inline]
    pub fn expand(self, last: u64) -> u64 {
        last & self.kept | self.bits
    }

    /// Whether the address does not depend on the one before.
    pub(super) fn is_whole(self) -> bool {
        self.kept == 0
    }

    /// Returns the length of the payload that follows `header`, unless its form is reserved.
    #[inline]
    pub(super) fn payload_bytes(header: u8) -> Option<usize> {
        const BYTES: [u8; 8] = [0, 2, 4, 6, 6, u8::MAX, 8, u8::MAX];
        let bytes = BYTES[usize::from(header >> 5)];
        (bytes != u8::MAX).then_some(bytes.into())
    }

    /// Reads a payload that is not empty from the low bytes of `word`.
    #[inline]
    pub(super) fn new(header: u8, word: u64) -> Self {
        const KEPT: [u64; 8] = [!0, !0 << 16, !0 << 32, 0, !0 << 48, !0, 0, !0];
        const SIGN_EXTENDED: u8 = 3;
        let kept = KEPT[usize::from(header >> 5)];
        let unused = u32::from(header >> 5 == SIGN_EXTENDED) * 16;
        let bits = ((word << unused) as i64 >> unused) as u64 & !kept;
        Self { bits, kept }
    }
}

/// A packet. An address of `None` was suppressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// Padding.
    Pad,
    /// Taken or not taken, short or long.
    Tnt {
        /// 1 for taken. The oldest is the highest of the low `count` bits.
        bits: u64,
        /// The branches.
        count: u8,
    },
    /// The target of an indirect branch or an event.
    Tip(Option<Ip>),
    /// Tracing starts.
    TipPge(Option<Ip>),
    /// Tracing stops.
    TipPgd(Option<Ip>),
    /// The address at which an event struck.
    Fup(Option<Ip>),
    /// The width of the code that follows: 16, 32 or 64.
    ModeExec(u8),
    /// A transaction began, committed or aborted.
    ModeTsx {
        /// Whether one is open now.
        in_transaction: bool,
        /// Whether one was aborted.
        aborted: bool,
    },
    /// A point at which a decoder can start. Status packets follow, up to [`Packet::PsbEnd`].
    Psb,
    /// The end of the status packets.
    PsbEnd,
    /// Packets were dropped.
    Ovf,
    /// The program entered a range that stops tracing.
    TraceStop,
    /// The low 56 bits of the time-stamp counter.
    Tsc(u64),
    /// Eight bits of the crystal clock.
    Mtc(u8),
    /// The crystal clock at the last TSC packet.
    Tma {
        /// Its low 16 bits.
        ctc: u16,
        /// The TSC ticks since it ticked.
        fast_counter: u16,
    },
    /// A TMA that erratum SKZ84 has corrupted, with the stray byte after it.
    CorruptTma,
    /// Core cycles since the last such packet.
    Cyc(u64),
    /// The ratio of core to bus clock.
    Cbr(u8),
    /// The address space changed.
    Pip {
        /// The new CR3.
        cr3: u64,
        /// Whether it is a guest's.
        non_root: bool,
    },
    /// The address of the current VMCS.
    Vmcs(u64),
    /// Maintenance data, specific to the model.
    Mnt(u64),
    /// The operand of PTWRITE.
    Ptw {
        /// Its value.
        payload: u64,
        /// Whether a FUP follows.
        fup: bool,
    },
    /// Execution stopped, for a change of power state.
    ExStop {
        /// Whether a FUP follows.
        fup: bool,
    },
    /// The hints and extensions of MWAIT.
    Mwait(u64),
    /// Entry to a sleep state.
    Pwre(u16),
    /// Exit from a sleep state.
    Pwrx(u64),
    /// A block of items, such as a PEBS record, begins.
    Bbp {
        /// What the items are.
        kind: u8,
        /// The size of each: 4 or 8.
        item_bytes: u8,
    },
    /// An item of a block.
    Bip {
        /// Which item.
        id: u8,
        /// Its value.
        payload: u64,
    },
    /// A block ends.
    Bep {
        /// Whether a FUP follows.
        fup: bool,
    },
    /// A control-flow event, such as an interrupt.
    Cfe {
        /// What happened.
        kind: u8,
        /// The vector, for kinds that have one.
        vector: u8,
        /// Whether a FUP follows that belongs to this packet alone.
        fup: bool,
    },
    /// Data for the next control-flow event.
    Evd {
        /// What it is.
        kind: u8,
        /// Its value.
        payload: u64,
    },
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unparsed {
    /// They may be the start of one.
    Truncated,
    Invalid,
}

/// A packet and its length.
type Parsed = Result<(Packet, usize), Unparsed>;

/// The one piece of context that parsing needs: inside a block, some TNT headers mean BIP.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Parser {
    item_bytes: Option<u8>,
}

impl Parser {
    pub fn is_in_block(self) -> bool {
        self.item_bytes.is_some()
    }

    /// Parses the packet at the start of `bytes`.
    #[inline]
    pub fn parse(&mut self, bytes: &[u8]) -> Parsed {
        use Packet::*;
        let header = *bytes.first().ok_or(Unparsed::Truncated)?;
        let (packet, length) = match (header, self.item_bytes) {
            (0x00, _) => (Pad, 1),
            (0x02, _) => extended(bytes)?,
            (_, Some(size)) if header & 7 == 4 => {
                let id = header >> 3;
                with_payload(bytes, 1, size.into(), |payload| Bip { id, payload })?
            }
            _ if header & 1 == 0 => (tnt(u64::from(header >> 1))?, 1),
            _ if header & 3 == 3 => cyc(bytes)?,
            (0x19, _) => with_payload(bytes, 1, 7, Tsc)?,
            (0x59, _) => with_payload(bytes, 1, 1, |ctc| Mtc(ctc as u8))?,
            (0x99, _) => (mode(field(bytes, 1, 1)? as u8)?, 2),
            _ => match header & 0x1f {
                0x01 => with_ip(bytes, TipPgd)?,
                0x0d => with_ip(bytes, Tip)?,
                0x11 => with_ip(bytes, TipPge)?,
                0x1d => with_ip(bytes, Fup)?,
                _ => return Err(Unparsed::Invalid),
            },
        };
        // The SDM's "Block Begin Packet" lists what may come between a block's items.
        match packet {
            Bbp { item_bytes, .. } => self.item_bytes = Some(item_bytes),
            Pad | Bip { .. } | Tsc(_) | Tma { .. } | CorruptTma | Mtc(_) | Cyc(_) | Cbr(_) => {}
            Fup(_) | Mnt(_) | ExStop { .. } | Pwre(_) | Pwrx(_) => {}
            _ => self.item_bytes = None,
        }
        Ok((packet, length))
    }
}

/// The little-endian number of `length` bytes at `offset`.
#[inline]
fn field(bytes: &[u8], offset: usize, length: usize) -> Result<u64, Unparsed> {
    let field = bytes.get(offset..offset + length);
    let field = field.ok_or(Unparsed::Truncated)?.iter().rev();
    Ok(field.fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

#[inline]
fn with_payload(
    bytes: &[u8],
    offset: usize,
    length: usize,
    packet: impl FnOnce(u64) -> Packet,
) -> Parsed {
    Ok((packet(field(bytes, offset, length)?), offset + length))
}

#[inline]
fn with_ip(bytes: &[u8], packet: impl FnOnce(Option<Ip>) -> Packet) -> Parsed {
    let length = Ip::payload_bytes(bytes[0]).ok_or(Unparsed::Invalid)?;
    with_payload(bytes, 1, length, |word| {
        packet((length > 0).then(|| Ip::new(bytes[0], word)))
    })
}

/// The highest set bit of `payload` only marks where the outcomes begin.
#[inline]
fn tnt(payload: u64) -> Result<Packet, Unparsed> {
    let count = payload.checked_ilog2().ok_or(Unparsed::Invalid)?;
    Ok(Packet::Tnt {
        bits: payload ^ 1 << count,
        count: count as u8,
    })
}

/// The OVF packet.
pub(super) const OVF: [u8; 2] = [0x02, 0xf3];

fn cyc(bytes: &[u8]) -> Parsed {
    // By erratum SKD007, an OVF can take the place of all but the first byte. That looks like two
    // short CYC packets in a row, which no processor sends.
    if bytes[0] & 4 != 0 && bytes.get(1) == Some(&OVF[0]) && field(bytes, 2, 1)? as u8 == OVF[1] {
        return Ok((Packet::Ovf, 1 + OVF.len()));
    }
    let mut cycles = u64::from(bytes[0] >> 3);
    let mut more = bytes[0] & 4 != 0;
    let mut length = 1;
    while more {
        let shift = 5 + 7 * (length as u32 - 1);
        if shift >= u64::BITS {
            return Err(Unparsed::Invalid);
        }
        let byte = field(bytes, length, 1)?;
        cycles |= byte >> 1 << shift;
        more = byte & 1 != 0;
        length += 1;
    }
    Ok((Packet::Cyc(cycles), length))
}

fn mode(payload: u8) -> Result<Packet, Unparsed> {
    match (payload >> 5, payload & 3) {
        (0, 0) => Ok(Packet::ModeExec(16)),
        (0, 1) => Ok(Packet::ModeExec(64)),
        (0, 2) => Ok(Packet::ModeExec(32)),
        (1, state @ 0..=2) => Ok(Packet::ModeTsx {
            in_transaction: state == 1,
            aborted: state == 2,
        }),
        _ => Err(Unparsed::Invalid),
    }
}

/// Parses a packet whose first byte is 0x02.
fn extended(bytes: &[u8]) -> Parsed {
    use Packet::*;
    const TMA_RESERVED: u64 = 0xfe_00ff_0000;
    let opcode = field(bytes, 1, 1)? as u8;
    let fup = opcode & 0x80 != 0;
    match opcode {
        0x03 => with_payload(bytes, 2, 2, |ratio| Cbr(ratio as u8)),
        0x12 | 0x92 => with_payload(bytes, 2, 4, |payload| Ptw { payload, fup }),
        0x13 => with_payload(bytes, 2, 2, |event| Cfe {
            kind: event as u8 & 0x1f,
            vector: (event >> 8) as u8,
            fup: event & 0x80 != 0,
        }),
        0x22 => with_payload(bytes, 2, 2, |state| Pwre(state as u16)),
        0x23 => Ok((PsbEnd, 2)),
        0x32 | 0xb2 => with_payload(bytes, 2, 8, |payload| Ptw { payload, fup }),
        0x33 | 0xb3 => Ok((Bep { fup }, 2)),
        0x43 => with_payload(bytes, 2, 6, |payload| Pip {
            cr3: payload >> 1 << 5,
            non_root: payload & 1 != 0,
        }),
        0x53 => with_payload(bytes, 3, 8, |payload| Evd {
            kind: bytes[2] & 0x3f,
            payload,
        }),
        0x62 | 0xe2 => Ok((ExStop { fup }, 2)),
        0x63 => with_payload(bytes, 2, 1, |block| Bbp {
            kind: block as u8 & 0x1f,
            item_bytes: if block & 0x80 != 0 { 4 } else { 8 },
        }),
        0x73 if field(bytes, 2, 5)? & TMA_RESERVED != 0 => {
            with_payload(bytes, 2, 6, |_| CorruptTma)
        }
        0x73 => with_payload(bytes, 2, 5, |payload| Tma {
            ctc: payload as u16,
            fast_counter: (payload >> 24) as u16 & 0x1ff,
        }),
        0x82 if bytes.starts_with(&PSB) => Ok((Psb, PSB.len())),
        0x82 if PSB.starts_with(bytes) => Err(Unparsed::Truncated),
        0x83 => Ok((TraceStop, 2)),
        0xa2 => with_payload(bytes, 2, 5, Pwrx),
        0xa3 => Ok((tnt(field(bytes, 2, 6)?)?, 8)),
        0xc2 => with_payload(bytes, 2, 8, Mwait),
        0xc3 if field(bytes, 2, 1)? == 0x88 => with_payload(bytes, 3, 8, Mnt),
        0xc8 => with_payload(bytes, 2, 5, |page| Vmcs(page << 12)),
        0xf3 => Ok((Ovf, 2)),
        _ => Err(Unparsed::Invalid),
    }
}
