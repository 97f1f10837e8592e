//! Turns packets into elements, by the state that compression relies on.

use super::element::Element;
use super::packet::{Address, ContextChange, Packet};
use super::speculation::Speculation;
use super::{Config, Context, Event, Transaction};
use crate::trace::TraceError;

// Exceptions of ETE that need not have a return address.
const RESET: u16 = 0x00;
const TRANSACTION_FAILURE: u16 = 0x18;

/// The last three addresses, newest first.
#[derive(Clone, Copy, Default)]
pub(super) struct History([u64; 3]);

impl History {
    /// Completes `address`, which becomes the newest.
    #[inline(always)]
    pub fn expand(&mut self, address: Address) -> u64 {
        let full = self.0[usize::from(address.base)] & !address.mask | address.bits;
        self.0 = [full, self.0[0], self.0[1]];
        full
    }
}

/// The state of the packet protocol since the decoder last found synchronization.
pub(super) struct Protocol {
    pub history: History,
    pub elements: Speculation,
    /// Most packets mean nothing before the first Trace Info.
    has_info: bool,
    context: Context,
    /// Whether a context that leaves an ID out keeps the last. Not so after a Trace Info: the unit
    /// may have been restarted without IDs.
    keeps_ids: bool,
    timestamp: u64,
    cycle_threshold: u32,
    /// An exception packet that awaits its address: its `kind` and `is_at_target`.
    exception: Option<(u16, bool)>,
    is_ete: bool,
    speculates: bool,
}

impl Protocol {
    pub fn new(config: &Config) -> Self {
        Self {
            history: History::default(),
            elements: Speculation::new(config),
            has_info: false,
            context: Context::default(),
            keeps_ids: false,
            timestamp: 0,
            cycle_threshold: 0,
            exception: None,
            is_ete: config.is_ete,
            speculates: config.max_speculation > 0,
        }
    }

    /// Whether atom and address packets are committed elements just as they are.
    pub fn is_plain(&self) -> bool {
        self.has_info && !self.speculates && self.exception.is_none()
    }

    /// Takes the next packet. What it commits is then in `elements`.
    pub fn take(&mut self, packet: Packet) -> Result<(), TraceError> {
        let element = match packet {
            Packet::TraceInfo {
                uncommitted,
                cycle_threshold,
            } => {
                if !std::mem::replace(&mut self.has_info, true) {
                    self.elements.push_unseen(uncommitted)?;
                }
                (self.history, self.timestamp, self.keeps_ids) = Default::default();
                self.cycle_threshold = cycle_threshold;
                Element::TraceInfo
            }
            Packet::Overflow => return Err(TraceError::Overflow),
            Packet::Zeros | Packet::Ignore => return Ok(()),
            Packet::Note(event) => Element::Note(event),
            _ if !self.has_info => return Ok(()),
            Packet::Discard => {
                self.elements.cancel(u32::MAX);
                self.exception = None;
                Element::Diverted
            }
            Packet::Atoms(_)
            | Packet::Exception { .. }
            | Packet::SourceAddress(_)
            | Packet::Q(..)
                if self.exception.is_some() =>
            {
                return Err(TraceError::BadPacket);
            }
            Packet::TraceOn => Element::TraceOn,
            Packet::Timestamp { mask, bits } => {
                self.timestamp = self.timestamp & !mask | bits;
                Element::Note(Event::Timestamp(self.timestamp))
            }
            Packet::Exception { kind, is_at_target } => return self.exception(kind, is_at_target),
            Packet::CycleCount {
                commit,
                over_threshold,
            } => {
                self.elements.commit(commit);
                let cycles = over_threshold.map(|over| over.saturating_add(self.cycle_threshold));
                Element::Note(Event::Cycles(cycles))
            }
            Packet::Commit(count) => {
                self.elements.commit(count);
                return Ok(());
            }
            Packet::Correction {
                atoms,
                cancel,
                mispredict,
            } => {
                if !self.speculates {
                    return Err(TraceError::BadPacket);
                }
                self.elements.push(Element::Atoms(atoms))?;
                self.elements.cancel(cancel);
                if mispredict {
                    self.elements.mispredict();
                }
                return Ok(());
            }
            Packet::Atoms(atoms) => Element::Atoms(atoms),
            Packet::Address(address, context) => return self.address(address, context),
            Packet::Context(change) => self.context(change),
            Packet::SourceAddress(address) => Element::SourceAddress(self.history.expand(address)),
            Packet::Q(None, count) => Element::Q(count),
            Packet::Q(Some(address), count) => {
                self.elements.push(Element::Q(count))?;
                Element::Address(self.history.expand(address))
            }
        };
        self.elements.push(element)
    }

    fn exception(&mut self, kind: u16, is_at_target: bool) -> Result<(), TraceError> {
        match kind {
            RESET if self.is_ete => self.elements.push(Element::Unseen)?,
            TRANSACTION_FAILURE if self.is_ete => {
                let failure = Event::Transaction(Transaction::Fail);
                self.elements.push(Element::Note(failure))?;
            }
            _ => {
                self.exception = Some((kind, is_at_target));
                return Ok(());
            }
        }
        self.elements.push(Element::Diverted)
    }

    fn address(
        &mut self,
        address: Address,
        change: Option<ContextChange>,
    ) -> Result<(), TraceError> {
        if change.is_some() {
            let context = self.context(change);
            self.elements.push(context)?;
        }
        let address = self.history.expand(address);
        let exception = self.exception.take();
        if exception.is_none_or(|(_, is_at_target)| is_at_target) {
            self.elements.push(Element::Address(address))?;
        }
        exception.map_or(Ok(()), |(kind, _)| {
            self.elements.push(Element::Exception {
                kind,
                return_address: address,
            })
        })
    }

    fn context(&mut self, change: Option<ContextChange>) -> Element {
        if !std::mem::replace(&mut self.keeps_ids, true) && change.is_some() {
            self.context = Context::default();
        }
        if let Some(change) = change {
            self.context = Context {
                exception_level: change.info & 3,
                is_aarch64: change.info & 0x10 != 0,
                is_non_secure: change.info & 0x20 != 0,
                context_id: change.context_id.or(self.context.context_id),
                vmid: change.vmid.or(self.context.vmid),
            };
        }
        Element::Context(self.context)
    }
}
