//! `doctor --self-test`: proves the trace hardware and the decoder together.

pub fn execute() -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("this check is not built yet")
}
