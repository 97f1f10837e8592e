//! How many operations a record stands for, from `AUXTRACE_INFO` and the events.

use foldhash::HashMap;

use crate::record::Event;

/// The first version has only the PMU's type and a flag.
const FIRST_VERSION_WORDS: usize = 2;

// The words of later versions' header, and those of each CPU (tools/perf/util/arm-spe.h).
const HEADER_WORDS: usize = 1;
const PMU_TYPE: usize = 2;
const CPU_COUNT: usize = 3;
const CPU_NUMBER: usize = 1;
const CPU_PMU_TYPE: usize = 4;
const CPU_LEAST_PERIOD: usize = 5;

pub struct Periods {
    by_cpu: HashMap<u32, u64>,
    elsewhere: u64,
}

impl Periods {
    pub fn read(words: &[[u8; 8]], events: &[Event]) -> Self {
        let word = |words: &[[u8; 8]], index: usize| {
            words.get(index).map_or(0, |word| u64::from_le_bytes(*word))
        };
        let period = |pmu: u64| {
            let mut events = events.iter();
            let event = events.find(|event| u64::from(event.config.0) == pmu);
            event.map(|event| event.period.max(1))
        };
        let has_cpus = words.len() > FIRST_VERSION_WORDS;
        let cpus = words.get(word(words, HEADER_WORDS) as usize..);
        let cpus = cpus.filter(|_| has_cpus).unwrap_or_default();
        let each = cpus.len().checked_div(word(words, CPU_COUNT) as usize);
        // Each kind of core has a PMU of its own, whose driver raises a period that is too short.
        let by_cpu = cpus.chunks(each.unwrap_or(0).max(1)).filter_map(|cpu| {
            let period = period(word(cpu, CPU_PMU_TYPE)).filter(|_| cpu.len() > CPU_PMU_TYPE)?;
            let number = word(cpu, CPU_NUMBER) as u32;
            Some((number, period.max(word(cpu, CPU_LEAST_PERIOD))))
        });
        Self {
            by_cpu: by_cpu.collect(),
            elsewhere: period(word(words, if has_cpus { PMU_TYPE } else { 0 })).unwrap_or(1),
        }
    }

    pub fn of(&self, cpu: Option<u32>) -> u64 {
        let own = cpu.and_then(|cpu| self.by_cpu.get(&cpu));
        own.copied().unwrap_or(self.elsewhere)
    }
}
