//! Files that are not where, or what, they were.

use anyhow::Result;
use tests::host::{Running, folded, snapshot};
use tests::twins;

use crate::{attach, check, shell, with_twins};

#[test]
fn a_program_is_overwritten_in_place() -> Result<()> {
    check("./life overwrite 50 1000 ./a ./b", 0)
}

#[test]
fn a_library_is_overwritten_in_place() -> Result<()> {
    check("./life overwrite 50 1000 ./a.so ./b.so", 0)
}

#[test]
fn a_program_is_deleted_and_its_inode_used_again() -> Result<()> {
    check("./life recreate 50 1000 ./a ./b", 0)
}

#[test]
fn programs_run_from_memory() -> Result<()> {
    check("./life memfd 2 300000 ./a ./b", 50)
}

#[test]
fn one_running_program_is_deleted_and_another_replaced() -> Result<()> {
    with_twins(|folder| {
        let script = r#"
            ./a 300000 & a=$!
            until [ /proc/$a/exe -ef a ]; do :; done; kill -STOP $a
            ./b 300000 & b=$!
            until [ /proc/$b/exe -ef b ]; do :; done; kill -STOP $b
            cp a new; mv new b; rm a; sleep 0.1
            echo ready; read line; kill -CONT $a $b; wait"#;
        twins::check(&attach(Running::ready(&mut shell(folder, script))?)?, 90)
    })
}

#[test]
fn paths_with_spaces_and_bytes_that_are_not_text() -> Result<()> {
    with_twins(|folder| {
        let script = r#"
            odd=$(printf 'x y\377\nz'); mkdir "$odd"; mv a "$odd/$odd"; mv b "b (deleted)"; sleep 0.1
            ./life turns 100 2000 "./$odd/$odd" "./b (deleted)""#;
        let mut snapshot = snapshot("-- sh -ec");
        twins::check(&folded(snapshot.arg(script).current_dir(folder))?, 90)
    })
}
