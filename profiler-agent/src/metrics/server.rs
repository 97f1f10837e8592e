//! The HTTP endpoint.

use std::sync::{Arc, Mutex, PoisonError};

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;

use super::Metrics;

/// Answers scrapes for as long as it is polled.
pub async fn serve(listener: TcpListener, metrics: Arc<Mutex<Metrics>>) -> std::io::Result<()> {
    let scrape = async move || {
        let text = metrics
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .render();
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
    axum::serve(
        listener,
        Router::new()
            .route("/metrics", get(scrape))
            .fallback(elsewhere),
    )
    .await
}
