//! `--format perf`, read by perf.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::Result;
use tests::host::{Running, command, folded, require_sampling, workload};
use tests::rig::{output, require_programs};

use crate::with_frame_pointers;

#[test]
fn perf_finds_the_same_stacks_as_decode_and_nothing_of_an_outsider() -> Result<()> {
    if !require_sampling() || !require_programs(&["perf"]) {
        return Ok(());
    }
    let _outsider = Running::ready(&mut Command::new(with_frame_pointers("family")?))?;
    let (folder, layers) = (
        tempfile::tempdir()?,
        workload("layers", &["-O2", "-fomit-frame-pointer"])?,
    );
    let file = folder.path().join("perf.data");
    output(
        command("snapshot -F 997 -o")
            .arg(&file)
            .args(["--", "sh", "-c", "$0 200; $0 200"])
            .arg(&layers),
    )?;
    assert_eq!(file.metadata()?.permissions().mode() & 0o077, 0);
    assert!(memchr::memmem::find(&std::fs::read(&file)?, b"family").is_none());

    let perf = |arguments: &str| {
        output(
            Command::new("perf")
                .args(arguments.split(' '))
                .arg("-i")
                .arg(&file),
        )
    };
    let (script, ours) = (
        perf("script --no-inline -F comm,ip,sym")?,
        folded(command("decode -f folded").arg(&file))?,
    );
    let mut perfs = BTreeMap::<_, u64>::new();
    for sample in script
        .split("\n\n")
        .filter(|sample| !sample.trim().is_empty())
    {
        let names: Vec<_> = sample
            .lines()
            .rev()
            .filter_map(|line| line.split_whitespace().last())
            .collect();
        *perfs.entry(names.join(";")).or_default() += 1;
    }
    let in_perf = |part: &str| {
        perfs
            .iter()
            .filter(|(stack, _)| stack.contains(part))
            .map(|(_, count)| count)
            .sum::<u64>()
    };
    for part in [
        "main;outer;middle;heavy",
        "main;outer;middle;in_kernel;read",
        "vfs_read",
    ] {
        assert!(
            ours.with(part) > 0 && in_perf(part) == ours.with(part),
            "{part}: {perfs:?}{ours}"
        );
    }
    assert_eq!(
        (in_perf(""), in_perf(";layers")),
        (ours.with(""), ours.with("layers;"))
    );

    let report = perf("report --stdio --no-children -g none --sort sym")?;
    assert!(
        report.contains("of event 'cpu-clock'") && report.contains("[.] heavy"),
        "{report}"
    );
    assert!(perf("buildid-list")?.contains(&*layers.to_string_lossy()));
    Ok(())
}

#[test]
fn a_program_without_a_build_id_is_known_by_its_raw_path_and_its_inode() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let (file, program) = (
        folder.path().join("a.data"),
        folder.path().join(OsStr::from_bytes(b"a \xff")),
    );
    let built = workload("layers", &["-O2", "-Wl,--build-id=none"])?;
    output(Command::new("cp").arg(&built).arg(&program))?;
    output(
        command("snapshot -F 997 -o")
            .arg(&file)
            .arg("--")
            .arg(&program)
            .arg("200"),
    )?;
    let named =
        || Ok::<_, anyhow::Error>(folded(command("decode -f folded").arg(&file))?.with("heavy"));
    assert!(named()? > 0);

    std::fs::rename(&program, folder.path().join("old"))?;
    std::fs::copy(built, program)?;
    assert_eq!(named()?, 0);
    Ok(())
}
