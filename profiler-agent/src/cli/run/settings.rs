//! All that `run` is told, checked as far as that goes without starting.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::file::File;
use super::flags::{Flags, HttpFlags};
use crate::capture::{Capture, Sampling, Scope, TraceWindows};
use crate::http::{Access, Tls};
use crate::metrics::Metrics;
use crate::state::{StateDir, Token};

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
    /// For the lines of errors that show later.
    pub file: File,
}

impl Settings {
    /// Reads `config`, with the `arguments` of `run` over it.
    pub fn load(config: Option<&PathBuf>, arguments: &[OsString]) -> Result<(Self, Credentials)> {
        let mut file = config.map_or_else(|| Ok(File::default()), |path| File::read(path))?;
        let flags = file.under(arguments)?;
        let (listen, state_dir, allows_probes) =
            (flags.listen.clone(), flags.state_dir.clone(), flags.probes);
        let credentials = Credentials::read(&flags.http).map_err(|error| file.locate(error))?;
        let plan = plan(flags).map_err(|error| file.locate(error))?;
        let settings = Self {
            listen,
            state_dir,
            allows_probes,
            plan,
            file,
        };
        Ok((settings, credentials))
    }
}

fn plan(flags: Flags) -> Result<Plan> {
    let windows = TraceWindows {
        length: flags.trace_window,
        period: flags.trace_period,
    };
    let demangled = |name: &String| crate::image::demangle(name.trim().as_bytes()).to_string();
    let plan = Plan {
        scope: flags.scope.scope(false),
        sampling: flags.sampling.sampling(Some(windows)),
        watched: flags.watch.iter().map(demangled).collect(),
        max_series: flags.limits.max_series,
    };
    Metrics::check(plan.max_series, &plan.watched)?;
    Ok(plan)
}

impl Plan {
    /// Fails if the scope names what is not there, or the sampling is out of range.
    pub fn check(&self) -> Result<()> {
        Capture::check(&self.scope, &self.sampling)
    }
}
