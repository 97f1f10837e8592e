//! The agent's HTTP server, on TCP and on the state directory's socket. `docs/security.md` has the
//! routes and the bounds.

mod access;
mod connections;
mod guard;
mod status;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use prometheus::Registry;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;

pub use access::{Access, Tls};
pub use connections::Connection;
pub use status::Observed;

use guard::Guard;

/// What is served, by who may ask for it.
#[derive(Default)]
pub struct Routes {
    /// For anyone: nothing here may tell of a process.
    pub open: Router,
    /// For those with the token, and on the socket.
    pub protected: Router,
    /// On the socket only.
    pub local: Router,
}

/// A server that is not yet listening.
pub struct Server {
    access: watch::Receiver<Access>,
    refused: guard::Refusals,
}

impl Server {
    /// Each request is judged by the latest `access`. Refusals are counted in `registry`.
    pub fn new(access: watch::Receiver<Access>, registry: &Registry) -> Result<Self> {
        let refused = guard::Refusals::new(registry)?;
        Ok(Self { access, refused })
    }

    /// Answers for as long as it is polled.
    pub async fn serve(
        self,
        (tcp, socket): (TcpListener, UnixListener),
        observed: Arc<Observed>,
        routes: Routes,
    ) -> Infallible {
        // Each listener has places of its own, so that the network cannot lock the command line out.
        let router = |protected: Router| {
            let guard = Guard::new(self.access.clone(), self.refused.clone());
            let missing = async || {
                (
                    StatusCode::NOT_FOUND,
                    "no such page; metrics are at /metrics\n",
                )
            };
            // Whatever is not listed as open is protected.
            let protected = protected
                .fallback(missing)
                .layer(from_fn_with_state(guard.clone(), guard::protect));
            status::metrics(&observed)
                .route_layer(from_fn_with_state(guard, guard::protect_metrics))
                .merge(status::health(&observed))
                .merge(routes.open.clone())
                .fallback_service(protected)
                .layer(from_fn(guard::bound))
        };
        let remote = router(routes.protected.clone());
        let local = router(routes.protected.clone().merge(routes.local.clone()));
        tokio::select! {
            never = connections::serve_tcp(tcp, remote, self.access.clone()) => never,
            never = connections::serve_socket(socket, local) => never,
        }
    }
}
