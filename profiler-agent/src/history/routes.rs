//! The history over HTTP. Whoever mounts these must ask for the token.

mod parameters;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use clap::ValueEnum;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::captures::{Captures, Record};
use super::chart::Chart;
use super::flame::Flame;
use super::{Answer, Detail, History, Period, Query};
use crate::output::Format;
use parameters::Parameters;

/// Merging takes memory, and CPU time from those whom the agent is there for.
const AT_ONCE: usize = 2;
const MAX_SECONDS: f64 = 300.0;
/// If no slice comes for this long, sampling has stopped.
const STALL: Duration = Duration::from_secs(20);

#[derive(Clone)]
struct Api {
    history: Arc<History>,
    turns: Arc<Semaphore>,
}

/// A status, and one line that says why.
pub struct Refusal(StatusCode, anyhow::Error);

type Result<T, E = Refusal> = std::result::Result<T, E>;

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::BAD_REQUEST, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, format!("{:#}\n", self.1)).into_response()
    }
}

/// Profiles, charts and captures.
pub fn routes(history: Arc<History>) -> Router {
    Router::new()
        .route("/debug/pprof/profile", get(live))
        .route("/api/profile", get(profile))
        .route("/api/flame", get(flame))
        .route("/api/cpu", get(cpu))
        .route("/api/captures", get(captures))
        .route("/api/captures/{file}", get(download))
        .with_state(Api {
            history,
            turns: Arc::new(Semaphore::new(AT_ONCE)),
        })
}

impl Api {
    /// Runs `work` off the server's thread. It keeps its turn even if the client leaves.
    async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&History) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = Arc::clone(&self.turns).acquire_owned().await;
        let history = Arc::clone(&self.history);
        let done = tokio::task::spawn_blocking(move || (work(&history), turn).0).await;
        let done = done.unwrap_or_else(|panic| Err(panic.into()));
        done.map_err(|error| match error.is::<super::query::TooLarge>() {
            true => Refusal(StatusCode::UNPROCESSABLE_ENTITY, error),
            false => Refusal(StatusCode::INTERNAL_SERVER_ERROR, error),
        })
    }
}

/// The next `seconds`, as Go's programs serve them.
async fn live(State(api): State<Api>, mut parameters: Parameters) -> Result<Response> {
    let seconds = parameters
        .take("seconds")
        .map_or(Ok(30.0), |text| text.parse());
    let seconds = (seconds.ok()).filter(|seconds| (1.0..=MAX_SECONDS).contains(seconds));
    let seconds = seconds.with_context(|| format!("seconds must be from 1 to {MAX_SECONDS}"))?;
    let format = format(&mut parameters)?;
    let query = for_format(parameters.query(Period::default())?, format);

    let mut added = api.history.added.subscribe();
    let (mut next, mut answer) = (*added.borrow_and_update(), Answer::default());
    // Lengths are added up, so that setting the clock makes it neither longer nor shorter.
    let mut left = (seconds * 1e3) as i64;
    while left > 0 {
        if tokio::time::timeout(STALL, added.changed()).await.is_err() {
            let stalled = anyhow::anyhow!("the agent is not sampling");
            return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, stalled));
        }
        let mut slices = api.history.recent();
        slices.retain(|slice| {
            let is_wanted = slice.number >= next && left > 0;
            next = next.max(slice.number + 1);
            if is_wanted {
                left -= slice.period.length();
                // Another tick would miss the mark by more.
                if left < slice.period.length() / 2 {
                    left = 0;
                }
            }
            is_wanted
        });
        let too_large = |error| Refusal(StatusCode::UNPROCESSABLE_ENTITY, error);
        answer.add_slices(&slices, &query).map_err(too_large)?;
    }
    answer.settle();
    // One slice at a time is little work, and writing them all is not.
    let written = tokio::task::spawn_blocking(move || render(&answer, format)).await;
    Ok(written.context("writing the profile")??)
}

async fn profile(State(api): State<Api>, mut parameters: Parameters) -> Result<Response> {
    let (range, format) = (parameters.range()?, format(&mut parameters)?);
    let after = parameters.take("after").map_or(Ok(0), |text| text.parse());
    let mut query = for_format(parameters.query(range)?, format);
    query.after = after.context("after must be the number of a window")?;
    api.work(move |history| render(&history.answer(&query)?, format))
        .await
}

async fn flame(State(api): State<Api>, mut parameters: Parameters) -> Result<Response> {
    let (range, waits) = (parameters.range()?, parameters.take("waits").is_some());
    let detail = match parameters.take("processes") {
        Some(_) => Detail::Processes,
        None => Detail::Workloads,
    };
    let query = Query {
        detail,
        ..parameters.query(range)?
    };
    let flame = move |history: &History| Flame::new(history.plan(&query)?, &query, waits);
    api.work(move |history| Ok(Json(flame(history)?).into_response()))
        .await
}

async fn cpu(State(api): State<Api>, mut parameters: Parameters) -> Result<Json<Value>> {
    let range = parameters.range()?;
    parameters.finish()?;
    api.work(move |history| {
        let chart = Chart::new(&history.plan(&Query::new(range))?, range);
        let host = rustix::system::uname();
        let host = crate::text::printable(host.nodename().to_bytes());
        Ok(Json(
            json!({ "host": host, "range": range, "chart": chart }),
        ))
    })
    .await
}

async fn captures(State(api): State<Api>, parameters: Parameters) -> Result<Json<Vec<Record>>> {
    let filter = parameters.query(Period::default())?.filter;
    api.work(move |history| Captures::list(&history.state_dir, &filter).map(Json))
        .await
}

async fn download(State(api): State<Api>, Path(name): Path<String>) -> Result<Response> {
    let path = Captures::path(&api.history.state_dir, &name);
    let read = api.work(|_| Ok(path.and_then(|path| std::fs::read(path).ok())));
    let missing = || {
        Refusal(
            StatusCode::NOT_FOUND,
            anyhow::anyhow!("there is no such capture"),
        )
    };
    let file = read.await?.ok_or_else(missing)?;
    Ok(([(header::CONTENT_DISPOSITION, "attachment")], file).into_response())
}

fn format(parameters: &mut Parameters) -> anyhow::Result<Format> {
    let format = parameters.take("format");
    let format = format.map_or(Ok(Format::Pprof), |name| Format::from_str(&name, true));
    let format = format.unwrap_or(Format::Perf);
    ensure!(
        !matches!(format, Format::Perf | Format::Branches),
        "format must be pprof, top, folded, svg, summary or perfetto"
    );
    Ok(format)
}

fn for_format(query: Query, format: Format) -> Query {
    Query {
        detail: Detail::of(format),
        is_timed: format == Format::Perfetto,
        ..query
    }
}

fn render(answer: &Answer, format: Format) -> anyhow::Result<Response> {
    let mut body = Vec::new();
    format.write(&answer.profile, &answer.about("Profile".into()), &mut body)?;
    // The flame graph's script must not run where the page keeps the token, so it is only saved.
    let (kind, disposition) = match format {
        Format::Svg => ("image/svg+xml", "attachment; filename=profile.svg"),
        Format::Pprof => (
            "application/octet-stream",
            "attachment; filename=profile.pb.gz",
        ),
        Format::Perfetto => (
            "application/octet-stream",
            "attachment; filename=profile.pftrace",
        ),
        Format::Summary => ("application/json", "inline"),
        _ => ("text/plain; charset=utf-8", "inline"),
    };
    // A timeline has no place for it, and is of a minute at most.
    let coverage =
        (format == Format::Perfetto).then(|| [("x-coverage", json!(answer.coverage).to_string())]);
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_DISPOSITION, disposition),
    ];
    Ok((headers, coverage, body).into_response())
}
