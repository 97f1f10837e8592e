//! What a `snapshot` beside the agent asks of it, on the socket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Extension, Router};

use crate::http::Connection;
use crate::logging::audit;

#[derive(Clone)]
pub struct Neighbours {
    allows_probes: Arc<AtomicBool>,
}

impl Neighbours {
    pub fn new(allows_probes: bool) -> Self {
        Self {
            allows_probes: Arc::new(allows_probes.into()),
        }
    }

    pub fn allow_probes(&self, allows: bool) {
        self.allows_probes.store(allows, Ordering::Relaxed);
    }

    pub fn routes(&self) -> Router {
        Router::new()
            .route("/snapshot/probes", post(permit_probes))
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
