//! What stands before the routes: the token, the bounds and the audit line.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::Extension;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};
use tokio::sync::{Semaphore, watch};

use super::{Access, Connection};
use crate::logging::audit;

/// Protected requests at once. It is well below the number of connections, which leaves room for scrapes.
const MAX_AT_ONCE: usize = 16;
/// Until the response begins. The longest profile takes 300 s.
const MAX_DURATION: Duration = Duration::from_secs(330);
/// For sending the response, and for the head of the next request.
const LINGER: Duration = Duration::from_secs(90);

#[derive(Clone)]
pub struct Refusals {
    unauthorized: IntCounter,
    busy: IntCounter,
}

impl Refusals {
    pub fn new(registry: &Registry) -> Result<Self> {
        let about = Opts::new(
            "profiler_http_requests_refused_total",
            "Requests without the token, or beyond the number allowed at once.",
        );
        let family = IntCounterVec::new(about, &["cause"])?;
        registry.register(Box::new(family.clone()))?;
        Ok(Self {
            unauthorized: family.with_label_values(&["unauthorized"]),
            busy: family.with_label_values(&["busy"]),
        })
    }
}

#[derive(Clone)]
pub struct Guard {
    access: watch::Receiver<Access>,
    refused: Refusals,
    places: Arc<Semaphore>,
}

impl Guard {
    pub fn new(access: watch::Receiver<Access>, refused: Refusals) -> Self {
        let places = Arc::new(Semaphore::new(MAX_AT_ONCE));
        Self {
            access,
            refused,
            places,
        }
    }

    /// Refusals are counted and not logged: anyone can cause them.
    fn refusal(&self, connection: &Connection, request: &Request) -> Option<Response> {
        if connection.address().is_none() || self.access.borrow().admits(request.headers()) {
            return None;
        }
        self.refused.unauthorized.inc();
        // After a Basic challenge, a browser would send the token for any site that links here.
        let challenge = [(header::WWW_AUTHENTICATE, "Bearer realm=\"profiler-agent\"")];
        let hint = "this needs the agent's token, as a bearer token or as the password\n";
        Some((StatusCode::UNAUTHORIZED, challenge, hint).into_response())
    }
}

/// For every request.
pub async fn bound(
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    connection.allow(MAX_DURATION + LINGER);
    let mut response = if request.body().is_end_stream() {
        let answer = tokio::time::timeout(MAX_DURATION, next.run(request)).await;
        answer.unwrap_or_else(|_| {
            (StatusCode::SERVICE_UNAVAILABLE, "it took too long\n").into_response()
        })
    } else {
        (StatusCode::PAYLOAD_TOO_LARGE, "no request takes a body\n").into_response()
    };
    connection.allow(LINGER);
    for (name, value) in [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        let entry = response.headers_mut().entry(name);
        entry.or_insert(HeaderValue::from_static(value));
    }
    response
}

/// For `/metrics`, which takes no place among the protected requests.
pub async fn protect_metrics(
    State(guard): State<Guard>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let is_protected = guard.access.borrow().protects_metrics;
    match is_protected.then(|| guard.refusal(&connection, &request)) {
        Some(Some(refusal)) => refusal,
        _ => next.run(request).await,
    }
}

/// For all that is not open.
pub async fn protect(
    State(guard): State<Guard>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    if let Some(refusal) = guard.refusal(&connection, &request) {
        return refusal;
    }
    let Ok(place) = Arc::clone(&guard.places).try_acquire_owned() else {
        guard.refused.busy.inc();
        let reason = format!("the agent is already answering {MAX_AT_ONCE} requests\n");
        return (
            StatusCode::TOO_MANY_REQUESTS,
            [(header::RETRY_AFTER, "5")],
            reason,
        )
            .into_response();
    };
    connection.hold(place);
    let mut line = AuditLine {
        request: described(&request),
        connection,
        start: Instant::now(),
        status: None,
    };
    let mut response = next.run(request).await;
    line.status = Some(response.status());
    // The place is free once the response has left the agent's memory.
    (response.headers_mut()).insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

/// It is written when dropped, so also for a request that its client gave up.
struct AuditLine {
    connection: Arc<Connection>,
    request: String,
    start: Instant,
    status: Option<StatusCode>,
}

impl Drop for AuditLine {
    fn drop(&mut self) {
        let status = self.status.as_ref().map_or("abandoned", StatusCode::as_str);
        let seconds = format!("{:.3}", self.start.elapsed().as_secs_f64());
        audit(
            "request",
            &[
                ("peer", &self.connection),
                ("request", &self.request),
                ("status", &status),
                ("seconds", &seconds),
            ],
        );
    }
}

/// Without a token that a client put in the query, where it does nothing.
fn described(request: &Request) -> String {
    let pairs = request.uri().query().unwrap_or_default().split('&');
    let pairs: Vec<_> = pairs.filter(|pair| !pair.contains("token=")).collect();
    let (method, path) = (request.method(), request.uri().path());
    let text = format!("{method} {path}?{}", pairs.join("&"));
    text.trim_end_matches('?').to_owned()
}
