//! A live, read-only view of a [`Runtime`], to mount in a host's own axum server.
//!
//! | Path | Serves |
//! |---|---|
//! | `/` | The page. It refreshes itself, and loads nothing but its own data |
//! | `/snapshot.json` | That data |
//! | `/heap.json?task=ID`, `/heap.pb.gz?task=ID` | A task's heap profile, for the page and for pprof |
//! | `/metrics` | Prometheus metrics, with no label per task |
//!
//! ```no_run
//! # async fn serve(runtime: memweir::Runtime) -> std::io::Result<()> {
//! let app = axum::Router::new().nest_service("/memory", memweir::status::router(&runtime));
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:9090").await?, app).await
//! # }
//! ```
//!
//! It has no login, and it shows tasks' labels and the program's symbols. Keep it on loopback, or
//! behind the host's own authentication. It costs nothing between requests, and charges no task
//! during one.

mod heap;
mod metrics;
mod report;
mod selection;
mod spill;

use std::fmt::Display;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use memweir_tracker::untracked;

use self::report::Report;
use self::selection::Selection;
use crate::Runtime;

/// One document, so that no link can break under a path prefix.
const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("page/text.js"),
    include_str!("page/dom.js"),
    include_str!("page/chart.js"),
    include_str!("page/selection.js"),
    include_str!("page/flame.js"),
    include_str!("page/heap.js"),
    include_str!("page/tasks.js"),
    include_str!("page/panels.js"),
    include_str!("page/main.js"),
    "</script>\n",
);

/// The page may only talk to its own server, and the browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; \
    script-src 'unsafe-inline'; style-src 'unsafe-inline'; require-trusted-types-for 'script'";

/// The page, its JSON and the metrics of `runtime`, which the router keeps alive.
///
/// Under a prefix, mount it with `nest_service`, which answers with and without a trailing slash.
pub fn router<S: Clone + Send + Sync + 'static>(runtime: &Runtime) -> Router<S> {
    Router::new()
        .route("/", get(page))
        .route("/snapshot.json", get(snapshot))
        .route("/heap.json", get(heap::json))
        .route("/heap.pb.gz", get(heap::pprof))
        .route("/metrics", get(metrics))
        .with_state(runtime.clone())
}

async fn page() -> Response {
    respond("text/html; charset=utf-8", PAGE)
}

async fn snapshot(State(runtime): State<Runtime>, Query(selection): Query<Selection>) -> Response {
    untracked(|| {
        let json = serde_json::to_string(&Report::read(&runtime, &selection));
        respond("application/json", json.map_err(internal_error))
    })
}

async fn metrics(State(runtime): State<Runtime>) -> Response {
    untracked(|| respond(metrics::CONTENT_TYPE, metrics::text(&runtime).map_err(internal_error)))
}

fn internal_error(error: impl Display) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

fn respond(content_type: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
    ];
    (headers, body).into_response()
}
