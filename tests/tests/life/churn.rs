//! Processes and mappings that come and go.

use std::process::Stdio;

use anyhow::Result;
use tests::folded::Folded;
use tests::host::{Running, folded, snapshot};
use tests::twins;

use crate::{attach, check, shell, with_twins};

#[test]
fn processes_that_live_20_ms() -> Result<()> {
    check("./life turns 16 20000 ./a ./b", 95)
}

#[test]
fn processes_as_fast_as_they_can_be_started() -> Result<()> {
    check("./life turns 1200 100 ./a ./b", 90)
}

#[test]
fn exec_in_a_loop() -> Result<()> {
    check("./a 700 400 ./b", 90)
}

#[test]
fn fork_without_exec() -> Result<()> {
    check("./life fork 400 700 ./a.so ./b.so", 90)
}

#[test]
fn libraries_that_take_turns_at_one_address() -> Result<()> {
    check("./life turns 100 4000 ./a.so ./b.so", 5)
}

/// The first samples are of a library that no record told of, and `/proc` shows a later one.
#[test]
fn attaching_amid_swaps() -> Result<()> {
    with_twins(|folder| {
        for busy in [
            "exec ./life busy 9999999 2000 ./a.so ./b.so",
            "echo; exec ./a 2000 9999999 ./b",
        ] {
            let (workload, mut all) = (Running::ready(&mut shell(folder, busy))?, String::new());
            for _ in 0..6 {
                let flags = format!("--duration 150ms --pid {}", workload.pid());
                all += &folded(&mut snapshot(&flags))?.0;
            }
            twins::check(&Folded(all), 0)?;
        }
        Ok(())
    })
}

#[test]
fn the_main_thread_has_exited() -> Result<()> {
    with_twins(|folder| {
        let script = "exec ./life leaderless 2 100000 ./a.so ./b.so";
        twins::check(&attach(Running::ready(&mut shell(folder, script))?)?, 90)
    })
}

/// The second twin starts after the agent has swept several times.
#[test]
fn the_main_thread_exits_while_it_is_sampled() -> Result<()> {
    with_twins(|folder| {
        let script = "(sleep 2.5; echo) | ./life leaderless 2 100000 ./a.so ./b.so > /dev/null";
        let mut snapshot = snapshot("-- sh -c");
        twins::check(&folded(snapshot.arg(script).current_dir(folder))?, 90)
    })
}

/// The agent is in the namespace too, so that the ID is the same to it.
#[test]
fn one_id_for_every_process_and_thread() -> Result<()> {
    with_twins(|folder| {
        for (pair, percent) in [("./a ./b", 90), ("./a.so ./b", 0)] {
            let agent = snapshot(&format!("-- ./life reuse 160 2500 {pair}"));
            let mut unshare = shell(folder, r#"exec unshare --pid --fork --mount-proc "$@""#);
            unshare.arg("sh").arg(agent.get_program());
            unshare.args(agent.get_args()).stdin(Stdio::null());
            twins::check(&folded(&mut unshare)?, percent)?;
        }
        Ok(())
    })
}
