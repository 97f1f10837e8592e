//! What must be known to parse a recording's records: its byte order, machine and events.

use std::sync::Arc;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use super::attr::{Attr, Flag};
use super::{Origin, kind};
use crate::record::{ByteOrder, Cursor, Events, Header, Layout};
use crate::text::printable;

/// More events than the kernel has tracepoints, many times over.
const MAX_EVENTS: usize = 1 << 16;

/// What a name is given to. A pipe may name an event before it describes it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Named {
    Index(usize),
    Tracepoint(u64),
}

#[derive(Default)]
pub struct Description {
    pub order: ByteOrder,
    pub events: Events,
    pub origin: Origin,
    pub names: HashMap<Named, Arc<str>>,
    /// How many events have borne each name.
    namesakes: HashMap<Arc<str>, usize>,
    /// How many events have their final name.
    settled: usize,
    /// Whether some records have no time, which leaves only the order of the file.
    pub is_untimed: bool,
    /// Whether user frames may come in records of their own.
    pub defers_frames: bool,
    /// Whether samples carry the values of counters.
    pub reads_counters: bool,
    /// Whether those values are each thread's own.
    pub counts_by_thread: bool,
    /// Whether the recorder could ask the kernel for the total of each event's losses.
    pub has_loss_totals: bool,
    /// Whether context switches were recorded.
    pub has_switches: bool,
}

impl Description {
    /// Adds an event, whose records have these `ids`.
    pub fn add_event(&mut self, attr: Attr<'_>, ids: &[u8]) -> Result<()> {
        let event = attr.event()?;
        let has = |field: u32| event.layout.sample_type & u64::from(field) != 0;
        self.is_untimed |= !event.layout.sample_id_all;
        self.defers_frames |= attr.has(Flag::DeferCallchain);
        self.reads_counters |= has(abi::PERF_SAMPLE_READ);
        self.counts_by_thread |= has(abi::PERF_SAMPLE_READ) && attr.has(Flag::Inherit);
        self.has_loss_totals |= event.layout.read_format & u64::from(abi::PERF_FORMAT_LOST) != 0;
        self.has_switches |= attr.has(Flag::ContextSwitch);
        self.events.build_ids |= attr.has(Flag::BuildId);
        self.events.has_unknown_settings |= attr.has_unknown_settings();

        let index = self.events.add(event);
        for id in ids.as_chunks().0 {
            self.events.bind(self.order.word(*id), index);
        }
        ensure!(index < MAX_EVENTS, "it has more than {MAX_EVENTS} events");
        ensure!(
            self.events.can_be_told_apart(),
            "it has several events, and no IDs to tell their records apart"
        );
        Ok(())
    }

    /// Takes a record that stands for a part of the header, or adds to one. Others are ignored.
    pub fn take(&mut self, header: Header, record: &[u8]) -> Result<()> {
        const UPDATE_NAME: u64 = 2;
        let (order, mut fields) = (self.order, Cursor(&record[Header::SIZE..]));
        match header.kind {
            kind::HEADER_ATTR => self.add_event(Attr::read(&mut fields, order)?, fields.0)?,
            kind::HEADER_EVENT_TYPE => self.name_tracepoint(fields.0),
            kind::HEADER_FEATURE => {
                let feature = order.u64(&mut fields)?;
                self.origin.is_damaged |= self.feature(feature, fields.0).is_err();
            }
            kind::EVENT_UPDATE if order.u64(&mut fields)? == UPDATE_NAME => {
                if let Some(index) = self.events.index_of(order.u64(&mut fields)?) {
                    self.names
                        .insert(Named::Index(index), printable(fields.text()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes a `struct perf_trace_event_type`.
    pub fn name_tracepoint(&mut self, entry: &[u8]) {
        if let Some((id, name)) = entry.split_first_chunk() {
            let named = Named::Tracepoint(self.order.word(*id));
            self.names.insert(named, printable(Cursor(name).text()));
        }
    }

    /// Fixes all that a sample's meaning depends on. Profiles tell events apart by name, so no two
    /// may share one.
    pub fn settle(&mut self) {
        let mut foreign_registers = self.events.foreign_registers;
        for (index, event) in self.events.list().iter_mut().enumerate().skip(self.settled) {
            let as_tracepoint = || {
                let name = self.names.get(&Named::Tracepoint(event.config.1));
                name.filter(|_| event.config.0 == abi::PERF_TYPE_TRACEPOINT)
            };
            let given = self.names.get(&Named::Index(index)).or_else(as_tracepoint);
            if let Some(name) = given.filter(|name| !name.is_empty()) {
                event.name = name.clone();
            }
            let count = self.namesakes.entry(event.name.clone()).or_default();
            *count += 1;
            if *count > 1 {
                event.name = format!("{}#{count}", event.name).into();
            }
            foreign_registers |= event.layout.sample_type & u64::from(abi::PERF_SAMPLE_STACK_USER)
                != 0
                && !can_unwind(&event.layout, self.order, self.origin.arch.as_deref());
            self.settled = index + 1;
        }
        self.events.foreign_registers = foreign_registers;
    }
}

/// Whether the sampled registers are those of x86 or arm64, with the stack pointer and the program
/// counter among them. Every architecture numbers its registers from 0, so where the file does not
/// name one, only the very masks that perf asks for on those two will do.
fn can_unwind(layout: &Layout, order: ByteOrder, arch: Option<&str>) -> bool {
    const X86_SP_IP: u64 = 3 << 7;
    const X86_64_ALL: u64 = 0xff_0fff;
    const ARM64_SP_PC: u64 = 3 << 31;
    const ARM64_ALL: u64 = (1 << 33) - 1;
    const ARM64_VECTOR_LENGTH: u64 = 1 << 46;
    let mask = layout.regs_user;
    order == ByteOrder::Little
        && match arch {
            Some("x86_64" | "x86" | "i386" | "i486" | "i586" | "i686") => {
                mask & (X86_SP_IP | ARM64_SP_PC) == X86_SP_IP
            }
            Some("aarch64" | "arm64") => mask & ARM64_SP_PC == ARM64_SP_PC,
            Some(_) => false,
            None => mask == X86_64_ALL || mask & !ARM64_VECTOR_LENGTH == ARM64_ALL,
        }
}
