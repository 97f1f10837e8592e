//! perf and libipt both decode the generator's output to the instruction log.

use anyhow::{Context, Result, ensure};
use object::Object;
use tests::generator::Log;
use tests::generator::layout::{self, Capture, Sampling, Spacing};
use tests::generator::programs::check_each;
use tests::generator::pt::{self, Options};
use tests::reference::{libipt, perf, same};
use tests::rig;

fn have_libipt() -> bool {
    rig::require(
        libipt::available(),
        "libipt, which `cargo xtask test` installs",
    )
}

fn have_busybox_and_references() -> bool {
    rig::require_programs(&["qemu-x86_64", "busybox", "perf"]) && have_libipt()
}

fn perf_agrees(capture: &Capture) -> Result<()> {
    let perf::Decoded { branches, errors } = perf::decode(&capture.save()?)?;
    ensure!(
        errors.len() == capture.overflows && errors.iter().all(|error| error.contains("Overflow")),
        "perf reported {} errors for {} overflows, first {:?}",
        errors.len(),
        capture.overflows,
        errors.first()
    );
    ensure!(!capture.branches.is_empty(), "the capture is empty");
    same(&branches, &capture.branches).context("perf")
}

fn libipt_agrees(log: &Log, options: &Options) -> Result<()> {
    let trace = pt::encode(log, options);
    let mut expected: Vec<_> = log.addresses().collect();
    for lost in trace.lost.iter().rev() {
        expected.drain(lost.start as usize..lost.end as usize);
    }
    let mut image = libipt::Image::new(&log.mappings)?;
    same(&image.addresses(&trace.bytes)?, &expected).context("libipt")?;
    let counts = [image.count_instructions(&trace.bytes)?, trace.instructions];
    same(&counts, &[expected.len() as u64; 2]).context("libipt's blocks, and the encoder's count")
}

#[test]
fn libipt_decodes_every_instruction() -> Result<()> {
    if !have_libipt() {
        return Ok(());
    }
    check_each(|log, options| {
        let compress_after_psb = options.seed % 2 == 0;
        libipt_agrees(
            log,
            &Options {
                compress_after_psb,
                ..options
            },
        )
    })
}

#[test]
fn libipt_decodes_samples() -> Result<()> {
    if !have_libipt() {
        return Ok(());
    }
    check_each(|log, options| {
        let sampling = Sampling {
            spacing: Spacing::Gaps,
            ..Sampling::seeded(options.seed)
        };
        let capture = layout::thread_samples(log, &options, sampling);
        let mut image = libipt::Image::new(&log.mappings)?;
        let counts = capture
            .samples
            .iter()
            .map(|sample| image.count_instructions(sample));
        let counts = counts.collect::<Result<Vec<_>>>()?;
        ensure!(
            capture.samples[0][0] == 0,
            "the first sample begins with zeros"
        );
        // The program's end cuts the last gap short, so only that sample can repeat trace.
        let all: u64 = counts.iter().sum();
        let expected = all - counts[counts.len() - 1]..=all;
        ensure!(
            expected.contains(&capture.instructions),
            "{} is not in {expected:?}",
            capture.instructions
        );
        Ok(())
    })
}

#[test]
fn perf_decodes_a_whole_thread() -> Result<()> {
    check_each(|log, options| {
        let capture = layout::per_thread(log, &options);
        if options.interrupt_period.is_none() {
            same(&capture.branches, &log.branches().collect::<Vec<_>>())?;
        }
        perf_agrees(&capture)
    })
}

#[test]
fn perf_decodes_a_thread_that_migrates() -> Result<()> {
    check_each(|log, options| {
        let capture = layout::per_cpu(log, &options);
        ensure!(capture.instructions == log.instructions());
        perf_agrees(&capture)
    })
}

#[test]
fn perf_decodes_samples() -> Result<()> {
    check_each(|log, options| {
        perf_agrees(&layout::thread_samples(
            log,
            &options,
            Sampling::seeded(options.seed),
        ))
    })
}

/// With one program in both processes, perf can decode the other task's trace as well.
#[test]
fn samples_of_a_shared_cpu_expect_a_part_of_what_perf_finds() -> Result<()> {
    check_each(|log, options| {
        let options = Options {
            psb_period: 512,
            ..options
        };
        let sampling = Sampling {
            size: 2048,
            spacing: Spacing::Overlapping,
        };
        let capture = layout::shared_cpu_samples([log, log], &options, sampling);
        let perf::Decoded { branches, errors } = perf::decode(&capture.save()?)?;
        ensure!(errors.is_empty(), "{errors:?}");
        ensure!((1..branches.len()).contains(&capture.branches.len()));
        let mut found = branches.iter();
        ensure!(
            capture
                .branches
                .iter()
                .all(|branch| found.any(|other| other == branch))
        );
        Ok(())
    })
}

#[test]
fn both_lose_only_what_an_overflow_lost() -> Result<()> {
    if !have_libipt() {
        return Ok(());
    }
    check_each(|log, options| {
        let options = Options {
            overflow_period: Some(20_000),
            ..options
        };
        let capture = layout::per_thread(log, &options);
        ensure!(capture.overflows > 0);
        libipt_agrees(log, &options)?;
        perf_agrees(&capture)
    })
}

#[test]
fn both_follow_deep_recursion_and_longjmp_to_the_exit() -> Result<()> {
    if !have_busybox_and_references() {
        return Ok(());
    }
    let recursion = "function f(n) { return n ? f(n - 1) + 1 : 0 } BEGIN { f(200) }";
    let longjmp = "for i in 1 2 3; do command eval 'if'; done; exit 0";
    for command in [
        &["busybox", "awk", recursion][..],
        &["busybox", "sh", "-c", longjmp],
    ] {
        let log = Log::record(command, None)?;
        // A single PSB, so that nothing empties the return stack.
        let options = Options {
            psb_period: 1 << 27,
            ..Options::default()
        };
        libipt_agrees(&log, &options)?;
        perf_agrees(&layout::per_thread(&log, &options))?;
    }
    Ok(())
}

#[test]
fn a_static_program_has_its_real_addresses() -> Result<()> {
    if !have_busybox_and_references() {
        return Ok(());
    }
    let log = Log::record(&["busybox", "true"], None)?;
    assert_eq!(log.mappings.len(), 1, "busybox is the static build");
    let file = std::fs::read(&log.mappings[0].path)?;
    assert_eq!(
        log.addresses().next(),
        Some(object::File::parse(&file[..])?.entry())
    );
    Ok(())
}

#[test]
fn a_slice_can_be_replayed_in_a_loop_with_new_times() -> Result<()> {
    if !have_libipt() {
        return Ok(());
    }
    check_each(|log, options| {
        let log = log.slice(500_000..550_000);
        let options = Options {
            tsc: true,
            mtc: false,
            cyc: false,
            ..options
        };
        let mut trace = pt::encode(&log, &options);
        for psb in &trace.psbs {
            let payload = &mut trace.bytes[psb.tsc_offset.context("a PSB+ has no TSC")?..][..7];
            ensure!(*payload == psb.at.tsc.to_le_bytes()[..7]);
            payload.fill(0x55);
        }
        let twice: Vec<_> = log.addresses().chain(log.addresses()).collect();
        ensure!(twice.len().abs_diff(100_000) < 2000);
        same(
            &libipt::Image::new(&log.mappings)?.addresses(&trace.bytes.repeat(2))?,
            &twice,
        )
    })
}

#[test]
fn a_recording_is_reused_until_its_input_changes() -> Result<()> {
    if !have_busybox_and_references() {
        return Ok(());
    }
    let input = rig::cache("generator-input")?.join("text");
    let command = [
        "busybox",
        "wc",
        input.to_str().context("the path is not UTF-8")?,
    ];
    std::fs::write(&input, "word ")?;
    let (fresh, reused) = (Log::record(&command, None)?, Log::record(&command, None)?);
    assert!(fresh.branches().eq(reused.branches()) && fresh.addresses().eq(reused.addresses()));
    std::fs::write(&input, "word ".repeat(1000))?;
    assert!(Log::record(&command, None)?.instructions() > fresh.instructions() + 5000);
    Ok(())
}

#[test]
fn what_cannot_be_logged_is_an_error() {
    if !have_busybox_and_references() {
        return;
    }
    for (command, cause) in [
        (&["no-such-program"][..], "no program"),
        (&["/etc/passwd"], "not an ELF"),
        (&["busybox", "false"], "exit status: 1"),
        (
            &["busybox", "sh", "-c", "(true); true"],
            "another thread or program",
        ),
    ] {
        let error = format!("{:#}", Log::record(command, None).expect_err(cause));
        assert!(error.contains(cause), "{error}");
    }
}
