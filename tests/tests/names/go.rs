//! Go programs, by whichever release is first on `PATH`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use object::{Object, ObjectSymbol};
use tests::folded::Folded;
use tests::host::{compile, folded, require_sampling, snapshot};
use tests::rig::{cache, output, require_programs};

use crate::{name_at, open};

fn build(file: &str, arch: &str, flags: &[&str]) -> Result<PathBuf> {
    let version = output(Command::new("go").arg("version"))?;
    let build_cache = cache("go")?;
    compile(file, |source, program| {
        let mut go = Command::new("go");
        // The version is there so that each release has a program of its own.
        go.env("GOCACHE", &build_cache).env("RELEASE", &version);
        go.env("CGO_ENABLED", if arch.is_empty() { "1" } else { "0" });
        go.env("CC", "gcc").env("GOARCH", arch);
        go.arg("build").args(flags);
        go.arg("-o").arg(program).arg(source);
        go
    })
}

/// Requires samples in `function`, and that each has one of `paths` from the root to it.
#[track_caller]
fn assert_paths(profile: &Folded, function: &str, paths: &[&str]) {
    let mut samples = 0;
    for (stack, count) in profile.stacks() {
        let frames: Vec<_> = stack.split(';').skip(1).collect();
        if let Some(depth) = frames.iter().position(|frame| *frame == function)
            && frames[0] != "[truncated]"
        {
            assert!(paths.contains(&&*frames[..depth].join(";")), "{stack}");
            samples += count;
        }
    }
    assert!(samples > 0, "no sample in {function}:{profile}");
}

#[test]
fn stacks_are_exact() -> Result<()> {
    if !require_sampling() || !require_programs(&["go"]) {
        return Ok(());
    }
    for mode in ["-buildmode=exe", "-buildmode=pie"] {
        let program = build("calls.go", "", &[mode, "-ldflags=-s -w"])?;
        let profile = folded(snapshot("--").arg(program))?;
        let main = "runtime.goexit;runtime.main;main.main";
        let under = |path: &str| format!("{main};{path}");
        let (direct, large) = (under("main.calls"), under("main.calls;main.large"));
        let framed = [&direct, &large].map(|path| format!("{path};main.framed"));
        assert_paths(&profile, "main.calls", &[main]);
        assert_paths(&profile, "main.large", &[&direct]);
        assert_paths(&profile, "main.framed", &[&direct, &large]);
        assert_paths(&profile, "main.leaf", &[&framed[0], &framed[1]]);
        assert_paths(&profile, "crypto/sha256.Sum256", &[&under("main.hashes")]);
        assert_paths(&profile, "main.clocks", &[main]);
        assert_paths(&profile, "runtime.gosched_m", &["runtime.mcall"]);

        let whole = |part| profile.count(|stack| stack.contains(part) && !stack.contains("[trunc"));
        assert!(
            whole("main.hashes") > 0 && whole("main.clocks;time.Now;") > 0,
            "{profile}"
        );
        assert_eq!(
            profile.count(|stack| stack.contains("sha256.block") && !stack.contains("main.hashes")),
            0,
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn a_callback_from_c_has_its_callers() -> Result<()> {
    if !require_sampling() || !require_programs(&["go"]) {
        return Ok(());
    }
    let program = build("callback.go", "", &["-buildmode=pie", "-ldflags=-s -w"])?;
    let profile = folded(snapshot("--").arg(program))?;
    let right = profile.count(|stack| {
        let root = stack.split(';').nth(1);
        // Before Go 1.21 nothing leads back from C to the goroutine.
        (root == Some("runtime.asmcgocall") || stack.contains("runtime.main;main.main;"))
            && stack.contains("runtime.asmcgocall;callback+0x")
            && stack.contains("crosscall2;runtime.cgocallback;")
            && stack.contains("main.spin")
    });
    let cut = profile.count(|stack| stack.contains("main.spin") && stack.contains("[truncated]"));
    assert!(
        right > cut && right + cut == profile.with("main.spin"),
        "{profile}"
    );
    Ok(())
}

#[test]
fn names_equal_the_symbols_that_were_stripped() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    for arch in ["amd64", "arm64", "386"] {
        let full = std::fs::read(build("calls.go", arch, &["-ldflags=-w"])?)?;
        let stripped = open(None, &build("calls.go", arch, &["-ldflags=-s -w"])?);
        let mut checked = 0;
        for symbol in object::File::parse(&full[..])?.symbols() {
            let name = symbol.name()?.trim_end_matches(".abi0");
            // The two tables spell type arguments and generated functions differently.
            let is_plain = !name.contains(['[', '·', ':']) && !name.starts_with("type.");
            if symbol.kind() == object::SymbolKind::Text
                && symbol.size() != 0
                && is_plain
                && !name.starts_with("go.")
            {
                assert_eq!(name_at(&stripped, symbol.address()), name, "on {arch}");
                checked += 1;
            }
        }
        assert!(checked > 1000, "{checked} on {arch}");
    }
    Ok(())
}
