//! The agent in guests, where it has a trace PMU and may profile the whole machine.

mod lbr;
mod modules;
mod perf;
mod perf_output;
mod scope;
mod sharing;
mod trace;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tests::guest::{Guest, KERNELS, Outcome, Root, require_guest};
use tests::rig::{agent, require_programs};
use tests::scrape::Scrape;

/// Many times what a script takes on an idle host.
const TIMEOUT: Duration = Duration::from_secs(240);

/// Runs `script` after `prelude.sh` on every kernel, which must not warn, and checks what it left.
fn on_every_kernel(script: &str, check: impl Fn(&Outcome) -> Result<()>) -> Result<()> {
    on_every_kernel_with(|_| Ok(()), script, check)
}

/// The same, with more files in the guest.
fn on_every_kernel_with(
    add_files: impl Fn(&Root) -> Result<()>,
    script: &str,
    check: impl Fn(&Outcome) -> Result<()>,
) -> Result<()> {
    for kernel in KERNELS {
        if !require_programs(&["perf"]) || !require_guest(kernel) {
            continue;
        }
        let run = || {
            let guest = Guest::new(kernel)?;
            guest.root().program(agent())?;
            guest.root().program("perf")?;
            add_files(guest.root())?;
            let outcome = guest.run(&[include_str!("prelude.sh"), script].concat(), TIMEOUT)?;
            let warnings = outcome.kernel_warnings()?.join("\n");
            ensure!(warnings.is_empty(), "the kernel warned:\n{warnings}");
            check(&outcome)
        };
        println!("Linux {}", kernel.series);
        run().with_context(|| format!("on Linux {}", kernel.series))?;
    }
    Ok(())
}

/// What a script's `scrape NAME` saved last.
fn scraped(outcome: &Outcome, name: &str) -> Result<Scrape> {
    outcome.text(&format!("{name}.prom")).map(Scrape)
}
