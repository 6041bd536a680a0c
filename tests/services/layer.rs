use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Request, StatusCode};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures::{StreamExt, stream};
use memweir::history::TaskOutcome;
use memweir::tower::TaskLayer;
use tower_service::Service;

use super::*;

pub fn streamed(frames: impl stream::Stream<Item = Vec<u8>> + Send + 'static) -> Body {
    Body::from_stream(frames.map(Ok::<_, Infallible>))
}

fn app(layer: TaskLayer) -> Router {
    let whoami = async |Extension(task): Extension<Task>| {
        assert_eq!(Task::current().unwrap().id(), task.id());
        format!("{} {:?}", task.label(), task.limit_bytes())
    };
    let upload = async |body: Body| match to_bytes(body, usize::MAX).await {
        Ok(bytes) => (StatusCode::OK, bytes),
        Err(_) => (StatusCode::BAD_REQUEST, Bytes::new()),
    };
    let leak = async || {
        let mut kept = Vec::new();
        streamed(stream::repeat_with(move || {
            kept.push(block(1));
            vec![1]
        }))
    };
    let abandon = async || {
        drop(memweir::tokio::spawn(async { (block(2), pending::<()>().await) }));
        pending::<()>().await
    };
    let three = || streamed(stream::repeat_with(|| b"ab".to_vec()).take(3));
    Router::new()
        .route("/who/{name}", get(whoami))
        .route("/upload", post(upload))
        .route("/spike", get(async || block(40).len().to_string()))
        .route("/abandon", get(abandon))
        .route("/leak", get(leak))
        .route("/silent", get(async || streamed(stream::pending())))
        .route("/three", get(move || async move { three() }))
        .route("/sized", get(move || async move { ([("content-length", "6")], three()) }))
        .layer(layer)
}

fn request(method: &str, path: &str, body: Body) -> Request<Body> {
    Request::builder().method(method).uri(path).body(body).unwrap()
}

pub async fn fetch(app: &mut Router, path: &str) -> Response {
    app.call(request("GET", path, Body::empty())).await.unwrap()
}

async fn text(response: Response) -> String {
    String::from_utf8(to_bytes(response.into_body(), MIB).await.unwrap().into()).unwrap()
}

fn setup() -> (Runtime, Router) {
    let runtime = runtime();
    let app = app(TaskLayer::new(&runtime).limit(8 * MIB));
    (runtime, app)
}

/// The outcome of the task that ended last, once none is running.
#[track_caller]
pub fn last_outcome(runtime: &Runtime) -> TaskOutcome {
    assert!(runtime.active_tasks().is_empty());
    runtime.history().ended_tasks.iter().max_by_key(|task| task.id).unwrap().outcome
}

#[tokio::test]
async fn a_handler_reaches_a_task_whose_label_is_short_and_has_no_query() {
    let (runtime, mut app) = setup();
    assert_eq!(text(fetch(&mut app, "/who/a?key=b").await).await, "GET /who/a Some(8388608)");
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);
    assert!(text(fetch(&mut app, &format!("/who/{}", "é".repeat(5000))).await).await.len() < 300);
}

#[tokio::test]
async fn a_request_that_passes_its_limit_gets_a_503_that_says_why() {
    let (runtime, mut app) = setup();
    let response = fetch(&mut app, "/spike").await;
    assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(response.headers()["content-type"], "text/plain; charset=utf-8");
    assert_own_limit(response.extensions().get().unwrap());
    assert!(text(response).await.starts_with("task \"GET /spike\" went past its own limit"));
    assert_eq!(last_outcome(&runtime), TaskOutcome::OutOfMemory);
}

#[tokio::test]
async fn a_request_that_cannot_start_or_times_out_gets_a_503() {
    let runtime = runtime();
    let mut hurried = app(TaskLayer::new(&runtime).timeout(Duration::from_millis(20)));
    assert_eq!(fetch(&mut hurried, "/abandon").await.status(), StatusCode::SERVICE_UNAVAILABLE);

    let runtime = super::runtime();
    let cache = runtime.task(memweir::TaskKind::Global, "cache").start().unwrap();
    let (held, tasks) = (cache.try_reserve(255 * MIB).unwrap(), runtime.clone());
    let mut app = app(TaskLayer::from_fn(move |_| tasks.query("big").minimum(8 * MIB)));
    assert_eq!(fetch(&mut app, "/who/a").await.status(), StatusCode::SERVICE_UNAVAILABLE);
    drop(held);
    assert_eq!(text(fetch(&mut app, "/who/a").await).await, "big None");
}

#[tokio::test]
async fn an_upload_is_charged_though_the_server_allocated_its_frames() {
    let (runtime, mut app) = setup();
    let frame = Bytes::from(vec![7; 64 << 10]);
    let mut upload = |frames| {
        let frames = stream::repeat(Ok::<_, Infallible>(frame.clone())).take(frames);
        app.call(request("POST", "/upload", Body::from_stream(frames)))
    };
    assert_eq!(text(upload(3).await.unwrap()).await.as_bytes(), frame.repeat(3));
    assert_eq!(upload(usize::MAX).await.unwrap().status(), StatusCode::SERVICE_UNAVAILABLE);
    assert!(runtime.peak_bytes() < 9 * MIB);
}

#[tokio::test]
async fn a_response_body_that_grows_or_is_cancelled_ends_with_an_error() {
    let (runtime, mut app) = setup();
    let response = fetch(&mut app, "/leak").await;
    assert_eq!(response.status(), StatusCode::OK);
    let error = to_bytes(response.into_body(), 100).await.unwrap_err();
    assert!(error.to_string().contains("its own limit"), "{error}");
    assert_eq!(last_outcome(&runtime), TaskOutcome::OutOfMemory);

    let keep =
        async |Extension(task): Extension<Task>| (Extension(task), streamed(stream::pending()));
    let mut app = Router::new().route("/", get(keep)).layer(TaskLayer::new(&runtime));
    let (head, body) = fetch(&mut app, "/").await.into_parts();
    let (mut reading, woken) = (std::pin::pin!(to_bytes(body, 100)), Woken::new());
    assert!(woken.poll(reading.as_mut()).is_pending());
    head.extensions.get::<Task>().unwrap().cancel("enough");
    assert!(woken.is_woken() && matches!(woken.poll(reading), Poll::Ready(Err(_))));
}

#[tokio::test]
async fn a_task_lasts_as_long_as_its_body_and_is_cancelled_only_if_that_is_cut_short() {
    let (runtime, mut app) = setup();
    let response = fetch(&mut app, "/three").await;
    assert_eq!(runtime.active_tasks().len(), 1);
    assert_eq!(text(response).await, "ababab");
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);

    for (frames, outcome) in [(3, TaskOutcome::Finished), (2, TaskOutcome::Cancelled)] {
        let body = fetch(&mut app, "/sized").await.into_body();
        assert_eq!(body.into_data_stream().take(frames).count().await, frames);
        assert_eq!(last_outcome(&runtime), outcome);
    }
    drop(app.call(request("HEAD", "/silent", Body::empty())).await);
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);
}

#[tokio::test]
async fn a_stopped_task_frees_a_body_that_nobody_reads() {
    let runtime = runtime();
    let rows = async |Extension(task): Extension<Task>| {
        (Extension(task.detached()), streamed(stream::iter([block(4), block(4)])))
    };
    let mut app = Router::new().route("/", get(rows)).layer(TaskLayer::new(&runtime));
    let (head, body) = fetch(&mut app, "/").await.into_parts();
    assert_eq!(runtime.used_bytes() / MIB, 8);
    head.extensions.get::<memweir::MemTracker>().unwrap().task().unwrap().cancel("too slow");
    while !runtime.active_tasks().is_empty() {
        tokio::task::yield_now().await;
    }
    assert!(runtime.used_bytes() < MIB);
    assert!(to_bytes(body, usize::MAX).await.unwrap_err().to_string().contains("too slow"));
}

#[tokio::test]
async fn a_dropped_request_stops_the_work_that_it_spawned() {
    let (runtime, mut app) = setup();
    let mut response = Box::pin(fetch(&mut app, "/abandon"));
    assert!(Woken::new().poll(response.as_mut()).is_pending());
    while runtime.used_bytes() < 2 * MIB {
        tokio::task::yield_now().await;
    }
    drop(response);
    while !runtime.active_tasks().is_empty() {
        tokio::task::yield_now().await;
    }
    assert_eq!(last_outcome(&runtime), TaskOutcome::Cancelled);
    assert!(runtime.used_bytes() < MIB);
}
