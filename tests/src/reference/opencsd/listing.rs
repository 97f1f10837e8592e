//! What `trc_pkt_lister -decode` prints, as the agent's events.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use profiler_agent::trace::etm::{Event, Transaction};

use super::snapshot::number;

/// The events of each trace ID.
pub type Events = BTreeMap<u8, Vec<Event>>;

/// Returns the name of each buffer that `listing` covers, with the events of its A64 code.
pub fn parse(listing: &str) -> Result<Vec<(String, Events)>> {
    let mut buffers: Vec<(String, Events)> = Vec::new();
    let mut is_aarch32 = false;
    for line in listing.lines() {
        let name = between(line, "Using ", " as trace source");
        if let Some(name) = name.or_else(|| between(line, "Source name = ", "."))
            && buffers.last().is_none_or(|(last, _)| last != name)
        {
            buffers.push((name.into(), Events::new()));
        }
        let Some((_, element)) = line.split_once("OCSD_GEN_TRC_ELEM_") else {
            continue;
        };
        if element.starts_with("PE_CONTEXT") {
            is_aarch32 = element.contains("32-bit");
        }
        if let Some(event) = event(element)?.filter(|_| !is_aarch32) {
            let id = u8::from_str_radix(between(line, "ID:", ";").context("no ID")?, 16)?;
            let (_, events) = buffers.last_mut().context("no buffer is named")?;
            events.entry(id).or_default().push(event);
        }
    }
    Ok(buffers)
}

fn event(element: &str) -> Result<Option<Event>> {
    let field = |before, after| number(between(element, before, after).unwrap_or(element));
    let (name, details) = element.split_once('(').unwrap_or_default();
    Ok(Some(match name {
        "INSTR_RANGE" => Event::Range {
            start: field("range=", ":")?,
            end: field(":[", "]")?,
            executed: !details.contains(") N "),
        },
        "I_RANGE_NOPATH" => Event::UnknownPath(Some(field("num_i(", ")")? as u32)),
        "EXCEPTION" => Event::Exception {
            kind: field("num (", ")")? as u16,
            return_address: field("addr:", ";").or_else(|_| field("addr:", " "))?,
        },
        "TIMESTAMP" => Event::Timestamp(field("TS=", "]")?),
        // A count is at least the threshold, so 0 stands for one that is unknown.
        "CYCLE_COUNT" => Event::Cycles(Some(field("CC=", "]")? as u32).filter(|&count| count > 0)),
        "EVENT" => Event::Programmed(field("Numbered:", ";")? as u8),
        "INSTRUMENTATION" => Event::Instrumentation(field("; ", ")")?),
        "MEMTRANS" => Event::Transaction(match details.trim_end_matches(')') {
            "Start" => Transaction::Start,
            "Commit" => Transaction::Commit,
            _ => Transaction::Fail,
        }),
        _ => return Ok(None),
    }))
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    let found = text.split_once(before);
    let found = found.and_then(|(_, rest)| rest.split_once(after));
    found.map(|(found, _)| found)
}
