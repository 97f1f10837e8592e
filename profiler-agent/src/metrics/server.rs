//! The HTTP endpoint.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::Metrics;

/// A connection beyond this closes the oldest, so idle ones can neither lock a scraper out nor use up
/// the descriptors that profiling needs.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// Answers scrapes for as long as it is polled.
pub async fn serve(listener: TcpListener, metrics: Arc<Mutex<Metrics>>) -> Infallible {
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            // The peer gave up, or descriptors are short.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        let service = TowerToHyperService::new(routes(Arc::clone(&metrics), peer.ip()));
        let connection = http1::Builder::new()
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        connections.push_back(tokio::spawn(connection));
    }
}

fn routes(metrics: Arc<Mutex<Metrics>>, peer: IpAddr) -> Router {
    let scrape = async move |headers: HeaderMap| {
        let scraper = headers
            .contains_key("x-prometheus-scrape-timeout-seconds")
            .then_some(peer);
        let text = metrics
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .render(scraper, Instant::now());
        let text = text.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
        (
            [(
                header::CONTENT_TYPE,
                "text/plain; version=0.0.4; charset=utf-8",
            )],
            text,
        )
    };
    let elsewhere = async || (StatusCode::NOT_FOUND, "profiler-agent serves /metrics\n");
    Router::new()
        .route("/metrics", get(scrape))
        .fallback(elsewhere)
}
