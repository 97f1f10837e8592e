//! The emulated machine.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The emulator.
pub(super) const PROGRAM: &str = "qemu-system-x86_64";

/// A command that boots `image`, with the console on its standard streams.
pub(super) fn command(image: &Path, initramfs: &Path, disk: &Path) -> Command {
    static TSC_KHZ: LazyLock<u64> = LazyLock::new(host_tsc_khz);
    let mut qemu = Command::new(PROGRAM);
    // With a thread per CPU, QEMU 7.2 crashes a guest that patches its own text.
    qemu.args(["-accel", "tcg,thread=single", "-smp", "2", "-m", "1G"])
        // perf offers PT to Intel's processors only. Five-level paging is slow to emulate.
        .args(["-cpu", "max,vendor=GenuineIntel,la57=off"])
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
        // perf's mmap page gives the TSC conversion only while the kernel trusts the TSC, and on
        // a busy host an emulated kernel fails the calibration and the checks of its timers.
        .arg(format!(
            "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests \
             tsc=reliable tsc_early_khz={} no_timer_check",
            *TSC_KHZ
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
