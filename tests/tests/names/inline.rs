//! `--inline`.

use std::process::Command;

use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};
use tests::host::{folded, require_sampling, snapshot};
use tests::rig::output;

use crate::{open, shell};

#[test]
fn functions_and_lines_equal_those_of_addr2line() -> Result<()> {
    for flags in ["-gdwarf-4 -no-pie", "-gdwarf-5 -gz"] {
        let folder = shell(&format!(
            "gcc -O2 {flags} $WORKLOADS/named.c -o full; objcopy --only-keep-debug full named.debug
            objcopy -S --add-gnu-debuglink=named.debug full named"
        ))?;
        let full = folder.path().join("full");
        let bytes = std::fs::read(&full)?;
        let file = object::File::parse(&bytes[..])?;
        let outer = file.symbol_by_name("outer").context("no symbol")?;
        let image = open(None, &folder.path().join("named"));
        let mut deepest = 0;
        for address in outer.address()..outer.address() + outer.size() {
            let offset = image.elf().and_then(|elf| elf.offset(address));
            let lines = image
                .source_lines(offset.as_slice())
                .context("no DWARF")?
                .concat();
            let ours = lines.iter().map(|line| {
                let [function, file] =
                    [&line.function, &line.file].map(|text| text.as_deref().unwrap_or("??"));
                format!("{function}\n{file}:{}", line.line)
            });
            let theirs = output(
                Command::new("addr2line")
                    .arg("-fie")
                    .arg(&full)
                    .arg(format!("{address:x}")),
            )?;
            let theirs: Vec<_> = theirs
                .lines()
                .filter_map(|line| line.split(" (discriminator").next())
                .collect();
            assert_eq!(
                ours.collect::<Vec<_>>().join("\n"),
                theirs.join("\n"),
                "{flags}"
            );
            deepest = lines.len().max(deepest);
        }
        assert_eq!(deepest, 3);
    }
    Ok(())
}

#[test]
fn inlined_functions_are_frames_even_if_the_program_ended_long_before() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let folder = shell("gcc -O2 -g $WORKLOADS/named.c -o named")?;
    // The agent closes a file a few seconds after its last process has gone.
    let profile = folded(
        snapshot("--inline -- sh -c")
            .arg("./named; sleep 6")
            .current_dir(&folder),
    )?;
    let inner = profile.with(";main;outer;middle;inner");
    assert!(inner > 0 && inner == profile.with("inner"), "{profile}");
    Ok(())
}
