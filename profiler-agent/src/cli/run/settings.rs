//! All that `run` is told, checked as far as that goes without starting.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::file::File;
use super::flags::HttpFlags;
use crate::capture::{Capture, Sampling, Scope, TraceWindows};
use crate::http::{Access, Tls};
use crate::metrics::Metrics;
use crate::state::{StateDir, Token};
use crate::{history, labels, push};

/// What a capture and its metrics are made from.
#[derive(Clone, Debug)]
pub struct Plan {
    pub scope: Scope,
    pub sampling: Sampling,
    pub watched: Vec<String>,
    pub max_series: usize,
}

impl Plan {
    pub fn is_like(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }

    /// Fails if the scope names what is not there, or the sampling is out of range.
    pub fn check(&self) -> Result<()> {
        Capture::check(&self.scope, &self.sampling)
    }
}

/// The contents of the files that [`HttpFlags`] name.
pub struct Credentials {
    token: Option<Token>,
    protects_metrics: bool,
    tls: Option<Tls>,
}

impl Credentials {
    fn read(flags: &HttpFlags) -> Result<Self> {
        let tls = match (&flags.tls_cert, &flags.tls_key) {
            (Some(certificate), Some(key)) => Some(Tls::read(certificate, key)?),
            (Some(_), None) => bail!("--tls-cert needs --tls-key"),
            (None, Some(_)) => bail!("--tls-key needs --tls-cert"),
            (None, None) => None,
        };
        let token = flags.token_file.as_deref().map(Token::read);
        Ok(Self {
            token: token.transpose().context("--token-file")?,
            protects_metrics: flags.protect_metrics,
            tls,
        })
    }

    pub fn access(self, state: &StateDir) -> Result<Access> {
        Ok(Access {
            token: self.token.map_or_else(|| state.token(), Ok)?,
            protects_metrics: self.protects_metrics,
            tls: self.tls,
        })
    }
}

pub struct Settings {
    pub listen: String,
    pub state_dir: PathBuf,
    pub allows_probes: bool,
    pub plan: Plan,
    pub history: history::Settings,
    pub labels: labels::Settings,
    pub push: push::Settings,
    /// For the lines of errors that show later.
    pub file: File,
}

impl Settings {
    /// Reads `config`, with the `arguments` of `run` over it.
    pub fn load(config: Option<&Path>, arguments: &[OsString]) -> Result<(Self, Credentials)> {
        let mut file = config.map_or_else(|| Ok(File::default()), File::read)?;
        let flags = file.under(arguments)?;
        let windows = TraceWindows {
            length: flags.trace_window,
            period: flags.trace_period,
        };
        let demangled = |name: &String| crate::image::demangle(name.trim().as_bytes()).to_string();
        let (labels, mut scope) = (file.labels()?, flags.scope.scope(false));
        if !scope.labels.is_empty() {
            // So other rules make another plan, and a capture keeps those that it was opened with.
            scope.labels.settings = Some(labels.clone().into());
        }
        let settings = Self {
            listen: flags.listen,
            state_dir: flags.state_dir,
            allows_probes: flags.probes,
            plan: Plan {
                scope,
                sampling: flags.sampling.sampling(Some(windows)),
                watched: flags.watch.iter().map(demangled).collect(),
                max_series: flags.limits.max_series,
            },
            history: flags.limits.history(),
            labels,
            push: file.push()?,
            file,
        };
        match settings
            .check()
            .and_then(|()| Credentials::read(&flags.http))
        {
            Ok(credentials) => Ok((settings, credentials)),
            Err(error) => Err(settings.file.locate(error)),
        }
    }

    fn check(&self) -> Result<()> {
        let Plan {
            scope,
            sampling,
            watched,
            max_series,
        } = &self.plan;
        ensure!(
            self.allows_probes || sampling.triggers.is_empty(),
            "--when needs probes, which probes = false forbids"
        );
        Metrics::new(*max_series, watched, sampling, false)?;
        scope.labels.check()?;
        self.push.check()
    }
}

/// Takes the label rules of an agent's file, for a command that needs nothing else of it.
pub fn configure_labels(config: &Path) -> Result<()> {
    File::read(config)?.labels().map(labels::configure)
}
