//! The benchmarks of `cargo xtask bench`, one to a file. Each prints a Markdown table.

pub mod code;
mod etm_decode;
mod history;
pub mod perf_data;
mod pt_decode;
mod python;
pub mod sampling;
mod scrape;
mod spe;
mod triggers;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

/// A named measurement.
pub struct Benchmark {
    /// Its name on the command line.
    pub name: &'static str,
    /// What it compares.
    pub about: &'static str,
    /// Measures and prints.
    pub run: fn(&Settings) -> Result<()>,
}

/// Every benchmark.
pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark {
        name: "sampling",
        about: "`snapshot` beside `perf record --call-graph dwarf` and `perf script`, one round",
        run: sampling::run,
    },
    Benchmark {
        name: "triggers",
        about: "The cost of a probed call and of a context switch, beside funclatency and offcputime",
        run: triggers::run,
    },
    Benchmark {
        name: "scrape",
        about: "Scrapes of `run` while 1,000 workloads come and go, beside /healthz, one round",
        run: scrape::run,
    },
    Benchmark {
        name: "python",
        about: "`snapshot` of Python beside `py-spy record` at the same rate, one round",
        run: python::run,
    },
    Benchmark {
        name: "pt-decode",
        about: "Intel PT decoding beside libipt's block decoder, on one core",
        run: pt_decode::run,
    },
    Benchmark {
        name: "perf-data",
        about: "`decode` to folded beside `perf script`, on real recordings of two sizes",
        run: perf_data::run,
    },
    Benchmark {
        name: "etm-decode",
        about: "CoreSight decoding beside OpenCSD's C interface, on one core",
        run: etm_decode::run,
    },
    Benchmark {
        name: "history",
        about: "`snapshot --since 1h` with 1,000 workloads coming and going, beside unpacking its windows",
        run: history::run,
    },
    Benchmark {
        name: "spe",
        about: "`decode` of generated Arm SPE beside `perf script`, in two sizes",
        run: spe::run,
    },
];

/// What all benchmarks can be told.
#[derive(clap::Args)]
pub struct Settings {
    /// How many times each contender runs, in turns. The median counts.
    #[arg(long, default_value = "7")]
    pub rounds: NonZeroUsize,
}

/// Runs `work` and also returns this thread's CPU time for it, in user space and in the kernel.
fn cpu_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || {
        let time = clock_gettime(ClockId::ThreadCPUTime);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    let start = now();
    let result = work();
    (result, now() - start)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
