//! What each packet means for the flow of the program.

use super::clock::Clock;
use super::framer::Consumer;
use super::packet::{Ip, OVF, Packet};
use super::status::{LastTnt, Phase, Status};
use crate::trace::block::Isa;
use crate::trace::flow::{Atoms, Walk};
use crate::trace::{CodeMemory, Sink, TraceError, Transfer};

/// Drives a walk by packets.
pub(super) struct Decoder<'a, M, S> {
    pub status: &'a mut Status,
    pub clock: &'a mut Clock,
    pub walk: Walk<'a, M, S>,
}

impl<M: CodeMemory, S: Sink> Decoder<'_, M, S> {
    /// Goes on at `address`, in the mode that was last announced. Without one, tracing is off.
    pub(super) fn resume(&mut self, address: Option<u64>) -> Result<(), TraceError> {
        let Some(address) = address else {
            self.status.phase = Phase::Off;
            return Ok(());
        };
        self.walk.place(address);
        self.status.phase = Phase::On;
        self.change_mode()
    }

    pub(super) fn change_mode(&mut self) -> Result<(), TraceError> {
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
        let target = self.status.expand(ip);
        match (self.status.phase, target) {
            // By erratum SKD022, an entry to a guest that stops tracing looks like an interrupt.
            (Phase::Interrupted(..), _) if stops && self.walk.is_at_guest_entry() => {
                self.walk.branch_away(target)?;
            }
            (Phase::Interrupted(from, transfer), _) => {
                self.walk.tick();
                self.walk.report(transfer, from, target.unwrap_or(0));
            }
            (Phase::On, Some(target)) if !stops => {
                if self.status.next_bitness.is_none() {
                    return self.walk.branch_to(target);
                }
                self.walk.branch_out(target)?;
            }
            (Phase::On, _) => self.walk.branch_away(target)?,
            _ => return Err(TraceError::Mismatch),
        }
        self.resume(target.filter(|_| !stops))
    }

    /// TIP.PGE, or an address at which decoding goes on.
    ///
    /// Tracing may seem to be on already: by erratum BDM70, a PSB just before can have a FUP.
    pub(super) fn start(&mut self, address: Option<u64>) -> Result<(), TraceError> {
        self.walk.use_up_atoms()?;
        if let Some(address) = address {
            self.walk.tick();
            self.walk.report(Transfer::Resume, 0, address);
        }
        self.resume(address)
    }

    fn fup(&mut self, ip: Option<Ip>, is_bound: bool) -> Result<(), TraceError> {
        let Some(address) = self.status.expand(ip) else {
            return Ok(());
        };
        let aborts = std::mem::take(&mut self.status.aborts);
        match self.status.phase {
            Phase::On => {}
            Phase::Interrupted(..) => return Err(TraceError::BadPacket),
            _ => return Ok(()),
        }
        self.walk.use_up_atoms()?;
        // By erratum BDM64, the branch just before an abort may have been traced with a wrong target.
        if aborts && !self.walk.can_reach(address) {
            self.walk.place(address);
        }
        self.walk.run_to(address)?;
        self.walk.tick();
        if is_bound {
            return self.resume(Some(address));
        }
        let transfer = match aborts {
            true => Transfer::Indirect,
            false => Transfer::Trap,
        };
        self.status.phase = Phase::Interrupted(address, transfer);
        Ok(())
    }

    fn psb(&mut self) -> Result<(), TraceError> {
        if matches!(self.status.phase, Phase::Interrupted(..)) {
            return Err(TraceError::BadPacket);
        }
        self.walk.use_up_atoms()?;
        self.status.begin_psb();
        Ok(())
    }

    /// Ends the status packets, which gave `address` if tracing is on.
    fn psb_end(&mut self, address: Option<u64>) -> Result<(), TraceError> {
        self.status.psb = None;
        self.status.missed_calls = false;
        if let Some(address) = address {
            self.confirm_restart();
            let mut is_new = self.status.phase != Phase::On;
            if !is_new && let Err(error) = self.walk.run_to(address) {
                // This PSB is as good a place to go on from as the next.
                self.walk.fail(error);
                is_new = true;
            }
            self.walk.tick();
            if is_new {
                self.walk.note(Transfer::Found, 0, address);
            }
        }
        self.walk.forget_returns();
        self.resume(address)
    }

    fn overflow(&mut self) {
        self.confirm_restart();
        if let Err(error) = self.walk.catch_up() {
            self.walk.fail(error);
        }
        self.walk.fail(TraceError::Overflow);
        self.status.phase = Phase::Overflowed;
        self.status.last_tnt = LastTnt::None;
        self.status.psb = None;
    }

    /// Takes a packet between PSB and PSBEND, where packets give state and not events.
    fn status_packet(&mut self, packet: Packet, address: Option<u64>) -> Result<(), TraceError> {
        match packet {
            Packet::Fup(ip) => self.status.psb = Some(self.status.expand(ip)),
            Packet::ModeExec(bitness) => self.status.next_bitness = Some(bitness),
            Packet::ModeTsx { .. } => {}
            Packet::PsbEnd => return self.psb_end(address).or_else(|error| self.lose(error)),
            Packet::Ovf => self.overflow(),
            _ => return Err(TraceError::BadPacket),
        }
        Ok(())
    }

    /// Takes a packet outside of a PSB's status.
    #[inline]
    pub(super) fn event(&mut self, packet: Packet, fup_is_bound: bool) -> Result<(), TraceError> {
        use Packet::*;
        if matches!(packet, Tnt { .. } | Tip(_) | TipPgd(_) | TipPge(_) | Fup(_))
            && self.status.is_seeking()
        {
            return self.seek(packet, fup_is_bound);
        }
        match packet {
            Tnt { bits, count } if self.status.phase == Phase::On => {
                self.status.last_tnt = LastTnt::of(count);
                self.walk.approach()?;
                self.walk.push(Atoms::new(bits, count.into()))?;
            }
            Tnt { .. } => return Err(TraceError::Mismatch),
            Tip(ip) => self.tip(ip, false)?,
            TipPgd(ip) => self.tip(ip, true)?,
            TipPge(ip) => {
                self.status.last_tnt = LastTnt::None;
                let address = self.status.expand(ip);
                self.start(address)?;
            }
            Fup(ip) => {
                self.status.last_tnt = LastTnt::None;
                self.fup(ip, fup_is_bound)?;
            }
            ModeExec(bitness) => {
                self.status.next_bitness = Some(bitness);
                // With event tracing, a change of the interrupt flag is a MODE.Exec and a FUP.
                self.status.fup_is_bound = true;
            }
            // An abort also has a TIP, to the fallback code.
            ModeTsx { aborted, .. } => {
                let is_on = matches!(self.status.phase, Phase::On | Phase::Restarted(_));
                self.status.fup_is_bound = !aborted && is_on;
                self.status.aborts = aborted && is_on;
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

    /// Takes the few kinds of packet that are nearly all of a trace, without parsing them in full.
    #[inline(never)]
    fn take_plain(&mut self, bytes: &[u8], at: &mut usize) -> Result<(), TraceError> {
        let status = &mut *self.status;
        // The framer must see the last packets itself, to know whether they are padding.
        while let Some(&[header, ref payload @ .., _]) = bytes[*at..].first_chunk::<10>() {
            if header & 1 == 0 && header > 2 {
                if let Some(atoms) = four_full_tnts([header, payload[0], payload[1], payload[2]]) {
                    status.last_tnt = LastTnt::Full;
                    self.walk.push(atoms)?;
                    *at += 4;
                    continue;
                }
                let count = header.ilog2() - 1;
                status.last_tnt = LastTnt::of_short(header);
                self.walk.push(Atoms::new(u64::from(header >> 1), count))?;
                *at += 1;
            } else if header & 0x1f == 0x0d
                && let Some(length @ 1..) = Ip::payload_bytes(header)
            {
                let ip = Ip::new(header, u64::from_le_bytes(*payload));
                status.last_ip = ip.expand(status.last_ip);
                self.walk.branch_to(status.last_ip)?;
                *at += 1 + length;
            } else if S::WANTS_TIME {
                break;
            } else if header == 0 || header & 7 == 3 {
                *at += 1; // PAD, or CYC
            } else if header == 0x59
                || header & 7 == 7 && payload[0] & 1 == 0 && payload[..2] != OVF
            {
                *at += 2; // MTC, or CYC
            } else {
                break;
            }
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
    #[inline]
    fn skim(&mut self, bytes: &[u8], at: &mut usize) -> Result<(), TraceError> {
        let status = &*self.status;
        let is_plain = status.phase == Phase::On
            && status.psb.is_none()
            && status.next_bitness.is_none()
            && !status.fup_is_bound
            && self.walk.is_on_time()
            && !(S::WANTS_TIME && self.clock.follows_cyc());
        if !is_plain {
            return Ok(());
        }
        self.take_plain(bytes, at).or_else(|error| self.lose(error))
    }

    #[inline]
    fn packet(&mut self, packet: Packet, _offset: usize) -> Result<(), TraceError> {
        use Packet::*;
        if S::WANTS_TIME {
            self.clock.take(packet);
            self.walk.set_time(self.clock.now());
        }
        if matches!(
            packet,
            Pad | Tsc(_)
                | Mtc(_)
                | Tma { .. }
                | CorruptTma
                | Cyc(_)
                | Cbr(_)
                | Pip { .. }
                | Vmcs(_)
                | Mnt(_)
        ) {
            return Ok(());
        }
        if let Some(address) = self.status.psb {
            return self.status_packet(packet, address);
        }
        let fup_is_bound = std::mem::take(&mut self.status.fup_is_bound);
        self.event(packet, fup_is_bound).or_else(|error| {
            // The walk failed on its way to this packet, which may be the one to go on from.
            self.lose(error)?;
            self.event(packet, fup_is_bound)
                .or_else(|error| self.lose(error))
        })
    }

    fn pause(&mut self) -> Result<(), TraceError> {
        self.walk.catch_up().or_else(|error| self.lose(error))
    }

    fn is_lost(&self) -> bool {
        matches!(self.status.phase, Phase::Lost(_))
    }

    fn fail(&mut self, error: TraceError) {
        self.walk.fail(error);
        *self.status = Status::default();
    }
}
