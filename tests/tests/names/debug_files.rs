//! Names and rules that were stripped from a program and put elsewhere.

use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};
use tests::host::{folded, require_sampling, snapshot};

use crate::{name_at, open, shell};

/// Builds `full` with `flags`, splits it into `bin/named` and `named.debug`, and runs `script`.
/// Returns the name of its static function, with the folder as the root.
fn name_after(flags: &str, script: &str) -> Result<String> {
    let folder = shell(&format!(
        "mkdir bin; gcc -O2 -g {flags} $WORKLOADS/named.c -o full; gcc -O1 -g {flags} $WORKLOADS/named.c -o other
        objcopy --only-keep-debug full named.debug; strip full -o bin/named
        link() {{ objcopy --add-gnu-debuglink=named.debug bin/named; }}
        put() {{ mkdir -p $(dirname $2); cp $1 $2; }}
        by_id=usr/lib/debug/.build-id/$(readelf -n full | sed -n 's,.*Build ID: \\(..\\),\\1/,p').debug
        {script}"
    ))?;
    let full = std::fs::read(folder.path().join("full"))?;
    let full = object::File::parse(&full[..])?;
    let address = full.symbol_by_name("outer").context("no symbol")?.address();
    let image = open(Some(folder.path()), Path::new("/bin/named"));
    Ok(name_at(&image, address + 1))
}

#[test]
fn a_debug_file_is_found_in_each_place() -> Result<()> {
    for (flags, script) in [
        ("", "put named.debug $by_id"),
        ("-no-pie", "link; put named.debug bin/named.debug"),
        ("", "link; put named.debug bin/.debug/named.debug"),
        (
            "-Wl,--build-id=none",
            "link; put named.debug usr/lib/debug/bin/named.debug",
        ),
        (
            "",
            "objcopy -S --keep-symbol=outer named.debug mini; xz mini; objcopy --add-section .gnu_debugdata=mini.xz bin/named",
        ),
    ] {
        assert_eq!(name_after(flags, script)?, "outer", "{script}");
    }
    Ok(())
}

#[test]
fn that_of_another_build_is_not_used() -> Result<()> {
    for (flags, script) in [
        ("", "put other $by_id"),
        ("", "link; put other bin/named.debug"),
        ("-Wl,--build-id=none", "link; put other bin/named.debug"),
    ] {
        let name = name_after(flags, script)?;
        assert!(name.starts_with("named+0x"), "{script}: {name}");
    }
    Ok(())
}

#[test]
fn unwind_rules_come_from_a_debug_file_too() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let folder = shell(
        "gcc -O2 -g -gz -fno-asynchronous-unwind-tables $WORKLOADS/named.c -o named
        objcopy --only-keep-debug named named.debug; objcopy -S --add-gnu-debuglink=named.debug named",
    )?;
    let profile = folded(snapshot("--").arg(folder.path().join("named")))?;
    let whole =
        profile.count(|stack| stack.starts_with("named;_start;") && stack.contains(";main;outer"));
    assert!(whole > 0 && whole == profile.with("outer"), "{profile}");
    Ok(())
}
