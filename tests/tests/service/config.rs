//! The configuration file, through `run --check`.

use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use tests::host::{Server, command, require_sampling};
use tests::rig::{output, workspace};

use crate::{refusal, sleeper, write};

fn check(folder: &TempDir, contents: impl AsRef<[u8]>) -> Result<Command> {
    write(&folder.path().join("a.toml"), contents, 0o600)?;
    let mut check = command("run --check --config a.toml");
    check.current_dir(folder);
    Ok(check)
}

#[test]
fn a_mistake_gets_its_line_and_a_suggestion() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (contents, line, advice) in [
        ("[sampling]\nfrequncy = 9", 2, "did you mean `frequency`?"),
        (
            "\n\n[samplng]\nfrequency = 9",
            3,
            "did you mean [sampling]?",
        ),
        (
            "frequency = 9",
            1,
            "did you mean `frequency` in [sampling]?",
        ),
        (
            "[scope]\nlisten = ':1'",
            2,
            "`listen`, above the first section",
        ),
        ("[scope]\npids = [1]", 2, "did you mean `pid`?"),
        ("[scope]\nzzz = 1", 2, "expected one of pid, cgroup"),
        ("[sampling]\ntrace = 'of'", 2, "did you mean \"off\"?"),
        ("[sampling]\n\nfrequency = 0", 3, "outside of 1 to 20000"),
        (
            "[sampling]\nfrequency = '97Hz'",
            2,
            "expected a whole number",
        ),
        ("[sampling]\nfrequency = [1, 2]", 2, "expected one value"),
        ("[sampling]\ntrace_period = 10s", 2, "must be quoted"),
        (
            "[sampling]\ntrace_window = '1m'",
            2,
            "shorter than --trace-period",
        ),
        ("[scope]\nuid = [\n  0,\n  -1,\n]", 4, "bad value for `uid`"),
        ("[scope]\ncgroup = ['/',\n'no/such']", 3, "no/such"),
        ("[scope]\ncomm = ''", 2, "it is empty"),
        ("scope = 'all'", 1, "write [scope]"),
        ("[http]\nprotect_metrics = 'no'", 2, "true or false"),
        ("[http]\ntoken_file = 'absent'", 2, "No such file"),
        ("[http]\ntls_cert = 'a.toml'", 2, "needs --tls-key"),
        ("[limits]\nmax_series = 10", 2, "too few"),
        ("listen = 'http://localhost:1'", 1, "HOST:PORT"),
        ("listen = “:9747”", 1, "straight quotes"),
        (
            "[[trigger]]\nwhen = 'f > 1ms'\n[[trigger]]\nwhen = 'g'",
            4,
            "bad value for `when`",
        ),
        (
            "[[triggers]]\nwhen = 'f > 1ms'",
            1,
            "did you mean [[trigger]]?",
        ),
        ("[[trigger]]", 1, "needs a rule"),
        ("[push]\nintervall = '1s'", 2, "did you mean `interval`?"),
        ("[push.otlp]\nurl = 'host:1'", 2, "http://"),
        ("[push.otlp]\nurl = 'http://127.0.0.1:99999'", 2, "65535"),
        ("[push.otlp]\nurl = 'http://[::1]:0/a'", 2, "65535"),
        ("[push]\ninterval = 0", 2, "longer than zero"),
        ("[push]\nqueue_size = 16", 2, "\"16M\""),
        ("[scope]\nexclude = 'pod=a,pod=b'", 2, "a list"),
        (
            "[[labels.rules]]\nset.a = 'b'\n[[labels.rules]]\nset.c = 'd'\nmatch = 'unt=a'",
            5,
            "did you mean unit?",
        ),
        (
            "[scope]\nexclude = 'namespac=a'",
            2,
            "did you mean namespace?",
        ),
        ("[limits]\nretention = 72", 2, "with its unit"),
        ("[limits]\nhistory_size = 2", 2, "give a unit"),
        ("probes = true\nprobes = false", 2, "duplicate"),
    ] {
        let error = refusal(&mut check(&folder, contents)?)?;
        assert!(
            error.starts_with(&format!("error: a.toml:{line}: ")) && error.contains(advice),
            "{contents}\n{error}"
        );
    }
    let plain = "[push]\ninterval = 15\ntimeout = 2.5\notlp.url = 'http://[::1]'";
    output(&mut check(&folder, plain)?)?;
    let error = refusal(&mut check(&folder, b"\n# caf\xe9")?)?;
    assert!(error.contains(":2: this is not UTF-8"), "{error}");
    Ok(())
}

#[test]
fn a_damaged_file_passes_or_gets_one_line() -> Result<()> {
    let (folder, mut random) = (tempfile::tempdir()?, fastrand::Rng::with_seed(7));
    let example = std::fs::read_to_string(workspace().join("deploy/config.toml"))?;
    output(&mut check(&folder, &example)?)?;
    let whole =
        "watch = ['é']\n[scope]\nuid = [0, 1]\n[sampling]\ntrace = \"off\"\nfrequency = 9\n";
    for _ in 0..60 {
        let mut damaged = whole.as_bytes().to_vec();
        damaged[random.usize(..whole.len())] = random.choice(*b"[]\"'=\n\r\0\xff.-,{ 9").unwrap();
        let mut check = check(&folder, &damaged)?;
        if !check.output()?.status.success() {
            let error = refusal(&mut check)?;
            assert!(error.starts_with("error: a.toml:"), "{error}");
        }
    }
    Ok(())
}

#[test]
fn a_file_from_windows_works_and_flags_override_it() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, sleeper()?);
    let token = "\u{feff} 0123456789abcdef \r\n";
    write(&folder.path().join("clé"), token, 0o600)?;
    let contents = format!(
        "\u{feff}# Réglages\r\n  watch = [' café ', \"b\",]  \r\nlisten = '192.0.2.1:1'\r\n\r\n\
         [ scope ]\r\n\tpid = {}\r\n[sampling]\r\nfrequency = 0\r\ntrace-window = ' 1 s '\r\n\
         [http]\r\ntoken_file = 'clé'\r\nprotect_metrics = true",
        target.pid()
    );
    let file = write(&folder.path().join("a b.toml"), contents, 0o600)?;
    let agent = Server::start(command("run --frequency 50 --config").arg(file))?;
    let header = "Authorization: Bearer 0123456789abcdef\r\n";
    let metrics = tests::host::http_get(&agent.address, "/metrics", header)?.success()?;
    assert!(String::from_utf8(metrics)?.contains("{function=\"café\"} 0"));
    assert!(agent.scrape().is_err() && agent.token().is_err());
    Ok(())
}
