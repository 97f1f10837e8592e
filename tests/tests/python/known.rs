//! `known.py`, whose samples each say which stack they should have.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tests::folded::Folded;
use tests::host::{folded, snapshot, workload};
use tests::python::{Verdict, is_python, judge};
use tests::rig::{require_programs, workspace};

pub fn script() -> PathBuf {
    workspace().join("tests/workloads/known.py")
}

/// Adds the arguments of `known.py` to a command that runs it.
pub fn arguments<'a>(
    command: &'a mut Command,
    truth: &Path,
    cases: &str,
) -> Result<&'a mut Command> {
    let library = workload("through", &["-O2", "-shared", "-fPIC"])?;
    Ok(command.arg(truth).arg(library).args(cases.split(' ')))
}

/// Runs `cases`, which begin with their seconds, and requires 99% of their samples to be exact.
fn check(snapshot: &mut Command, cases: &str) -> Result<(Folded, BTreeMap<String, Verdict>)> {
    let truth = tempfile::NamedTempFile::new()?;
    let profile = folded(arguments(snapshot, truth.path(), cases)?)?;
    let verdicts = judge(&profile, &fs::read_to_string(truth.path())?);
    let exact: u64 = verdicts.values().map(|verdict| verdict.exact).sum();
    let all: u64 = verdicts.values().map(|verdict| verdict.samples).sum();
    println!("{exact} of {all} samples are exact: {snapshot:?}");
    let faults = verdicts.values().flat_map(|verdict| &verdict.faults);
    let faults: Vec<_> = faults.take(4).collect();
    assert!(
        all > 100 && exact * 100 >= all * 99,
        "{exact} of {all}: {faults:#?}"
    );
    Ok((profile, verdicts))
}

/// The frames of `stack` that are Python's or among `natives`, without files.
fn outline(stack: &str, natives: &[&str]) -> String {
    let frames = stack
        .split(';')
        .filter(|frame| is_python(frame) || natives.contains(frame));
    let names = frames.filter_map(|frame| frame.split(" (").next());
    Vec::from_iter(names).join(" ")
}

pub fn check_all(python: &Path) -> Result<()> {
    let (profile, verdicts) = check(snapshot("--").arg(python).arg(script()), "0.15")?;
    assert_eq!(verdicts.len(), 16 + 100 - 1, "{:?}", verdicts.keys());
    for (case, verdict) in &verdicts {
        assert!(
            case.starts_with("reuse") || verdict.exact > 20,
            "{case}: {verdict:#?}"
        );
    }
    for (stack, _) in profile
        .stacks()
        .filter(|(stack, _)| stack.starts_with("reuse"))
    {
        let own = format!(";f{} (<{0}>:", &stack[5..8]);
        assert!(
            stack.contains(&own) || !stack.contains(";f1"),
            "an old name: {stack}"
        );
    }

    let natives = ["Py_BytesMain", "through", "into_kernel", "start"];
    for (case, expected) in [
        (
            "callback;",
            "Py_BytesMain <module> through_c through callback burn",
        ),
        ("foreign;", "start through threads.<locals>.foreign burn"),
        (
            "without_gil;",
            "Thread._bootstrap Thread._bootstrap_inner Thread.run threads.<locals>.without_gil burn into_kernel",
        ),
    ] {
        let is_placed = |stack: &str| outline(stack, &natives).starts_with(expected);
        let placed = profile.count(|stack| stack.starts_with(case) && is_placed(stack));
        let all = profile.count(|stack| stack.starts_with(case));
        assert!(
            placed * 100 >= all * 90,
            "{case} {placed} of {all}{profile}"
        );
    }
    let reaches_kernel = |stack: &str| stack.contains(";into_kernel;") && stack.ends_with("_[k]");
    assert!(profile.count(reaches_kernel) > 20, "{profile}");
    Ok(())
}

#[test]
fn trampolines_add_no_second_frame() -> Result<()> {
    let Some(python) = crate::newest() else {
        return Ok(());
    };
    let mut snapshot = snapshot("--");
    snapshot.arg(python).args(["-X", "perf", "-c"]).arg(format!(
        "import atexit, os, sys; atexit.register(os.remove, f'/tmp/perf-{{os.getpid()}}.map'); \
        exec(compile(open({0:?}).read(), {0:?}, 'exec'))",
        script()
    ));
    let (profile, _) = check(&mut snapshot, "0.4 methods")?;
    // One that has yet to call the interpreter is the only sign of its function.
    let is_double = |stack: &str| {
        let callers = stack.split(";burn (").next().unwrap_or_default();
        stack.contains(";burn (") && (callers.contains(";py::") || callers.contains("[anon]"))
    };
    assert_eq!(profile.count(is_double), 0, "{profile}");
    Ok(())
}

/// Only the container has the script, from which the oldest version's names are qualified.
#[test]
fn embedded_through_libpython_in_a_container() -> Result<()> {
    let Some(python) = crate::oldest().filter(|_| require_programs(&["unshare"])) else {
        return Ok(());
    };
    let folder = tempfile::tempdir()?;
    let line = r#"mount -t tmpfs none "$0" && cp "$1" "$0" && host=$2 lib=$3 python=$4 && shift 4 &&
        exec "$host" "$lib" "$python" "$0/known.py" "$@""#;
    let library = format!("../lib/libpython3.{}.so", xtask::python::MINORS.start());
    let mut snapshot = snapshot("-- unshare --mount --pid --fork --mount-proc sh -c");
    snapshot.arg(line).arg(folder.path()).arg(script());
    snapshot.arg(workload("through", &["-O2", "-s"])?);
    snapshot.arg(python.with_file_name(library)).arg(python);
    check(&mut snapshot, "0.15 methods threads forks").map(drop)
}
