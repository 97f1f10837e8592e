//! Whether this kernel can unwind stacks in eBPF.

use anyhow::{Result, anyhow, ensure};
use aya::util::KernelVersion;

use super::object::Plan;

/// Fails with the reason why eBPF must leave user stacks to the agent.
pub fn check_kernel_unwinding() -> Result<()> {
    check_version(
        KernelVersion::current()
            .map_err(|error| anyhow!("the kernel's version is unknown: {error}"))?,
    )
}

/// An old kernel's verifier trips over the unwinder's callbacks with a message that helps nobody.
/// The version alone does not decide, since distributions backport `bpf_loop`.
pub fn explain_refusal(plan: &Plan, error: anyhow::Error) -> anyhow::Error {
    match KernelVersion::current() {
        Ok(version) if plan.unwinds && version < KernelVersion::new(5, 17, 0) => {
            log::debug!("{error:#}");
            anyhow!("Linux {version} is too old to unwind in eBPF: it lacks bpf_loop")
        }
        Ok(version) if plan.timing.waits() && version < KernelVersion::new(5, 15, 0) => {
            log::debug!("{error:#}");
            anyhow!("--off-cpu and --when need Linux 5.15 or later, and this is {version}")
        }
        _ => error,
    }
}

fn check_version(version: KernelVersion) -> Result<()> {
    let at = KernelVersion::new;
    // Reading user memory took `vmap_area_lock`, which the interrupted task may hold, until commit
    // d319f344561d ("mm: Fix copy_from_user_nofault()") and its backports. A kernel that is too old
    // needs no check: it refuses the program.
    let prone = [
        at(5, 19, 0)..at(6, 1, 37),
        at(6, 2, 0)..at(6, 3, 11),
        at(6, 4, 0)..at(6, 4, 1),
    ];
    ensure!(
        !prone.iter().any(|range| range.contains(&version)),
        "Linux {version} can lock up when eBPF reads a user stack"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_lock_up_are_known() {
        let is_safe =
            |(major, minor, patch)| check_version(KernelVersion::new(major, minor, patch)).is_ok();
        assert!(
            [
                (5, 18, 19),
                (6, 1, 37),
                (6, 1, 300),
                (6, 3, 11),
                (6, 4, 1),
                (7, 0, 0)
            ]
            .into_iter()
            .all(is_safe)
        );
        assert!(
            ![
                (5, 19, 0),
                (6, 0, 19),
                (6, 1, 36),
                (6, 2, 16),
                (6, 3, 10),
                (6, 4, 0)
            ]
            .into_iter()
            .any(is_safe)
        );
    }
}
