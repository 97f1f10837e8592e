//! The emulated machine.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::Arch;

/// The emulator.
pub(super) fn program(arch: Arch) -> &'static str {
    match arch {
        Arch::X86_64 => "qemu-system-x86_64",
        Arch::Arm64 => "qemu-system-aarch64",
    }
}

/// A command that boots `image`, with the console on its standard streams.
pub(super) fn command(arch: Arch, image: &Path, initramfs: &Path, disk: &Path) -> Command {
    static TSC_KHZ: LazyLock<u64> = LazyLock::new(host_tsc_khz);
    let (machine, cpu, parameters) = match arch {
        Arch::X86_64 => (
            "pc",
            // perf offers PT to Intel's processors only. Five-level paging is slow to emulate.
            "max,vendor=GenuineIntel,la57=off",
            // perf's mmap page gives the TSC conversion only while the kernel trusts the TSC, and
            // on a busy host an emulated kernel fails the calibration and the checks of its timers.
            format!(
                "console=ttyS0 tsc=reliable tsc_early_khz={} no_timer_check",
                *TSC_KHZ
            ),
        ),
        // The standard cipher of pointer authentication is slow to emulate, and so are vectors.
        Arch::Arm64 => (
            "virt",
            "max,pauth-impdef=on,sve=off,sme=off",
            "console=ttyAMA0".into(),
        ),
    };
    let mut qemu = Command::new(program(arch));
    qemu.args(match arch {
        Arch::X86_64 => &["-smp", "2"][..],
        // Time and cycles follow the instructions, so the counters lose nothing on a busy host. They
        // would also count a second CPU's instructions.
        Arch::Arm64 => &["-smp", "1", "-icount", "shift=2"],
    });
    // With a thread per CPU, QEMU 7.2 crashes a guest that patches its own text.
    qemu.args(["-accel", "tcg,thread=single", "-m", "1G"])
        .args(["-machine", machine, "-cpu", cpu])
        .args(["-nodefaults", "-no-reboot", "-display", "none"])
        .args(["-chardev", "stdio,id=console,signal=off"])
        .args(["-serial", "chardev:console"])
        .arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(initramfs)
        .arg("-drive")
        .arg(format!("file={},format=raw,if=virtio", disk.display()))
        .arg("-append")
        .arg(format!(
            "{parameters} quiet panic=-1 mitigations=off cryptomgr.notests"
        ));
    qemu
}

/// An emulated TSC is the host's. On other architectures it counts nanoseconds.
fn host_tsc_khz() -> u64 {
    // The tightest of several tries, in case this thread is preempted between the two clocks.
    let read = || {
        let tries = (0..16).map(|_| (Instant::now(), ticks(), Instant::now()));
        let best = tries.min_by_key(|&(before, _, after)| after - before);
        best.map(|(time, ticks, _)| (time, ticks))
            .expect("there are tries")
    };
    let (start, first) = read();
    std::thread::sleep(Duration::from_millis(20));
    let (end, last) = read();
    ((last - first) as f64 / (end - start).as_secs_f64() / 1e3) as u64
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "the TSC has no safe interface")]
fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn ticks() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}
