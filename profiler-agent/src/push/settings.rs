//! The `[push]` section of the configuration.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use ureq::http::Uri;

use super::Protocol;
use super::headers::Headers;

/// Where profiles are sent, and how often. By default they are sent nowhere.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The time that a profile covers.
    #[serde(deserialize_with = "duration")]
    pub interval: Duration,
    /// How long one attempt may take.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    /// The age at which a profile that could not be sent is given up.
    #[serde(deserialize_with = "duration")]
    pub retry_for: Duration,
    /// The most bytes that wait for one receiver.
    #[serde(deserialize_with = "size")]
    pub queue_size: u64,
    /// A receiver of OTLP over HTTP.
    pub otlp: Option<Exporter>,
    /// A Pyroscope server.
    pub pyroscope: Option<Exporter>,
}

/// One receiver.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exporter {
    /// Its base URL, with or without the protocol's own path.
    #[serde(deserialize_with = "url")]
    pub url: Uri,
    /// A file with a `Name: value` on each line.
    pub headers_file: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(15),
            timeout: Duration::from_secs(10),
            retry_for: Duration::from_secs(15 * 60),
            queue_size: 16 << 20,
            otlp: None,
            pyroscope: None,
        }
    }
}

impl Settings {
    /// Fails if a file of headers cannot be used. It contacts no receiver.
    pub fn check(&self) -> Result<()> {
        let mut files = self.exporters().flat_map(|(_, to)| &to.headers_file);
        files.try_for_each(|path| Headers::read(path).map(drop))
    }

    pub(super) fn exporters(&self) -> impl Iterator<Item = (Protocol, &Exporter)> {
        let all = [
            (Protocol::Otlp, &self.otlp),
            (Protocol::Pyroscope, &self.pyroscope),
        ];
        all.into_iter()
            .filter_map(|(protocol, exporter)| Some((protocol, exporter.as_ref()?)))
    }
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let duration = match Value::deserialize(input)? {
        Value::String(text) => crate::units::duration(&text),
        seconds => crate::units::duration(&seconds.to_string()),
    };
    duration.map_err(D::Error::custom).and_then(|duration| {
        let is_sane = duration <= Duration::from_secs(24 * 60 * 60);
        is_sane
            .then_some(duration)
            .ok_or_else(|| D::Error::custom("the limit is 24h"))
    })
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    match Value::deserialize(input)? {
        Value::String(text) => crate::units::bytes(&text).map_err(D::Error::custom),
        _ => Err(D::Error::custom(
            "expected a size with its unit, such as \"16M\"",
        )),
    }
}

/// `Uri` takes a port that is out of range for none at all.
fn has_bad_port(url: &Uri) -> bool {
    let names_port = url.authority().is_some_and(|at| at.as_str() != at.host());
    names_port && url.port_u16().is_none_or(|port| port == 0)
}

fn url<'de, D: Deserializer<'de>>(input: D) -> Result<Uri, D::Error> {
    let url = String::deserialize(input)?.trim().parse::<Uri>().ok();
    let url = url
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.host() != Some(""));
    let fault = match url {
        None => "expected a URL that starts with http:// or https://",
        Some(url) if url.authority().is_some_and(|at| at.as_str().contains('@')) => {
            "a URL is logged, so put the user and password in headers_file, as Authorization: Basic"
        }
        Some(url) if has_bad_port(&url) => "the port must be a number from 1 to 65535",
        Some(url) if url.query().is_some() => "the URL cannot have a query",
        Some(url) => return Ok(url),
    };
    Err(D::Error::custom(fault))
}
