//! Arm's snapshot format: a folder of `.ini` files that describe trace buffers and memory images.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use profiler_agent::trace::etm::{Config, Queue, Registers};
use profiler_agent::trace::{CodeMapping, CodeMemory, ImageId, Location};

/// A trace unit.
#[derive(Clone, Copy, Debug)]
pub struct Unit {
    /// Its ID in frames.
    pub trace_id: u8,
    /// Its registers.
    pub registers: Registers,
}

/// The content of a trace buffer.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Its name in listings.
    pub name: String,
    /// Whether it holds frames, and not one unit's raw stream.
    pub is_framed: bool,
    /// The units that wrote to it.
    pub units: Vec<Unit>,
    /// The trace.
    pub bytes: Vec<u8>,
}

impl Buffer {
    /// The agent's decoder for it.
    pub fn queue(&self) -> Result<Queue> {
        let mut queue = Queue::framed();
        for unit in &self.units {
            let config = Config::new(unit.registers)?;
            if !self.is_framed {
                return Ok(Queue::raw(config));
            }
            queue.set_source(unit.trace_id, config);
        }
        Ok(queue)
    }
}

/// Memory images, each with its address. An image's ID is its index.
#[derive(Clone, Debug, Default)]
pub struct Code(pub Vec<(u64, Vec<u8>)>);

impl CodeMemory for &Code {
    fn mapping(&mut self, address: u64) -> Option<CodeMapping> {
        let mut mappings = (0..).zip(&self.0).map(|(id, (start, bytes))| CodeMapping {
            start: *start,
            end: start + bytes.len() as u64,
            image: ImageId(id),
            offset: 0,
        });
        mappings.find(|mapping| (mapping.start..mapping.end).contains(&address))
    }

    fn read(&mut self, at: Location, into: &mut [u8]) -> usize {
        let image = &self.0[at.image.0 as usize].1;
        let bytes = image.get(at.offset as usize..).unwrap_or_default();
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        len
    }
}

/// A capture.
pub struct Snapshot {
    /// The buffers that an ETMv4 or an ETE wrote to.
    pub buffers: Vec<Buffer>,
    /// The memory of all processors. An image whose file is not there is left out.
    pub code: Code,
}

impl Snapshot {
    /// Reads the snapshot in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let index = Ini::read(&folder.join("snapshot.ini"))?;
        let (mut units, mut images) = (BTreeMap::new(), BTreeMap::new());
        for file in index.section("device_list")?.values() {
            let device = Ini::read(&folder.join(file))?;
            let about = device.section("device")?;
            if about["class"] == "trace_source" && about["type"].starts_with("ET") {
                units.insert(about["name"].clone(), unit(device.section("regs")?)?);
            }
            for (_, dump) in device.0.iter().filter(|(name, _)| name.starts_with("dump")) {
                if let Ok(mut bytes) = std::fs::read(folder.join(&dump["file"])) {
                    let length = dump.get("length").map(|length| number(length));
                    bytes.truncate(length.unwrap_or(Ok(u64::MAX))? as usize);
                    images.insert(number(&dump["address"])?, bytes);
                }
            }
        }
        let trace = Ini::read(&folder.join(&index.section("trace")?["metadata"]))?;
        let mut buffers = Vec::new();
        for section in trace.section("trace_buffers")?["buffers"].split_terminator(',') {
            let about = trace.section(section)?;
            let writers = trace.section("source_buffers")?.iter();
            let writers = writers.filter(|&(_, buffer)| *buffer == about["name"]);
            let units: Vec<_> = writers
                .filter_map(|(name, _)| units.get(name).copied())
                .collect();
            if !units.is_empty() {
                buffers.push(Buffer {
                    name: about["name"].clone(),
                    is_framed: about["format"] == "coresight",
                    units,
                    bytes: std::fs::read(folder.join(&about["file"]))?,
                });
            }
        }
        let code = Code(images.into_iter().collect());
        Ok(Self { buffers, code })
    }
}

fn unit(registers: &Section) -> Result<Unit> {
    let register = |name: &str| registers.get(name).map_or(Ok(0), |value| number(value));
    Ok(Unit {
        trace_id: register("TRCTRACEIDR")? as u8,
        registers: Registers {
            idr0: register("TRCIDR0")? as u32,
            idr1: register("TRCIDR1")? as u32,
            idr2: register("TRCIDR2")? as u32,
            idr8: register("TRCIDR8")? as u32,
            configr: register("TRCCONFIGR")? as u32,
            devarch: register("TRCDEVARCH")? as u32,
        },
    })
}

/// A number in decimal, or in hexadecimal after `0x`.
pub(super) fn number(text: &str) -> Result<u64> {
    let hexadecimal = text.strip_prefix("0x");
    let number = hexadecimal.map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    number.with_context(|| format!("{text} is no number"))
}

type Section = BTreeMap<String, String>;

struct Ini(BTreeMap<String, Section>);

impl Ini {
    fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path);
        let text = text.with_context(|| format!("reading {}", path.display()))?;
        let (mut sections, mut name) = (BTreeMap::<_, Section>::new(), "");
        for line in text.lines().map(str::trim) {
            if let Some(header) = line.strip_prefix('[') {
                name = header.trim_end_matches(']');
            } else if let Some((key, value)) = line.split_once('=') {
                // A register's name may be followed by its number in brackets.
                let key = key.split_once('(').map_or(key, |(name, _)| name);
                let section = sections.entry(name.into()).or_default();
                section.insert(key.into(), value.into());
            }
        }
        Ok(Self(sections))
    }

    fn section(&self, name: &str) -> Result<&Section> {
        self.0.get(name).with_context(|| format!("no [{name}]"))
    }
}
