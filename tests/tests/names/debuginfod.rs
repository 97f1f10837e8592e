//! Downloads, from a mock server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;

use anyhow::Result;
use tempfile::TempDir;
use tests::host::{Running, Server, command, folded, require_sampling, snapshot, wait_until};

use crate::shell;

/// A stripped program, and a server that has `file` as its debug file. Without one, it never answers.
struct Mock {
    folder: TempDir,
    url: String,
    build_id: String,
    requests: mpsc::Receiver<String>,
}

impl Mock {
    fn new(file: Option<&str>) -> Result<Self> {
        let folder = shell(
            "gcc -O2 -g $WORKLOADS/named.c -o full; gcc -O1 $WORKLOADS/named.c -o other; strip full -o named
            objcopy --only-keep-debug full debug; readelf -n full | sed -n 's/.*Build ID: //p' > id",
        )?;
        let build_id = std::fs::read_to_string(folder.path().join("id"))?
            .trim()
            .to_owned();
        let body = file
            .map(|file| std::fs::read(folder.path().join(file)))
            .transpose()?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (url, (log, requests)) = (
            format!("http://{}/", listener.local_addr()?),
            mpsc::channel(),
        );
        let wanted = format!("GET /buildid/{build_id}/debuginfo ");
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request: String = lines.take_while(|line| !line.is_empty()).collect();
                let is_wanted = request.starts_with(&wanted);
                let _ = log.send(request);
                let Some(body) = &body else {
                    unanswered.push(stream);
                    continue;
                };
                let (status, body) = if is_wanted {
                    ("200 OK", &body[..])
                } else {
                    ("404 Not Found", &[][..])
                };
                let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
                let _ = stream.write_all(&[head.as_bytes(), body].concat());
            }
        });
        Ok(Self {
            folder,
            url,
            build_id,
            requests,
        })
    }

    fn serve<'a>(&self, agent: &'a mut Command) -> &'a mut Command {
        agent
            .current_dir(&self.folder)
            .env("NO_PROXY", "127.0.0.1")
            .env("DEBUGINFOD_URLS", &self.url);
        agent.env("DEBUGINFOD_CACHE_PATH", self.folder.path().join("cache"))
    }

    fn is_cached(&self) -> bool {
        let path = format!("cache/{}/debuginfo", self.build_id);
        self.folder.path().join(path).exists()
    }
}

#[test]
fn a_snapshot_is_named_and_the_next_uses_the_cache() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let mock = Mock::new(Some("debug"))?;
    for (flags, path, downloads) in [
        ("", ";main;outer", 1),
        ("--inline", ";main;outer;middle;inner", 0),
    ] {
        let profile = folded(mock.serve(snapshot(flags).args(["--", "./named"])))?;
        assert!(profile.with(path) > 0 && mock.is_cached(), "{profile}");
        let requests = mock.requests.try_iter();
        assert_eq!(
            requests
                .filter(|request| request.contains(&mock.build_id))
                .count(),
            downloads
        );
    }
    Ok(())
}

#[test]
fn a_bad_server_costs_only_the_names() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    for (file, limit, cause) in [
        (Some("other"), ("DEBUGINFOD_MAXTIME", "60"), "build ID"),
        (
            Some("debug"),
            ("DEBUGINFOD_MAXSIZE", "1000"),
            "larger than DEBUGINFOD_MAXSIZE",
        ),
        (None, ("DEBUGINFOD_TIMEOUT", "1"), "timeout"),
    ] {
        let mock = Mock::new(file)?;
        let ended = mock.serve(snapshot("-- ./named").envs([limit])).output()?;
        let [profile, log] =
            [&ended.stdout, &ended.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(
            ended.status.success() && log.matches(cause).count() == 1,
            "{log}"
        );
        assert!(
            profile.contains("named+0x") && !mock.is_cached(),
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn a_running_agent_uses_a_file_once_it_is_there() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let mock = Mock::new(Some("debug"))?;
    let program = Running::start(Command::new(mock.folder.path().join("named")).arg("100000"))?;
    let mut run = command(&format!("run --trace off --pid {}", program.pid()));
    let agent = Server::start(mock.serve(&mut run))?;
    wait_until("the function has its name", || {
        Ok(agent.get("/metrics")?.contains("\"outer\""))
    })
}
