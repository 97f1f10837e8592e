//! What a `snapshot` beside the agent asks of it, on the socket.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Extension, Router};
use hyper::body::Frame;
use tokio::sync::{oneshot, watch};

use crate::capture::{Control, TraceLoan};
use crate::http::Connection;
use crate::logging::audit;

#[derive(Clone)]
pub struct Neighbours {
    allows_probes: Arc<AtomicBool>,
    /// That of the latest capture.
    control: watch::Sender<Control>,
}

impl Neighbours {
    pub fn new(allows_probes: bool, control: Control) -> Self {
        Self {
            allows_probes: Arc::new(allows_probes.into()),
            control: watch::Sender::new(control),
        }
    }

    pub fn allow_probes(&self, allows: bool) {
        self.allows_probes.store(allows, Ordering::Relaxed);
    }

    /// Moves the loans to the capture that takes over.
    pub fn follow(&self, control: Control) {
        self.control.send_replace(control);
    }

    /// Waits until the latest capture has left the trace PMU.
    pub async fn borrow_trace(&self) -> Option<TraceLoan> {
        let control = self.control.borrow().clone();
        tokio::task::spawn_blocking(move || control.lend_trace())
            .await
            .ok()
    }

    pub fn routes(&self) -> Router {
        Router::new()
            .route("/snapshot/probes", post(permit_probes))
            .route("/snapshot/trace", post(lend_trace))
            .with_state(self.clone())
    }
}

async fn permit_probes(
    State(neighbours): State<Neighbours>,
    Extension(peer): Extension<Arc<Connection>>,
    Query(rules): Query<Vec<(String, String)>>,
) -> (StatusCode, &'static str) {
    let allowed = neighbours.allows_probes.load(Ordering::Relaxed);
    for (_, rule) in rules {
        audit(
            "probe",
            &[("peer", &peer), ("when", &rule), ("allowed", &allowed)],
        );
    }
    if allowed {
        (StatusCode::OK, "")
    } else {
        (
            StatusCode::FORBIDDEN,
            "--when needs probes, and the running agent forbids them with probes = false",
        )
    }
}

/// The head of the response says that the PMU is free. Its body lasts as long as the connection.
async fn lend_trace(
    State(neighbours): State<Neighbours>,
    Extension(connection): Extension<Arc<Connection>>,
) -> Body {
    let mut captures = neighbours.control.subscribe();
    let mut loan = neighbours.borrow_trace().await;
    connection.keep_open();
    let (_open, mut closed) = oneshot::channel();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = &mut closed => break drop(loan),
                _ = captures.changed() => loan = neighbours.borrow_trace().await,
            }
        }
    });
    Body::new(Endless { _open })
}

struct Endless {
    _open: oneshot::Sender<Infallible>,
}

impl HttpBody for Endless {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Pending
    }
}
