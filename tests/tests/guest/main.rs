//! The agent in guests, where it has a trace PMU and may profile the whole machine.

mod coresight;
mod events;
mod lbr;
mod modules;
mod perf;
mod perf_output;
mod pods;
mod python;
mod scope;
mod self_test;
mod service;
mod sharing;
mod spe;
mod stacks;
mod timeline;
mod trace;
mod triggers;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tests::guest::{Guest, KERNELS, Kernel, Outcome, Root, require_guest};
use tests::rig::require_programs;
use tests::scrape::Scrape;

/// Many times what a script takes on an idle host.
const TIMEOUT: Duration = Duration::from_secs(240);

/// Each kernel that has the test PMU if `ALL_KERNELS` is set, and else the one at `usual`.
fn kernels(usual: usize) -> &'static [Kernel] {
    match std::env::var_os("ALL_KERNELS") {
        Some(_) => &KERNELS,
        None => &KERNELS[usual..=usual],
    }
}

/// [`on_kernel`] for each of `kernels`, with perf.
fn on_each(kernels: &[Kernel], script: &str, check: impl Fn(&Outcome) -> Result<()>) -> Result<()> {
    on_each_with(kernels, |_| Ok(()), script, check)
}

/// The same, with more files in the guest.
fn on_each_with(
    kernels: &[Kernel],
    add_files: impl Fn(&Root) -> Result<()>,
    script: &str,
    check: impl Fn(&Outcome) -> Result<()>,
) -> Result<()> {
    if require_programs(&["perf"]) {
        for &kernel in kernels {
            let prepare = |root: &Root| root.program("perf").and_then(|()| add_files(root));
            on_kernel(kernel, prepare, script, &check)?;
        }
    }
    Ok(())
}

/// Boots `kernel` with the agent and what `prepare` adds, runs `script` after `prelude.sh`, and checks
/// what it left. The kernel must not warn.
fn on_kernel(
    kernel: Kernel,
    prepare: impl FnOnce(&Root) -> Result<()>,
    script: &str,
    check: impl FnOnce(&Outcome) -> Result<()>,
) -> Result<()> {
    if !require_guest(kernel) {
        return Ok(());
    }
    let run = || {
        let guest = Guest::new(kernel)?;
        guest.root().program(kernel.arch.agent())?;
        prepare(guest.root())?;
        let outcome = guest.run(&[include_str!("prelude.sh"), script].concat(), TIMEOUT)?;
        let warnings = outcome.kernel_warnings()?.join("\n");
        ensure!(warnings.is_empty(), "the kernel warned:\n{warnings}");
        check(&outcome)
    };
    println!("Linux {}", kernel.series);
    run().with_context(|| format!("on Linux {}", kernel.series))
}

/// What a script's `scrape NAME` saved last.
fn scraped(outcome: &Outcome, name: &str) -> Result<Scrape> {
    outcome.text(&format!("{name}.prom")).map(Scrape)
}
