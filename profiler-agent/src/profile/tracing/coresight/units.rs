//! A recording's trace units: their settings from `AUXTRACE_INFO`, and their trace IDs.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use crate::record::{AuxFragment, Cursor, TraceUnit};
use crate::trace::etm::{Config, Queue, Registers, Unsupported};

// From tools/perf/util/cs-etm.h.
const NEWEST_VERSION: u64 = 2;
const ETM3_MAGIC: u64 = 0x3030_3030_3030_3030;
const ETM4_MAGIC: u64 = 0x4040_4040_4040_4040;
const ETE_MAGIC: u64 = 0x5050_5050_5050_5050;
/// A value of `TS_SOURCE`.
const VIRTUAL_COUNTER: u32 = 1;

/// One CPU's unit.
struct Unit {
    config: Result<Config, Unsupported>,
    /// The ID that the recorder expected. Before Linux 6.3 it was fixed, at 0x10 + 2 × CPU.
    fixed_id: u8,
}

/// What `AUX_OUTPUT_HW_ID` says of a CPU.
#[derive(Clone, Copy)]
struct Route {
    trace_id: u8,
    /// IDs are unique only among the CPUs of one sink. It is 0 for all before Linux 6.12.
    sink: u32,
}

#[derive(Default)]
pub struct Units {
    units: BTreeMap<u32, Unit>,
    routes: BTreeMap<u32, Route>,
    /// Whether all timestamps are those of the kernel's clock.
    pub is_timed: bool,
}

impl Units {
    /// Reads the words of `AUXTRACE_INFO`.
    pub fn read(words: &[[u8; 8]]) -> Result<Self> {
        let mut fields = Cursor(words.as_flattened());
        let (version, cpus, _is_snapshot) = (fields.u64()?, fields.u64()? as u32, fields.u64()?);
        ensure!(
            version <= NEWEST_VERSION,
            "it is of the unknown version {version}"
        );
        let (mut units, mut is_timed) = (BTreeMap::new(), true);
        for _ in 0..cpus {
            let (magic, cpu) = (fields.u64()?, fields.u64()? as u32);
            let count = match (version, magic) {
                (0, ETM3_MAGIC) => 4,
                (0, ETM4_MAGIC) => 7,
                (0, _) => bail!("it has an unknown kind of trace unit"),
                _ => fields.u64()?,
            };
            let words = fields.words(count)?;
            let word = |index: usize| {
                words
                    .get(index)
                    .map_or(0, |it| u64::from_le_bytes(*it) as u32)
            };
            let config = match magic {
                ETM3_MAGIC => Err(Unsupported::Etm3),
                ETM4_MAGIC | ETE_MAGIC => Config::new(Registers {
                    configr: word(0),
                    idr0: word(2),
                    idr1: word(3),
                    idr2: word(4),
                    idr8: word(5),
                    devarch: if magic == ETE_MAGIC { word(7) } else { 0 },
                }),
                _ => Err(Unsupported::Architecture),
            };
            is_timed &= word(if magic == ETE_MAGIC { 8 } else { 7 }) == VIRTUAL_COUNTER;
            let fixed_id = word(1) as u8 & 0x7f;
            units.insert(cpu, Unit { config, fixed_id });
        }
        let routes = BTreeMap::new();
        Ok(Self {
            units,
            routes,
            is_timed,
        })
    }

    /// Takes the units of a live capture.
    pub fn live(live: &[TraceUnit]) -> Self {
        let mut units = Self::default();
        for unit in live {
            let ([idr0, idr1, idr2, idr8], cpu) = (unit.idr, unit.cpu);
            let config = Config::new(Registers {
                idr0,
                idr1,
                idr2,
                idr8,
                configr: unit.configr,
                devarch: unit.devarch,
            });
            let fixed_id = (0x10 + 2 * cpu) as u8 & 0x7f;
            units.units.insert(cpu, Unit { config, fixed_id });
            if let Some(hardware_id) = unit.hardware_id {
                units.route(cpu, hardware_id);
            }
        }
        units
    }

    /// Why some units cannot be decoded.
    pub fn unsupported(&self) -> impl Iterator<Item = Unsupported> {
        self.units.values().filter_map(|unit| unit.config.err())
    }

    /// Takes an `AUX_OUTPUT_HW_ID`. One of an unknown major version leaves its CPU without an ID.
    pub fn route(&mut self, cpu: u32, hardware_id: u64) {
        if self.units.contains_key(&cpu) {
            let trace_id = if hardware_id >> 60 == 0 {
                hardware_id as u8
            } else {
                0
            };
            let sink = (hardware_id >> 8) as u32;
            self.routes.insert(cpu, Route { trace_id, sink });
        }
    }

    /// The ID that `cpu` has in frames.
    pub fn trace_id(&self, cpu: u32) -> Option<u8> {
        match self.routes.is_empty() {
            true => self.units.get(&cpu).map(|unit| unit.fixed_id),
            false => self.routes.get(&cpu).map(|route| route.trace_id),
        }
    }

    /// A decoder for a fragment from `cpu`, if its format and its unit are known.
    pub fn queue(&self, format: u8, cpu: Option<u32>) -> Option<Queue> {
        match format {
            AuxFragment::FRAMES => Some(self.framed(cpu)),
            AuxFragment::RAW => self.raw(cpu),
            _ => None,
        }
    }

    /// A decoder for the raw stream of `cpu`. If that is not known, all units must be alike.
    fn raw(&self, cpu: Option<u32>) -> Option<Queue> {
        let config = match cpu {
            Some(cpu) => self.units.get(&cpu)?.config,
            None => {
                let mut configs = self.units.values().map(|unit| unit.config);
                configs
                    .next()
                    .filter(|first| configs.all(|other| other == *first))?
            }
        };
        config.ok().map(Queue::raw)
    }

    /// A decoder for frames from the sink of `cpu`. If that is not known, an ID that two CPUs of
    /// different settings have is left out.
    fn framed(&self, cpu: Option<u32>) -> Queue {
        let sink = |cpu| self.routes.get(&cpu).map(|route| route.sink);
        let own = cpu.and_then(sink);
        let mut sources = BTreeMap::new();
        for (&cpu, unit) in &self.units {
            if let Some(id) = self
                .trace_id(cpu)
                .filter(|_| own.is_none() || sink(cpu) == own)
            {
                let config = sources.entry(id).or_insert(unit.config.ok());
                config.take_if(|config| Ok(*config) != unit.config);
            }
        }
        let mut queue = Queue::framed();
        for (id, config) in sources {
            config.inspect(|config| queue.set_source(id, *config));
        }
        queue
    }
}
