//! `doctor --pid`: what a process lacks for whole, named stacks.

pub fn execute(_pid: u32) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("this check is not built yet")
}
