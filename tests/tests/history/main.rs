//! The history of a running agent, through the command line, HTTP and the web page.

mod browser;
mod page;
mod running;
mod stored;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tests::host::{Running, Server, command, wait_until, workload};
use tests::rig::{cache, output};

/// The function of `markup.c`, and then it and its process as the agent shows them.
const FUNCTION: &str = "<img src=x onerror=\"document.title='ran'\">;\n</title>&amp;";
const SHOWN_FUNCTION: &str = r#"<img src=x onerror="document.title='ran'">;\n</title>&amp;"#;
const SHOWN_COMM: &str = r#"<b>"a';\n&</b>"#;

/// What `snapshot` printed.
struct Printed {
    succeeded: bool,
    out: Vec<u8>,
    log: String,
}

impl Printed {
    fn text(self) -> String {
        assert!(self.succeeded, "{}", self.log);
        String::from_utf8(self.out).expect("it is text")
    }
}

fn snapshot(state_dir: &Path, arguments: &str) -> Result<Printed> {
    let mut snapshot = command(&format!("snapshot {arguments}"));
    let ended = (snapshot.env("TZ", "UTC").arg("--state-dir").arg(state_dir)).output()?;
    Ok(Printed {
        succeeded: ended.status.success(),
        out: ended.stdout,
        log: String::from_utf8(ended.stderr)?,
    })
}

/// Starts `markup.c`, and an agent that has sampled it.
fn markup_and_agent(folder: &Path, arguments: &str) -> Result<(Running, Server)> {
    let program = folder.join("markup");
    let mut objcopy = Command::new("objcopy");
    objcopy.arg(format!(
        "--redefine-sym=renamed={}",
        FUNCTION.replace('=', "\u{1}")
    ));
    output(objcopy.arg(workload("markup", &["-O1"])?).arg(&program))?;
    // objcopy takes one equals sign only.
    let mut bytes = std::fs::read(&program)?;
    let at = memchr::memmem::find(&bytes, b"<img src").expect("the symbol is there");
    bytes[at..][..FUNCTION.len()].copy_from_slice(FUNCTION.as_bytes());
    std::fs::write(&program, bytes)?;

    let markup = Running::ready(&mut Command::new(program))?;
    let agent = Server::agent(&format!("--trace off --pid {} {arguments}", markup.pid()))?;
    wait_until("the agent has samples", || {
        let folded = agent.get("/api/profile?since=5s&format=folded")?;
        Ok(folded.contains("main;<img"))
    })?;
    Ok((markup, agent))
}

/// What Google's pprof prints.
fn pprof(folder: &Path, arguments: &[&str]) -> Result<String> {
    let mut pprof = Command::new("go");
    pprof
        .env("GOCACHE", cache("go")?)
        .env("PPROF_TMPDIR", folder);
    output(
        pprof
            .current_dir(folder)
            .args(["tool", "pprof", "-symbolize=none"])
            .args(arguments),
    )
}
