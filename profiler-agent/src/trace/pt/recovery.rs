//! Where decoding goes on after an overflow, or after code that could not be followed.

use super::decoder::Decoder;
use super::packet::Packet;
use super::status::{LastTnt, Phase};
use crate::trace::{CodeMemory, Sink, TraceError, Transfer};

impl<M: CodeMemory, S: Sink> Decoder<'_, M, S> {
    /// Gives up the walk until a packet has an address. An error that casts doubt on the packets
    /// themselves is returned instead, since only a PSB undoes that.
    #[cold]
    pub(super) fn lose(&mut self, error: TraceError) -> Result<(), TraceError> {
        match error {
            TraceError::MissingCode | TraceError::BadInstruction | TraceError::UnsupportedMode => {
                self.walk.fail(error);
            }
            // A return from a call that was passed over. That loss has been counted.
            TraceError::Mismatch if self.status.missed_calls && self.walk.lacked_a_call() => {
                self.walk.give_up();
            }
            _ => return Err(error),
        }
        self.status.phase = Phase::Lost(None);
        self.status.missed_calls = true;
        Ok(())
    }

    /// Reports the start of tracing after an overflow, now that trace has followed it.
    pub(super) fn confirm_restart(&mut self) {
        if let Phase::Restarted(address) = self.status.phase {
            self.walk.report(Transfer::Resume, 0, address);
            self.status.phase = Phase::On;
        }
    }

    /// Takes a TNT or a packet with an address, while the place to go on from is not certain.
    #[cold]
    pub(super) fn seek(&mut self, packet: Packet, fup_is_bound: bool) -> Result<(), TraceError> {
        use Packet::*;
        match (self.status.phase, packet) {
            (Phase::Restarted(_) | Phase::Overflowed, TipPge(_)) => self.status.phase = Phase::Off,
            (Phase::Restarted(_), _) => self.confirm_restart(),
            (Phase::Overflowed, Fup(ip)) => {
                let Some(address) = self.status.expand(ip) else {
                    return Ok(());
                };
                self.walk.tick();
                self.resume(Some(address))?;
                // perf shows no start of tracing for a FUP that belongs to another packet.
                match fup_is_bound {
                    true => self.walk.note(Transfer::Found, 0, address),
                    false => self.status.phase = Phase::Restarted(address),
                }
                return Ok(());
            }
            // By erratum APL11, this can follow although tracing stopped during the overflow.
            (Phase::Overflowed, TipPgd(ip)) => {
                self.status.expand(ip);
                return self.resume(None);
            }
            // By erratum SKD010, the FUP can be missing.
            (Phase::Overflowed, _) => {
                self.status.phase = Phase::Lost(None);
                self.status.missed_calls = true;
                self.status.last_ip_is_stale = true;
            }
            // The SDM's "Deferred TIPs": atoms that came before a TIP may be for branches after it.
            // Not if the TIP is the last of those that forced a TNT out.
            (Phase::Lost(Some(address)), Tnt { .. }) => self.go_on_at(address)?,
            (_, Tnt { count, .. }) => {
                self.status.last_tnt = LastTnt::of(count);
                return Ok(());
            }
            (_, Tip(ip) | TipPge(ip) | TipPgd(ip) | Fup(ip)) => {
                let address = self.status.expand(ip);
                self.status.phase = Phase::Lost(None);
                if !matches!(packet, Tip(_)) {
                    self.status.last_tnt = LastTnt::None;
                }
                return match (packet, address, self.status.last_tnt) {
                    _ if self.status.last_ip_is_stale => Ok(()),
                    (TipPgd(_), ..) => self.resume(None),
                    // The TIP of this event is next.
                    (Fup(_), ..) if !fup_is_bound => Ok(()),
                    (_, Some(address), LastTnt::None) => self.go_on_at(address),
                    (_, _, LastTnt::Partial) => {
                        self.status.phase = Phase::Lost(address);
                        Ok(())
                    }
                    _ => Ok(()),
                };
            }
            _ => return Ok(()),
        }
        self.event(packet, fup_is_bound)
    }

    fn go_on_at(&mut self, address: u64) -> Result<(), TraceError> {
        self.status.phase = Phase::Lost(None);
        self.status.aborts = false;
        if self.change_mode().is_err() || !self.walk.has_code_at(address) {
            return Ok(());
        }
        self.start(Some(address))
    }
}
