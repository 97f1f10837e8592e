//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::get;
use axum::{Extension, Router};

use super::Connection;
use crate::metrics::Metrics;

/// How old the metrics may be in an agent that is ready, and in one that is not stuck.
const READY: Duration = Duration::from_secs(15);
const ALIVE: Duration = Duration::from_secs(120);

/// What the worker keeps up to date for the open routes.
pub struct Observed {
    metrics: Mutex<Metrics>,
    updated: Mutex<Instant>,
}

impl Observed {
    /// For an agent that has just begun to sample.
    pub fn new(metrics: Metrics) -> Self {
        Self {
            metrics: Mutex::new(metrics),
            updated: Mutex::new(Instant::now()),
        }
    }

    /// Changes the metrics, which also shows that the agent is at work.
    pub fn update(&self, change: impl FnOnce(&mut Metrics)) {
        change(&mut lock(&self.metrics));
        *lock(&self.updated) = Instant::now();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn metrics(observed: &Arc<Observed>) -> Router {
    let observed = Arc::clone(observed);
    let scrape = async move |connection: Extension<Arc<Connection>>, headers: HeaderMap| {
        let scraper = connection
            .address()
            .filter(|_| headers.contains_key("x-prometheus-scrape-timeout-seconds"));
        let text = lock(&observed.metrics).render(scraper, Instant::now());
        let text = text.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
        let kind = "text/plain; version=0.0.4; charset=utf-8";
        ([(header::CONTENT_TYPE, kind)], text)
    };
    Router::new().route("/metrics", get(scrape))
}

pub fn health(observed: &Arc<Observed>) -> Router {
    let within = |limit| {
        let observed = Arc::clone(observed);
        get(async move || match lock(&observed.updated).elapsed() {
            age if age < limit => (StatusCode::OK, "ok\n".to_owned()),
            age => (
                StatusCode::SERVICE_UNAVAILABLE,
                format!("no samples were processed for {} s\n", age.as_secs()),
            ),
        })
    };
    Router::new()
        .route("/healthz", within(ALIVE))
        .route("/readyz", within(READY))
}
