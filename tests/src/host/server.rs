//! A running agent, and plain HTTP to it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Running, command, wait_until};
use crate::scrape::Scrape;

/// An agent that listens on loopback.
pub struct Server {
    /// The process.
    pub process: Running,
    /// Its address and port.
    pub address: String,
    /// Its state directory.
    pub state_dir: PathBuf,
    folder: TempDir,
}

impl Server {
    /// Starts `run` with these space-separated arguments.
    pub fn agent(arguments: &str) -> Result<Self> {
        Self::start(&mut command(&format!("run {arguments}")))
    }

    /// Starts `run` on a free port, with a temporary state directory unless it names one.
    pub fn start(run: &mut Command) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let named = run.get_args().skip_while(|&word| word != "--state-dir");
        let named = named.map(PathBuf::from).nth(1);
        let state_dir = named.unwrap_or_else(|| {
            let temporary = folder.path().join("state");
            run.arg("--state-dir").arg(&temporary);
            temporary
        });
        run.args(["--listen", "127.0.0.1:0"]);
        let log = File::create(folder.path().join("log"))?;
        let mut server = Self {
            process: Running::start(run.stderr(log))?,
            address: String::new(),
            state_dir,
            folder,
        };
        wait_until("the agent serves", || {
            let (ended, log) = (server.process.0.try_wait()?, server.log()?);
            ensure!(ended.is_none(), "the agent ended: {log}");
            let url = log.split_once("serving metrics at ");
            let url = url.and_then(|(_, url)| url.split_once("://")?.1.split_once("/metrics"));
            server.address = url.unwrap_or_default().0.to_owned();
            Ok(url.is_some())
        })?;
        Ok(server)
    }

    /// What it has logged so far.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.folder.path().join("log"))?)
    }

    /// The token that it made.
    pub fn token(&self) -> Result<String> {
        let token = fs::read_to_string(self.state_dir.join("token"))?;
        Ok(token.trim().to_owned())
    }

    /// The body of a successful `GET` with the token.
    pub fn get_bytes(&self, path: &str) -> Result<Vec<u8>> {
        let header = format!("Authorization: Bearer {}\r\n", self.token()?);
        http_get(&self.address, path, &header)?.success()
    }

    /// The same, as text.
    pub fn get(&self, path: &str) -> Result<String> {
        Ok(String::from_utf8(self.get_bytes(path)?)?)
    }

    /// The agent's metrics.
    pub fn scrape(&self) -> Result<Scrape> {
        let body = http_get(&self.address, "/metrics", "")?.success()?;
        Ok(Scrape(String::from_utf8(body)?))
    }
}

/// An answer over HTTP.
pub struct Response {
    /// Its status.
    pub status: u16,
    /// Its first line and its headers.
    pub head: String,
    /// Its body.
    pub body: Vec<u8>,
}

impl Response {
    /// The body, if the status is 200.
    pub fn success(self) -> Result<Vec<u8>> {
        let (head, text) = (&self.head, String::from_utf8_lossy(&self.body));
        ensure!(self.status == 200, "{head}\n\n{text}");
        Ok(self.body)
    }
}

/// A `GET` with `headers`, each of which ends in CRLF.
pub fn http_get(address: &str, path: &str, headers: &str) -> Result<Response> {
    let mut connection = TcpStream::connect(address)?;
    connection.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    let mut head = Vec::new();
    connection.read_to_end(&mut head)?;
    let end = memchr::memmem::find(&head, b"\r\n\r\n").context("the response has no body")?;
    let body = head.split_off(end + 4);
    let head = String::from_utf8(head)?;
    let status = head.split(' ').nth(1).context("no status")?.parse()?;
    Ok(Response { status, head, body })
}
