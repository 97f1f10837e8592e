//! The bytes of each packet (SDM, "Packet Definitions").

/// The packets that carry an address, by the low five bits of their header.
#[derive(Clone, Copy)]
pub enum IpPacket {
    Tip = 0x0d,
    TipPge = 0x11,
    Fup = 0x1d,
}

/// The address compressions, by their IPBytes field, narrowest first.
#[derive(Clone, Copy)]
pub enum Compression {
    Update16 = 1,
    Update32 = 2,
    SignExtend48 = 3,
    Update48 = 4,
    Full = 6,
}

impl Compression {
    /// The forms that can carry `ip` after `last_ip`, narrowest first.
    pub fn fitting(ip: u64, last_ip: Option<u64>) -> impl Iterator<Item = Self> {
        let same_above = |bits: u32| last_ip.is_some_and(|last| last >> bits == ip >> bits);
        let forms = [
            (Self::Update16, same_above(16)),
            (Self::Update32, same_above(32)),
            (Self::SignExtend48, ((ip << 16) as i64 >> 16) as u64 == ip),
            (Self::Update48, same_above(48)),
            (Self::Full, true),
        ];
        forms
            .into_iter()
            .filter_map(|(form, fits)| fits.then_some(form))
    }

    fn bytes(self) -> usize {
        match self {
            Self::Update16 => 2,
            Self::Update32 => 4,
            Self::SignExtend48 | Self::Update48 => 6,
            Self::Full => 8,
        }
    }
}

/// The most bits in a short TNT packet.
pub const SHORT_TNT_BITS: u32 = 6;
/// The most bits in a long TNT packet.
pub const LONG_TNT_BITS: u32 = 47;

#[derive(Clone, Copy)]
pub enum Packet {
    Pad,
    Psb,
    PsbEnd,
    Overflow,
    /// Branch outcomes, oldest highest, below a stop bit.
    Tnt(u64),
    Ip(IpPacket, Compression, u64),
    /// TIP.PGD with its address suppressed, as on entering an untraced privilege level.
    TipPgd,
    /// MODE.Exec for code of 32 or 64 bits.
    Mode(u32),
    /// MODE.TSX outside any transaction.
    ModeTsx,
    Pip {
        cr3: u64,
    },
    Tsc(u64),
    Tma {
        ctc: u16,
        fast_counter: u16,
    },
    Mtc(u8),
    Cyc(u64),
    Cbr(u8),
}

impl Packet {
    pub fn write(self, out: &mut Vec<u8>) {
        let mut put = |header: &[u8], payload: u64, bytes: usize| {
            out.extend_from_slice(header);
            out.extend_from_slice(&payload.to_le_bytes()[..bytes]);
        };
        match self {
            Self::Pad => put(&[0x00], 0, 0),
            Self::Psb => put(&[0x02, 0x82].repeat(8), 0, 0),
            Self::PsbEnd => put(&[0x02, 0x23], 0, 0),
            Self::Overflow => put(&[0x02, 0xf3], 0, 0),
            Self::Tnt(bits) if bits.ilog2() <= SHORT_TNT_BITS => put(&[], bits << 1, 1),
            Self::Tnt(bits) => put(&[0x02, 0xa3], bits, 6),
            Self::Ip(kind, form, ip) => put(&[(form as u8) << 5 | kind as u8], ip, form.bytes()),
            Self::TipPgd => put(&[0x01], 0, 0),
            Self::Mode(64) => put(&[0x99, 0x01], 0, 0),
            Self::Mode(_) => put(&[0x99, 0x02], 0, 0),
            Self::ModeTsx => put(&[0x99, 0x20], 0, 0),
            Self::Pip { cr3 } => put(&[0x02, 0x43], cr3 >> 5 << 1, 6),
            Self::Tsc(tsc) => put(&[0x19], tsc, 7),
            Self::Tma { ctc, fast_counter } => {
                put(
                    &[0x02, 0x73],
                    u64::from(ctc) | u64::from(fast_counter) << 24,
                    5,
                );
            }
            Self::Mtc(ctc) => put(&[0x59, ctc], 0, 0),
            Self::Cbr(ratio) => put(&[0x02, 0x03, ratio, 0], 0, 0),
            Self::Cyc(cycles) => {
                // Five bits, then seven a byte, each with a flag that says whether more follow.
                let mut rest = cycles >> 5;
                put(
                    &[(cycles as u8) << 3 | u8::from(rest > 0) << 2 | 0b11],
                    0,
                    0,
                );
                while rest > 0 {
                    put(&[(rest as u8) << 1 | u8::from(rest >> 7 > 0)], 0, 0);
                    rest >>= 7;
                }
            }
        }
    }
}
