//! What each packet means for the flow of the program.

use super::framer::Consumer;
use super::packet::{Ip, Packet};
use crate::trace::block::Isa;
use crate::trace::flow::{Atoms, Walk};
use crate::trace::{CodeMemory, Sink, TraceError};

/// What the packets so far say that the processor is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// It runs nothing that is traced.
    #[default]
    Off,
    /// It runs traced code.
    On,
    /// It dropped packets, and will say where it goes on.
    Overflowed,
    /// An event struck at this address, and a TIP will say where it led.
    Interrupted(u64),
}

/// The state of the packet protocol.
#[derive(Default)]
pub(super) struct Status {
    phase: Phase,
    last_ip: u64,
    /// From a MODE.Exec packet, which takes effect at the next address.
    next_bitness: Option<u8>,
    is_16_bit: bool,
    /// Whether the next FUP only gives the address for the packet before it, so has no TIP.
    fup_is_bound: bool,
    /// Between PSB and PSBEND: the address of the FUP, once there was one.
    psb: Option<Option<u64>>,
}

/// Drives a walk by packets.
pub(super) struct Decoder<'a, M, S> {
    pub status: &'a mut Status,
    pub walk: Walk<'a, M, S>,
}

impl<M: CodeMemory, S: Sink> Decoder<'_, M, S> {
    #[inline]
    fn expand(&mut self, ip: Option<Ip>) -> Option<u64> {
        self.status.last_ip = ip?.expand(self.status.last_ip);
        Some(self.status.last_ip)
    }

    /// Goes on at `address`, in the mode that was last announced. Without one, tracing is off.
    fn resume(&mut self, address: Option<u64>) -> Result<(), TraceError> {
        let Some(address) = address else {
            self.status.phase = Phase::Off;
            return Ok(());
        };
        self.walk.place(address);
        self.status.phase = Phase::On;
        if let Some(bitness) = self.status.next_bitness.take() {
            self.status.is_16_bit = bitness == 16;
            self.walk.set_isa(match bitness {
                64 => Isa::X86_64,
                _ => Isa::X86_32,
            });
        }
        if self.status.is_16_bit {
            return Err(TraceError::UnsupportedMode);
        }
        Ok(())
    }

    /// TIP, or TIP.PGD if `stops`.
    fn tip(&mut self, ip: Option<Ip>, stops: bool) -> Result<(), TraceError> {
        let target = self.expand(ip);
        match (self.status.phase, target) {
            (Phase::Interrupted(from), _) => self.walk.report(from, target.unwrap_or(0)),
            (Phase::On, Some(target)) if !stops => {
                if self.status.next_bitness.is_none() {
                    return self.walk.branch_to(target);
                }
                self.walk.branch_out(target)?;
            }
            (Phase::On, _) => self.walk.branch_away(target)?,
            // Tracing can be turned off before an overflow has ended.
            (Phase::Overflowed, _) if stops => {}
            (Phase::Off | Phase::Overflowed, _) => return Err(TraceError::Mismatch),
        }
        self.resume(target.filter(|_| !stops))
    }

    /// TIP.PGE, or the FUP that ends an overflow.
    ///
    /// Tracing may seem to be on already: by erratum BDM70, a PSB just before can have a FUP.
    fn start(&mut self, address: Option<u64>) -> Result<(), TraceError> {
        self.walk.use_up_atoms()?;
        if let Some(address) = address {
            self.walk.report(0, address);
        }
        self.resume(address)
    }

    fn fup(&mut self, ip: Option<Ip>, is_bound: bool) -> Result<(), TraceError> {
        let Some(address) = self.expand(ip) else {
            return Ok(());
        };
        match self.status.phase {
            Phase::Off => Ok(()),
            // perf shows no start of tracing for a FUP that belongs to another packet.
            Phase::Overflowed if is_bound => self.resume(Some(address)),
            Phase::Overflowed => self.start(Some(address)),
            Phase::Interrupted(_) => Err(TraceError::BadPacket),
            Phase::On => {
                self.walk.run_to(address)?;
                if is_bound {
                    return self.resume(Some(address));
                }
                self.status.phase = Phase::Interrupted(address);
                Ok(())
            }
        }
    }

    fn psb(&mut self) -> Result<(), TraceError> {
        if matches!(self.status.phase, Phase::Interrupted(_)) {
            return Err(TraceError::BadPacket);
        }
        self.walk.use_up_atoms()?;
        self.status.last_ip = 0;
        self.status.psb = Some(None);
        Ok(())
    }

    /// Ends the status packets, which gave `address` if tracing is on.
    fn psb_end(&mut self, address: Option<u64>) -> Result<(), TraceError> {
        self.status.psb = None;
        if let (Phase::On, Some(address)) = (self.status.phase, address)
            && let Err(error) = self.walk.run_to(address)
        {
            // This PSB is as good a place to go on from as the next.
            self.walk.fail(error);
        }
        self.walk.forget_returns();
        self.resume(address)
    }

    fn overflow(&mut self) {
        if let Err(error) = self.walk.catch_up() {
            self.walk.fail(error);
        }
        self.walk.fail(TraceError::Overflow);
        self.status.phase = Phase::Overflowed;
        self.status.psb = None;
    }

    /// Takes a packet between PSB and PSBEND, where packets give state and not events.
    fn status_packet(&mut self, packet: Packet, address: Option<u64>) -> Result<(), TraceError> {
        match packet {
            Packet::Fup(ip) => self.status.psb = Some(self.expand(ip)),
            Packet::ModeExec(bitness) => self.status.next_bitness = Some(bitness),
            Packet::ModeTsx { .. } => {}
            Packet::PsbEnd => self.psb_end(address)?,
            Packet::Ovf => self.overflow(),
            _ => return Err(TraceError::BadPacket),
        }
        Ok(())
    }
}

/// The atoms of `bytes`, if each is a short TNT with all its six, as in any loop.
#[inline]
fn four_full_tnts(bytes: [u8; 4]) -> Option<Atoms> {
    let word = u32::from_be_bytes(bytes);
    (word & 0x8181_8181 == 0x8080_8080).then(|| {
        let pairs = (word & 0x7e00_7e00) >> 3 | (word & 0x007e_007e) >> 1;
        Atoms::new(u64::from(pairs >> 16 << 12 | pairs & 0xfff), 24)
    })
}

impl<M: CodeMemory, S: Sink> Consumer for Decoder<'_, M, S> {
    /// Takes the few kinds of packet that are nearly all of a trace, without parsing them in full.
    #[inline(never)]
    fn skim(&mut self, bytes: &[u8], at: &mut usize) -> Result<(), TraceError> {
        let status = &mut *self.status;
        let is_plain = status.phase == Phase::On
            && status.psb.is_none()
            && status.next_bitness.is_none()
            && !status.fup_is_bound;
        if !is_plain {
            return Ok(());
        }
        // The framer must see the last packets itself, to know whether they are padding.
        while let Some(&[header, ref payload @ .., _]) = bytes[*at..].first_chunk::<10>() {
            if header & 1 == 0 && header > 2 {
                if let Some(atoms) = four_full_tnts([header, payload[0], payload[1], payload[2]]) {
                    self.walk.push(atoms)?;
                    *at += 4;
                    continue;
                }
                let count = header.ilog2() - 1;
                self.walk.push(Atoms::new(u64::from(header >> 1), count))?;
                *at += 1;
            } else if header & 0x1f == 0x0d
                && let Some(length @ 1..) = Ip::payload_bytes(header)
            {
                let ip = Ip::new(header, u64::from_le_bytes(*payload));
                status.last_ip = ip.expand(status.last_ip);
                self.walk.branch_to(status.last_ip)?;
                *at += 1 + length;
            } else if header == 0 || header & 7 == 3 {
                *at += 1; // PAD, or CYC
            } else if header == 0x59 || header & 7 == 7 && payload[0] & 1 == 0 {
                *at += 2; // MTC, or CYC
            } else {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn packet(&mut self, packet: Packet, _offset: usize) -> Result<(), TraceError> {
        use Packet::*;
        if matches!(
            packet,
            Pad | Tsc(_) | Mtc(_) | Tma { .. } | Cyc(_) | Cbr(_) | Pip { .. } | Vmcs(_) | Mnt(_)
        ) {
            return Ok(());
        }
        if let Some(address) = self.status.psb {
            return self.status_packet(packet, address);
        }
        let fup_is_bound = std::mem::take(&mut self.status.fup_is_bound);
        match packet {
            Tnt { bits, count } if self.status.phase == Phase::On => {
                self.walk.push(Atoms::new(bits, count.into()))?;
            }
            Tnt { .. } => return Err(TraceError::Mismatch),
            Tip(ip) => self.tip(ip, false)?,
            TipPgd(ip) => self.tip(ip, true)?,
            TipPge(ip) => {
                let address = self.expand(ip);
                self.start(address)?;
            }
            Fup(ip) => self.fup(ip, fup_is_bound)?,
            ModeExec(bitness) => {
                self.status.next_bitness = Some(bitness);
                // With event tracing, a change of the interrupt flag is a MODE.Exec and a FUP.
                self.status.fup_is_bound = true;
            }
            // An abort also has a TIP, to the fallback code.
            ModeTsx { aborted, .. } => {
                self.status.fup_is_bound = !aborted && self.status.phase == Phase::On;
            }
            Ptw { fup, .. } | ExStop { fup } | Bep { fup } | Cfe { fup, .. } => {
                self.status.fup_is_bound = fup;
            }
            Psb => self.psb()?,
            Ovf => self.overflow(),
            TraceStop => {
                self.walk.use_up_atoms()?;
                self.status.phase = Phase::Off;
            }
            _ => self.status.fup_is_bound = fup_is_bound,
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<(), TraceError> {
        self.walk.catch_up()
    }

    fn fail(&mut self, error: TraceError) {
        self.walk.fail(error);
        *self.status = Status::default();
    }
}
