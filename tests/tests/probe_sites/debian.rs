//! The functions of real programs and libraries.
//!
//! A sample of each file is checked, or with `PROFILER_ALL_FUNCTIONS` set all of it. `--nocapture`
//! shows the shares that are refused.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use profiler_agent::probe::Role;
use tests::rig::{require, require_programs};

use crate::listing::{Listing, is};
use crate::{LIBC, LIBSTDCXX, find, go_program, rust_program};

const SAMPLE: usize = 150;

fn check(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let tools = ["objdump", "aarch64-linux-gnu-objdump"];
    if !require(path.exists(), &path.to_string_lossy()) || !require_programs(&tools) {
        return Ok(());
    }
    let listing = Listing::of(path)?;
    // The symbols of Go's generated functions are spelt as no rule is.
    let is_entry = |name: &&String| !name.contains(".cold") && !name.starts_with("type.");
    let mut names: Vec<_> = listing.functions.keys().filter(is_entry).collect();
    if std::env::var_os("PROFILER_ALL_FUNCTIONS").is_none() {
        fastrand::Rng::with_seed(6).shuffle(&mut names);
        names.truncate(SAMPLE);
        // On arm64 the linker has moved an instruction of the first. The second has two FDEs.
        let is_odd =
            |name: &&String| name.starts_with("strcasestr@") || name.starts_with("setcontext@");
        names.extend(listing.functions.keys().filter(is_odd));
    }
    let mut outcomes = BTreeMap::<&str, usize>::new();
    for &name in &names {
        let returns = listing.returns(&[name]);
        let outcome = match find(&listing.image, name) {
            Ok(found) => {
                listing.check(name, &found);
                let places = |role| listing.places(&found, role);
                let own = listing.functions[name].clone();
                let is_wrapper = listing.functions.contains_key(&format!("{name}.abi0"));
                assert!(
                    places(Role::Entry).iter().any(|entry| own.contains(entry)) || is_wrapper,
                    "{name} has no entry"
                );
                if !places(Role::AfterCall).is_empty() {
                    "at callers"
                } else {
                    let found_returns = places(Role::Return);
                    let missed = returns.iter().find(|one| !found_returns.contains(one));
                    assert!(
                        missed.is_none() || is_wrapper,
                        "{name} also returns at {missed:x?}"
                    );
                    match found.tail_calls.is_empty() {
                        true => "at returns",
                        false => "with a tail call",
                    }
                }
            }
            Err(error) => {
                let error = format!("{error:#}");
                let reasons = ["IFUNC", "never returns", "Go assembly"];
                let reason = reasons.into_iter().find(|reason| error.contains(reason));
                if reason == Some("never returns") {
                    // A return may be left behind a trap.
                    let code = listing.code.range(listing.functions[name].clone());
                    let traps = ["ud2", "hlt", "int3", "brk", "udf", ".inst"];
                    let is_dead = code.into_iter().any(|(_, text)| is(text, &traps));
                    assert!(returns.is_empty() || is_dead, "{error}");
                } else if reason.is_none() {
                    println!("{error}");
                }
                reason.unwrap_or("refused")
            }
        };
        *outcomes.entry(outcome).or_default() += 1;
    }
    println!(
        "{}, {} functions: {outcomes:?}",
        path.display(),
        names.len()
    );
    assert!(outcomes["at returns"] > names.len() / 2, "{outcomes:?}");
    assert_eq!(outcomes.get("refused"), None);
    Ok(())
}

#[test]
fn libc() -> Result<()> {
    check(LIBC)
}

#[test]
fn arm64_libc() -> Result<()> {
    check("/usr/aarch64-linux-gnu/lib/libc.so.6")
}

#[test]
fn libstdcxx() -> Result<()> {
    check(LIBSTDCXX)
}

#[test]
fn redis() -> Result<()> {
    // redis-server is a link to it.
    check("/usr/bin/redis-check-rdb")
}

#[test]
fn rust() -> Result<()> {
    check(rust_program()?)
}

#[test]
fn go() -> Result<()> {
    if require_programs(&["go"]) {
        check(go_program("amd64", "-w")?)?;
        check(go_program("arm64", "-w")?)?;
    }
    Ok(())
}
