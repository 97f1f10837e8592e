//! Reads packets as `perf report -D` and the corpus's references describe them.

use anyhow::{Context, Result, bail};
use profiler_agent::record::spe::{Fields, Instruction};

/// By bit.
const EVENTS: [&str; 12] = [
    "EXCEPTION-GEN",
    "RETIRED",
    "L1D-ACCESS",
    "L1D-REFILL",
    "TLB-ACCESS",
    "TLB-REFILL",
    "NOT-TAKEN",
    "MISPRED",
    "LLC-ACCESS",
    "LLC-REFILL",
    "REMOTE-ACCESS",
    "ALIGNMENT",
];

/// The records that the descriptions of packets add up to.
pub fn records<'a>(packets: impl IntoIterator<Item = &'a str>) -> Result<Vec<Fields>> {
    let (mut records, mut fields) = (Vec::new(), Fields::default());
    for packet in packets {
        let words: Vec<_> = packet.split_whitespace().collect();
        add(&words, &mut fields).with_context(|| packet.to_owned())?;
        if matches!(words[0], "TS" | "END") {
            records.push(std::mem::take(&mut fields));
        }
    }
    Ok(records)
}

fn add(words: &[&str], fields: &mut Fields) -> Result<()> {
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16);
    let last_digit = |word: &str| word[word.len() - 1..].parse::<u64>();
    let instruction = |address, level, state| -> Result<_> {
        let top = last_digit(state)? << 63 | last_digit(level)? << 61;
        Ok(Instruction(top | hex(address)?))
    };
    match *words {
        ["PAD" | "END"] => {}
        ["TS", ticks] => fields.timestamp = Some(ticks.parse()?),
        ["PC", address, level, state] => fields.instruction = instruction(address, level, state)?,
        ["TGT", address, level, state] => fields.target = Some(instruction(address, level, state)?),
        ["VA", address] => fields.data_address = Some(hex(address)?),
        ["PA", address, "ns=1", "ch=0", "pat=0"] => {
            fields.physical_address = Some(1 << 63 | hex(address)?)
        }
        ["LAT", cycles, "TOT"] => fields.total_latency = Some(cycles.parse()?),
        ["LAT", cycles, "ISSUE"] => fields.issue_latency = Some(cycles.parse()?),
        ["LAT", cycles, "XLAT"] => fields.translation_latency = Some(cycles.parse()?),
        ["DATA-SOURCE", source] => fields.data_source = Some(source.parse()?),
        ["CONTEXT", id, level] => {
            fields.contexts[last_digit(level)? as usize - 1] = Some(hex(id)? as u32)
        }
        ["EV", ref names @ ..] => {
            let bit = |name| EVENTS.iter().position(|event| event == name);
            let bits = names.iter().map(|name| Some(1u64 << bit(name)?));
            fields.events = Some(bits.sum::<Option<_>>().context("an unknown event")?);
        }
        _ => {
            fields.operation = Some(match words.join(" ").as_str() {
                "OTHER INSN-OTHER" => (0, 0),
                "OTHER COND-SELECT" => (0, 1),
                "LD GP-REG" => (1, 0),
                "ST GP-REG" => (1, 1),
                "LD SIMD-FP" => (1, 4),
                "ST SIMD-FP" => (1, 5),
                "B" => (2, 0),
                "B COND" => (2, 1),
                "B IND" => (2, 2),
                _ => bail!("an unknown packet"),
            })
        }
    }
    Ok(())
}
