//! The flags of `run`. Each is also a key of the file, in the section that its heading names.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};

use crate::cli::args::{SamplingArgs, ScopeArgs};
use crate::units::{bytes, duration};
use crate::{history, state};

#[derive(Args)]
pub struct Flags {
    /// A TOML file of settings, which flags override; SIGHUP reads it again
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Check the settings and the files that they name, and do not start
    #[arg(long)]
    pub check: bool,
    /// Where to serve HTTP; :9747 is every address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9747", value_parser = address)]
    pub listen: String,
    /// Where the token, the socket and stored profiles are kept
    #[arg(long, value_name = "DIR", default_value = state::DEFAULT_PATH)]
    pub state_dir: PathBuf,
    /// Always export the time in this function and its callees
    #[arg(long, value_name = "FUNCTION")]
    pub watch: Vec<String>,
    /// Whether triggers may set probes, also those of a snapshot beside this agent
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub probes: bool,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub sampling: SamplingArgs,
    /// How long --trace auto traces at a time
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = duration, help_heading = "Sampling")]
    pub trace_window: Duration,
    /// How often it does so
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration, help_heading = "Sampling")]
    pub trace_period: Duration,
    #[command(flatten)]
    pub http: HttpFlags,
    #[command(flatten)]
    pub limits: LimitFlags,
}

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
pub struct HttpFlags {
    /// A file with the token [default: one that is made in the state directory]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Ask for the token at /metrics too
    #[arg(long)]
    pub protect_metrics: bool,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// The most series that /metrics has
    #[arg(long, value_name = "N", default_value_t = 500)]
    pub max_series: usize,
    /// How long profiles are kept; with 0, none is written [default: 72h]
    #[arg(long, value_name = "TIME", value_parser = retention)]
    retention: Option<Duration>,
    /// The most that they take on disk [default: 2G]
    #[arg(long, value_name = "BYTES", value_parser = disk_space)]
    history_size: Option<u64>,
    /// The same for the captures of triggers [default: 256M]
    #[arg(long, value_name = "BYTES", value_parser = disk_space)]
    captures_size: Option<u64>,
}

impl LimitFlags {
    pub fn history(&self) -> history::Settings {
        let default = history::Settings::default();
        history::Settings {
            retention: self.retention.unwrap_or(default.retention),
            max_bytes: self.history_size.unwrap_or(default.max_bytes),
            max_capture_bytes: self.captures_size.unwrap_or(default.max_capture_bytes),
        }
    }
}

/// A bare number would be seconds, and whoever meant hours or days would lose their history.
fn retention(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|_| "expected 0, or a time with its unit, such as 72h".to_owned())
}

/// Likewise, a few bytes were meant as MiB or GiB.
fn disk_space(text: &str) -> Result<u64, String> {
    match bytes(text)? {
        size if size < 64 << 10 => {
            Err("the least is 64K; give a unit, as in 500M or 2G".to_owned())
        }
        size => Ok(size),
    }
}

/// Fills in the host of `:9747` and `9747`.
fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    let (host, port) = text.rsplit_once(':').unwrap_or(("127.0.0.1", text));
    if port.parse::<u16>().is_err() || host.contains('/') {
        let text = crate::text::printable(text.as_bytes());
        return Err(format!(
            "cannot listen on {text}: expected HOST:PORT, such as 127.0.0.1:9747"
        ));
    }
    Ok(format!(
        "{}:{port}",
        if host.is_empty() { "0.0.0.0" } else { host }
    ))
}
