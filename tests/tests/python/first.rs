//! What a process does before the agent has had a sample of it.

use std::process::Command;

use anyhow::Result;
use tests::host::{Running, folded, snapshot, wait_until};

/// The sleep is most likely the first record in the interpreter, and never ends.
#[test]
fn the_first_wait_of_a_command() -> Result<()> {
    for python in [crate::oldest(), crate::newest()].into_iter().flatten() {
        // A busy machine may take all of one attempt to start it.
        wait_until("the wait has Python's frames", || {
            let mut snapshot = snapshot("--off-cpu --duration 700ms --");
            snapshot.arg(&python).args(["-S", "-c"]);
            let profile = folded(snapshot.arg("import time\ndef nap(): time.sleep(99)\nnap()"))?;
            let named = profile.with(";nap (<string>:2);");
            Ok(named * 2 > profile.with(";[blocked"))
        })?;
    }
    Ok(())
}

/// With two filters, no process is known ahead. The short waits end too soon for the agent, and
/// the long ones begin before it.
#[test]
fn waits_that_began_before_their_process_was_known() -> Result<()> {
    const THREADS: &str = "import threading, time
def short(): time.sleep(0.0002)
def long(): time.sleep(0.4)
def work():
    start.wait()
    while True:
        short()
        long()
start = threading.Barrier(4)
for _ in range(4): threading.Thread(target=work).start()
print(flush=True)";
    for python in [crate::oldest(), crate::debian()].into_iter().flatten() {
        let target = Running::ready(Command::new(python).args(["-c", THREADS]))?;
        let flags = format!(
            "--off-cpu --duration 1s --comm python3 --pid {}",
            target.pid()
        );
        wait_until("every long wait has its frames", || {
            let profile = folded(&mut snapshot(&flags))?;
            let blocked = profile.with(";[blocked");
            let long = profile.with(";long (<string>:3);");
            Ok(blocked > 1000 && long * 100 > blocked * 95)
        })?;
    }
    Ok(())
}

#[test]
fn the_first_records_of_a_named_process() -> Result<()> {
    let Some(python) = crate::debian() else {
        return Ok(());
    };
    const NAPS: &str = "import time\nprint(flush=True)\nwhile True: time.sleep(0.1)";
    let target = Running::ready(Command::new(python).args(["-c", NAPS]))?;
    // One of its waits may begin in the moment between the start and the look at it.
    wait_until("no record comes too early", || {
        let flags = "snapshot --trace off -f summary --off-cpu --duration 300ms --pid";
        let mut snapshot = tests::host::command(&format!("{flags} {}", target.pid()));
        let summary: serde_json::Value = serde_json::from_str(&tests::rig::output(&mut snapshot)?)?;
        let outcomes = &summary["interpreted_by_outcome"];
        Ok(outcomes["new_process"] == 0 && outcomes["named"] != 0)
    })
}
