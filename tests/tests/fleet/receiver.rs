//! Runs `receiver.py`.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tests::host::{Running, wait_until};

pub struct Receiver {
    pub process: Running,
    pub url: String,
    folder: TempDir,
}

impl Receiver {
    /// One that refuses connections until its process is told to proceed.
    pub fn down(answers: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut python = xtask::fleet::python();
        python.args(["-c", include_str!("receiver.py")]);
        let process = Running::ready(python.arg(folder.path()).args(answers.split(' ')))?;
        let port = fs::read_to_string(folder.path().join("port"))?;
        Ok(Self {
            process,
            url: format!("http://127.0.0.1:{port}"),
            folder,
        })
    }

    pub fn start(answers: &str) -> Result<Self> {
        let mut receiver = Self::down(answers)?;
        receiver.process.proceed()?;
        let address = receiver.url.trim_start_matches("http://");
        wait_until("it listens", || {
            Ok(std::net::TcpStream::connect(address).is_ok())
        })?;
        Ok(receiver)
    }

    /// What has come so far.
    pub fn requests(&self) -> Vec<Value> {
        let read = |number| fs::read(self.folder.path().join(format!("{number}.json"))).ok();
        let texts = (0..).map_while(read);
        texts
            .flat_map(|text| serde_json::from_slice(&text))
            .collect()
    }

    /// Waits for at least `count` requests.
    pub fn receive(&self, count: usize) -> Result<Vec<Value>> {
        wait_until("the requests come", || Ok(self.requests().len() >= count))?;
        Ok(self.requests())
    }

    /// The file with the body of a request.
    pub fn body(&self, number: usize) -> PathBuf {
        self.folder.path().join(format!("{number}.body"))
    }
}
