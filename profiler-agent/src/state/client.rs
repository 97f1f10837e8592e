//! How the command line asks a running agent.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};

use crate::text::printable;

/// Longer than the agent lets a request last.
const PATIENCE: Duration = Duration::from_secs(340);
const MAX_HEAD_BYTES: u64 = 64 << 10;

/// A connection to the agent's socket, for one request.
pub struct Client(BufReader<UnixStream>);

/// What the agent answered.
pub struct Response {
    /// The HTTP status.
    pub status: u16,
    headers: Vec<(String, String)>,
    /// The body.
    pub body: Vec<u8>,
}

impl Client {
    /// Connects to the agent whose state is in `directory`, if one is running.
    pub fn connect(directory: &Path) -> Result<Option<Self>> {
        let connected = rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map_err(std::io::Error::from)
            .and_then(|folder| UnixStream::connect(super::socket_in(&folder)));
        let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        match connected {
            Err(error) if is_absent(error.kind()) => Ok(None),
            connected => {
                let socket = connected.with_context(|| {
                    format!("cannot reach the agent in {}", directory.display())
                })?;
                Self(BufReader::new(socket)).patience(PATIENCE).map(Some)
            }
        }
    }

    /// Gives up on an agent that is silent for this long.
    pub fn patience(self, patience: Duration) -> Result<Self> {
        self.0.get_ref().set_read_timeout(Some(patience))?;
        Ok(self)
    }

    /// The body of a successful `GET`. A failure carries the agent's reason.
    pub fn get(self, path_and_query: &str) -> Result<Vec<u8>> {
        Ok(self.request("GET", path_and_query)?.success()?.body)
    }

    /// The response, whatever its status.
    pub fn request(mut self, method: &str, path_and_query: &str) -> Result<Response> {
        let head = self.ask(method, path_and_query)?;
        self.finish(head)
    }

    /// Asks for something that lasts until the returned connection is dropped.
    pub fn hold(mut self, path_and_query: &str) -> Result<Self> {
        match self.ask("POST", path_and_query)? {
            Response { status: 200, .. } => Ok(self),
            head => Err(self.finish(head)?.refusal()),
        }
    }

    fn ask(&mut self, method: &str, path_and_query: &str) -> Result<Response> {
        // In HTTP/1.0 a body is never chunked, and ends with the connection.
        let request = format!("{method} {path_and_query} HTTP/1.0\r\n\r\n");
        self.0.get_mut().write_all(request.as_bytes())?;
        let mut lines = (&mut self.0).take(MAX_HEAD_BYTES).lines();
        let mut next = || match lines.next() {
            Some(Ok(line)) => Ok(line),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the agent does not answer")
            }
            _ => bail!("the agent closed the connection"),
        };
        let status = next()?.split(' ').nth(1).and_then(|code| code.parse().ok());
        let mut headers = Vec::new();
        while let Some((name, value)) = next()?.split_once(':') {
            headers.push((name.to_owned(), value.trim().to_owned()));
        }
        Ok(Response {
            status: status.context("the agent's answer is not HTTP")?,
            headers,
            body: Vec::new(),
        })
    }

    fn finish(mut self, mut response: Response) -> Result<Response> {
        let length = self.0.read_to_end(&mut response.body)?.to_string();
        ensure!(
            (response.header("content-length")).is_none_or(|promised| promised == length),
            "the agent's answer was cut short"
        );
        Ok(response)
    }
}

impl Response {
    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        headers.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(&**value))
    }

    /// Turns any status but 200 into an error with the agent's reason.
    pub fn success(self) -> Result<Self> {
        match self.status {
            200 => Ok(self),
            _ => Err(self.refusal()),
        }
    }

    fn refusal(&self) -> anyhow::Error {
        match self.body.trim_ascii() {
            [] => anyhow::anyhow!("the agent answered with status {}", self.status),
            reason => anyhow::anyhow!("{}", printable(reason)),
        }
    }
}
