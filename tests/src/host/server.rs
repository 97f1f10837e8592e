//! A running agent, and plain HTTP to it and to Prometheus.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};

use super::{Running, command};
use crate::scrape::Scrape;

/// A process that listens on loopback.
pub struct Server {
    /// The process.
    pub process: Running,
    /// Its address and port.
    pub address: String,
}

impl Server {
    /// Starts `run` with these space-separated arguments, on a free port.
    pub fn agent(arguments: &str) -> Result<Self> {
        let mut run = command(&format!("run --listen 127.0.0.1:0 {arguments}"));
        let mut process = Running::start(run.stderr(Stdio::piped()))?;
        let mut log = Vec::new();
        for line in BufReader::new(process.0.stderr.as_mut().context("it has no log")?).lines() {
            let line = line?;
            if let Some(url) = line.strip_prefix("serving metrics at http://") {
                let address = url.trim_end_matches("/metrics").to_owned();
                return Ok(Self { process, address });
            }
            log.push(line);
        }
        bail!("the agent ended: {log:?}")
    }

    /// The body of a successful `GET`.
    pub fn get(&self, path: &str) -> Result<String> {
        let mut connection = TcpStream::connect(&self.address)?;
        write!(connection, "GET {path} HTTP/1.0\r\n\r\n")?;
        let response = std::io::read_to_string(connection)?;
        let (head, body) = response
            .split_once("\r\n\r\n")
            .context("the response has no body")?;
        ensure!(head.split(' ').nth(1) == Some("200"), "{response}");
        Ok(body.to_owned())
    }

    /// The agent's metrics.
    pub fn scrape(&self) -> Result<Scrape> {
        self.get("/metrics").map(Scrape)
    }
}
