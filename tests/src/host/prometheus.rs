//! A real Prometheus.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;

use super::{Running, http_get};

/// A Prometheus on loopback that scrapes one target every second, as the job `profiler-agent`.
pub struct Prometheus {
    _process: Running,
    address: String,
    _folder: TempDir,
}

impl Prometheus {
    /// `options` are more keys of the job, in YAML's flow style, each followed by a comma.
    pub fn scraping(target: &str, options: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let config = format!(
            "scrape_configs: [{{job_name: profiler-agent, scrape_interval: 1s, {options} static_configs: [{{targets: ['{target}']}}]}}]"
        );
        std::fs::write(folder.path().join("prometheus.yml"), config)?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut server = Command::new("prometheus");
        server.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ]);
        Ok(Self {
            _process: Running::start(server.current_dir(&folder).stderr(Stdio::null()))?,
            address,
            _folder: folder,
        })
    }

    /// The series that an instant query gives.
    pub fn query(&self, query: &str) -> Result<Vec<Value>> {
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let path = format!("/api/v1/query?query={escaped}");
        let body = http_get(&self.address, &path, "")?.success()?;
        let mut answer: Value = serde_json::from_slice(&body)?;
        Ok(serde_json::from_value(answer["data"]["result"].take())?)
    }

    /// The value of its first series, once Prometheus is up and has one.
    pub fn value(&self, query: &str) -> Option<f64> {
        let series = self.query(query).ok()?;
        series.first()?["value"][1].as_str()?.parse().ok()
    }
}
