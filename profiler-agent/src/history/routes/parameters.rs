//! The query string of a request. A parameter that means nothing is refused, since a misspelt scope
//! would give the whole machine's profile.

use anyhow::{Context, Result, bail};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use jiff::Zoned;

use super::Refusal;
use crate::history::{Filter, Period, Query, range};
use crate::text::printable;

/// The agent may be under a memory limit. The command line has a far higher one.
const MAX_STACKS: usize = 500_000;

/// Those that have not been taken yet.
pub struct Parameters(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let pairs = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let mut parameters = Self(pairs.into_owned().collect());
        // `go tool pprof` adds this when it is given a timeout.
        parameters.take("timeout");
        Ok(parameters)
    }
}

impl Parameters {
    pub fn take(&mut self, key: &str) -> Option<String> {
        let taken = self.0.extract_if(.., |(name, _)| name == key);
        taken.last().map(|(_, value)| value)
    }

    pub fn range(&mut self) -> Result<Period> {
        let since = self.take("since").context("give since, as in ?since=15m")?;
        range(&since, self.take("until").as_deref(), &Zoned::now())
    }

    /// Takes all that is left for a scope.
    pub fn query(self, range: Period) -> Result<Query> {
        Ok(Query {
            filter: Filter::new(&self.0)?,
            max_stacks: MAX_STACKS,
            ..Query::new(range)
        })
    }

    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            Some((key, _)) => bail!("there is no parameter {}", printable(key.as_bytes())),
            None => Ok(()),
        }
    }
}
