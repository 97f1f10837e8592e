//! Where `decode` looks for a program that has changed since it was recorded.

use std::path::Path;

use anyhow::Result;
use tests::host::command;
use tests::rig::{output, require_programs};

use crate::{shell, with_twins};

const RECORD: &str = "perf record -q -o perf.data -e cpu-clock:u --no-bpf-event";

/// The profile and the warnings, for a user whose home is `folder/home`.
fn decode(folder: &Path, home: &str, flags: &str) -> Result<String> {
    let mut decode = command(&format!("decode -f folded perf.data {flags}"));
    let decode = decode.env("HOME", folder.join(home)).current_dir(folder);
    let decoded = decode.env_remove("PERF_BUILDID_DIR").output()?;
    assert!(decoded.status.success(), "{decoded:?}");
    Ok(String::from_utf8(
        [decoded.stdout, decoded.stderr].concat(),
    )?)
}

#[track_caller]
fn assert_has(text: String, part: &str) {
    assert!(text.contains(part) && !text.contains("b_"), "{text}");
}

#[test]
fn the_first_candidate_with_the_build_id_is_taken() -> Result<()> {
    with_twins(|folder| {
        if !require_programs(&["perf"]) {
            return Ok(());
        }
        let run = |script: &str| output(shell(folder, script).env("HOME", folder.join("home")));
        run(&format!(
            r#"mkdir -p home "other$PWD"; cp b "other$PWD/a"; {RECORD} ./a 100000"#
        ))?;
        assert_has(decode(folder, "nowhere", "--symfs other")?, "a_inner");
        run("rm a; cp b a")?;
        assert_has(decode(folder, "nowhere", "")?, "another build");
        assert_has(decode(folder, "home", "--symfs other")?, "a_inner");
        run(r#"for copy in $(find home -name elf); do rm "$copy"; cp b "$copy"; done"#)?;
        assert_has(decode(folder, "home", "")?, "another build");
        Ok(())
    })
}

#[test]
fn without_a_build_id_the_inode_decides() -> Result<()> {
    with_twins(|folder| {
        if !require_programs(&["perf"]) {
            return Ok(());
        }
        let run = |script: &str| output(&mut shell(folder, script));
        run(&format!(
            "{RECORD} --no-buildid --no-buildid-cache ./a 100000"
        ))?;
        assert_has(decode(folder, "nowhere", "")?, "a_inner");
        run("cp a old; rm a; cp old a")?;
        assert_has(decode(folder, "nowhere", "")?, "another inode");
        assert_has(decode(folder, "nowhere", "--symfs /")?, "a_inner");
        Ok(())
    })
}
