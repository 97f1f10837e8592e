//! Who may ask the agent what.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use profiler_agent::state::Client;
use tests::host::{Server, command, http_get, require_sampling, wait_until};
use tests::rig::{output, require_programs};

use crate::{certificate, refusal, reload, sleeper, twin, write};

const PROFILE: &str = "/debug/pprof/profile?seconds=1";
const PROTECTED: [&str; 9] = [
    PROFILE,
    "/api/profile?since=1m",
    "/api/flame?since=1m",
    "/api/cpu?since=1m",
    "/api/captures",
    "/api/captures/1.data",
    "/snapshot/trace",
    "/metrics/../token",
    "/page/../api/captures",
];

fn bearer(token: &str) -> String {
    format!("Authorization: Bearer {token}\r\n")
}

#[test]
fn without_the_token_and_as_another_user_nothing_can_be_had() -> Result<()> {
    if !require_sampling() || !require_programs(&["curl"]) {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, twin('a')?);
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    let state = folder.path().join("state");
    let agent =
        Server::start(command(&format!("run --pid {} --state-dir", target.pid())).arg(&state))?;
    wait_until("it has samples", || Ok(agent.scrape()?.mentions("a_inner")))?;

    let token = agent.token()?;
    let wrong = [
        String::new(),
        bearer(""),
        bearer(&token[..63]),
        bearer(&format!("{token}0")),
        bearer(&"0".repeat(64)),
        "Authorization: Basic Og==\r\n".to_owned(),
        format!("Authorization: Digest {token}\r\n"),
    ];
    for (path, header) in PROTECTED
        .iter()
        .flat_map(|path| wrong.iter().map(move |header| (path, header)))
    {
        assert_eq!(
            http_get(&agent.address, path, header)?.status,
            401,
            "{path} {header}"
        );
    }
    let refused = agent
        .scrape()?
        .sum("http_requests_refused_total", "unauthorized");
    assert_eq!(refused as usize, PROTECTED.len() * wrong.len());
    // What is for the socket is not on TCP even with the token.
    let lending = http_get(&agent.address, "/snapshot/trace", &bearer(&token))?;
    assert_eq!(lending.status, 404);

    let maps = fs::read_to_string(format!("/proc/{}/maps", target.pid()))?;
    for path in ["/metrics", "/healthz", "/readyz", "/"] {
        let text = String::from_utf8(http_get(&agent.address, path, "")?.success()?)?;
        // Without the digits that differ within a small mapping.
        let mut places = maps.lines().filter_map(|line| line.split_once('-'));
        assert!(
            places.all(|(start, _)| !text.contains(&start[..start.len() - 4])),
            "{text}"
        );
        assert!(
            !text.contains("600000000\"") && !text.contains(&token),
            "{text}"
        );
    }

    let socket = state.join("agent.sock");
    let url = format!("http://localhost{PROFILE}");
    let attempts = || {
        let (mut list, mut read, mut ask) = (
            Command::new("ls"),
            Command::new("cat"),
            Command::new("curl"),
        );
        list.arg(&state);
        read.arg(state.join("token"));
        ask.args(["-sf", "--noproxy", "*", &url, "--unix-socket"])
            .arg(&socket);
        [list, read, ask]
    };
    for (mut owner, mut other) in attempts().into_iter().zip(attempts()) {
        assert!(owner.output()?.status.success(), "{owner:?}");
        let ended = other.uid(4321).gid(4321).output()?;
        assert!(
            !ended.status.success() && ended.stdout.is_empty(),
            "{other:?}"
        );
    }
    Ok(())
}

#[test]
fn pprof_sends_the_token_in_its_url_and_leaves_an_audit_line() -> Result<()> {
    if !require_sampling() || !require_programs(&["go"]) {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, twin('a')?);
    let mut run = command(&format!("run --frequency 997 --pid {}", target.pid()));
    let agent = Server::start(run.env("PROFILER_LOG", "profiler_agent=info"))?;
    let url = format!("http://any:{}@{}{PROFILE}", agent.token()?, agent.address);
    let mut pprof = Command::new("go");
    pprof.args(["tool", "pprof", "-top", "-symbolize=none", &url]);
    let top = output(pprof.env("PPROF_TMPDIR", folder.path()))?;
    assert!(top.contains("a_inner"), "{top}");

    let log = agent.log()?;
    let audited = format!("request=\"GET {PROFILE}\" status=200");
    let line = log.lines().find(|line| line.contains(&audited));
    assert!(
        line.is_some_and(|line| line.contains("msg=audit action=request peer=127.0.0.1:")),
        "{log}"
    );
    assert!(!log.contains(&agent.token()?), "{log}");
    Ok(())
}

#[test]
fn slow_requests_lock_out_neither_scrapes_nor_the_command_line() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let target = sleeper()?;
    let agent = Server::agent(&format!("--pid {}", target.pid()))?;
    let send = |request: &str| -> Result<TcpStream> {
        let mut connection = TcpStream::connect(&agent.address)?;
        connection.write_all(request.as_bytes())?;
        Ok(connection)
    };
    let header = bearer(&agent.token()?);
    let long = format!("GET /debug/pprof/profile?seconds=300 HTTP/1.1\r\n{header}\r\n");
    let slow = (0..17).map(|_| send(&long)).collect::<Result<Vec<_>>>()?;
    let busy = || Ok(agent.scrape()?.sum("http_requests_refused_total", "busy") == 1.0);
    wait_until("the last is refused", busy)?;
    let _unfinished = (0..100)
        .map(|_| send("GET /met"))
        .collect::<Result<Vec<_>>>()?;

    assert!(busy()?);
    assert_eq!(http_get(&agent.address, PROFILE, &header)?.status, 429);
    let client = Client::connect(&agent.state_dir)?.expect("it listens");
    client.get("/api/captures")?;
    assert!(!agent.log()?.contains("abandoned"));
    drop(slow);
    wait_until("they are over", || {
        Ok(agent.log()?.matches("status=abandoned").count() == 16)
    })?;
    agent.get("/api/captures")?;

    let large = format!("GET /metrics HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(40_000));
    let with_body = "GET /metrics HTTP/1.1\r\nContent-Length: 9999999\r\n\r\n";
    for (request, status) in [(&*large, b"HTTP/1.1 431"), (with_body, b"HTTP/1.1 413")] {
        let mut answer = [0; 12];
        send(request)?.read_exact(&mut answer)?;
        assert_eq!(&answer, status);
    }
    Ok(())
}

#[test]
fn a_reload_rotates_the_certificate_and_the_token() -> Result<()> {
    if !require_sampling() || !require_programs(&["curl", "openssl"]) {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, sleeper()?);
    let path = |name: &str| folder.path().join(name);
    let flags = "--tls-cert now.crt --tls-key now.key --token-file token --protect-metrics";
    let run = || {
        let mut run = command(&format!("run --pid {} {flags}", target.pid()));
        run.current_dir(&folder);
        run
    };
    let (old, new) = ("old-0123456789abcdef", "new-0123456789abcdef");
    certificate(folder.path(), "now")?;
    fs::copy(path("now.crt"), path("old.crt"))?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    for (token, mode, cause) in [
        (old, 0o644, "every user can read it"),
        ("short", 0o600, "one word of 16"),
    ] {
        write(&path("token"), token, mode)?;
        let error = refusal(run().arg("--check"))?;
        assert!(error.contains(cause), "{error}");
    }
    write(&path("token"), old, 0o600)?;
    let agent = Server::start(&mut run())?;
    let status = |trusted: &str, token: &str, page: &str| -> Result<String> {
        let mut curl = Command::new("curl");
        curl.args([
            "-so",
            "/dev/null",
            "-w",
            "%{http_code}",
            "--noproxy",
            "*",
            "--oauth2-bearer",
            token,
        ]);
        curl.arg("--cacert")
            .arg(path(trusted))
            .arg(format!("https://{}{page}", agent.address));
        Ok(String::from_utf8(curl.output()?.stdout)?)
    };
    assert_eq!(status("old.crt", old, "/metrics")?, "200");
    assert_eq!(status("old.crt", new, "/metrics")?, "401");
    assert_eq!(status("old.crt", new, "/healthz")?, "200");
    assert!(http_get(&agent.address, "/healthz", "").is_err());

    // Half a rotation is refused whole.
    certificate(folder.path(), "new")?;
    write(&path("token"), new, 0o600)?;
    fs::copy(path("new.crt"), path("now.crt"))?;
    assert!(reload(&agent)?.contains("does not go with"));
    assert_eq!(status("old.crt", old, "/metrics")?, "200");

    fs::copy(path("new.key"), path("now.key"))?;
    assert!(reload(&agent)?.contains("reloaded"));
    assert_eq!(status("new.crt", new, "/metrics")?, "200");
    assert_eq!(status("new.crt", old, "/metrics")?, "401");
    assert_eq!(status("old.crt", new, "/metrics")?, "000");
    Ok(())
}
