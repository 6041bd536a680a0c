//! Response bodies, polled as hyper polls them for a client that may stop reading.

use std::convert::Infallible;
use std::future::poll_fn;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::HeaderMap;
use axum::routing::get;
use axum::{Extension, Router};
use futures::stream;
use http_body::{Body as _, Frame};
use memweir::MemTracker;
use memweir::history::TaskOutcome;
use memweir::tower::TaskLayer;
use tokio::task::yield_now;

use super::layer::{fetch, last_outcome, streamed};
use super::*;

/// The body of a response, and the scope of its task.
async fn respond(
    runtime: &Runtime,
    length: Option<usize>,
    body: impl Fn() -> Body + Clone + Send + Sync + 'static,
) -> (Body, MemTracker) {
    let handler = move |Extension(task): Extension<Task>| async move {
        (Extension(task.detached()), length.map(|bytes| [("content-length", bytes)]), body())
    };
    let layer = TaskLayer::new(runtime).limit(16 * MIB);
    let mut app = Router::new().route("/", get(handler)).layer(layer);
    let (mut head, body) = fetch(&mut app, "/").await.into_parts();
    (body, head.extensions.remove().unwrap())
}

async fn next(body: &mut Body) -> Option<Result<Frame<Bytes>, axum::Error>> {
    poll_fn(|cx| Pin::new(&mut *body).poll_frame(cx)).await
}

async fn data(body: &mut Body) -> Bytes {
    next(body).await.unwrap().unwrap().into_data().unwrap()
}

/// One yield runs a watcher that is due, since the test has one thread.
async fn stop(scope: &MemTracker) {
    scope.task().unwrap().cancel("too slow");
    yield_now().await;
}

/// A body whose frames come from a function.
struct Frames<F>(F);

impl<F: FnMut() -> Option<Frame<Bytes>> + Unpin> http_body::Body for Frames<F> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready((self.0)().map(Ok))
    }
}

#[tokio::test]
async fn a_task_that_stops_during_the_last_poll_breaks_its_response_off() {
    let runtime = runtime();
    let ends: [fn() -> Option<Frame<Bytes>>; 3] =
        [|| None, || Some(Frame::trailers(HeaderMap::new())), || Some(Frame::data("ab".into()))];
    let stops: [(fn(), _); 2] = [
        (|| Task::current().unwrap().cancel("enough"), TaskOutcome::Cancelled),
        (|| drop(block(40)), TaskOutcome::OutOfMemory),
    ];
    for (end, (stop, outcome)) in ends.into_iter().flat_map(|end| stops.map(|stop| (end, stop))) {
        let last_poll = move || {
            stop();
            end()
        };
        let (mut body, _) = respond(&runtime, Some(2), move || Body::new(Frames(last_poll))).await;
        assert!(matches!(next(&mut body).await, Some(Err(_))) && !body.is_end_stream());
        drop(body);
        assert_eq!(last_outcome(&runtime), outcome);
    }
}

#[tokio::test]
async fn a_task_ends_with_its_last_frame_though_the_server_keeps_the_body() {
    let runtime = runtime();
    let (mut body, _) = respond(&runtime, None, || "ab".into()).await;
    assert_eq!(data(&mut body).await, "ab");
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);
    assert!(body.is_end_stream() && next(&mut body).await.is_none());

    let (body, _) = respond(&runtime, None, Body::empty).await;
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);
    assert!(body.is_end_stream());
}

#[tokio::test]
async fn trailers_follow_the_last_byte_of_a_known_length() {
    let runtime = runtime();
    let frames = || {
        let mut frames = [Frame::data("ab".into()), Frame::trailers(HeaderMap::new())].into_iter();
        Body::new(Frames(move || frames.next()))
    };
    let (mut body, _) = respond(&runtime, Some(2), frames).await;
    assert_eq!(data(&mut body).await, "ab");
    assert!(!body.is_end_stream() && next(&mut body).await.unwrap().unwrap().is_trailers());
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);
}

#[tokio::test]
async fn a_small_response_that_stalls_does_not_keep_a_stopped_task() {
    let runtime = runtime();
    for frames in 0..=2 {
        let two = || streamed(stream::iter([vec![1], vec![2]]));
        let (mut body, scope) = respond(&runtime, Some(2), two).await;
        for _ in 0..frames {
            data(&mut body).await;
        }
        stop(&scope).await;
        assert_eq!(last_outcome(&runtime), TaskOutcome::Cancelled);
        assert!(matches!(next(&mut body).await, Some(Err(_))));
    }
}

#[tokio::test]
async fn the_watcher_wakes_the_connection_whose_body_it_drops() {
    let (runtime, woken) = (runtime(), Woken::new());
    let (mut body, scope) = respond(&runtime, None, || streamed(stream::pending())).await;
    assert!(woken.with(|cx| Pin::new(&mut body).poll_frame(cx)).is_pending());
    scope.task().unwrap().cancel("too slow");
    // The cancellation's own wake-up is lost if the watcher comes first.
    woken.0.store(false, SeqCst);
    yield_now().await;
    assert!(woken.is_woken() && matches!(next(&mut body).await, Some(Err(_))));
}

#[tokio::test]
async fn the_frames_that_a_server_holds_keep_no_large_block_alive() {
    let runtime = runtime();
    let bodies: [fn() -> Body; 2] =
        [|| block(15).into(), || Bytes::from(block(15)).slice(..9).into()];
    for body in bodies {
        let (mut body, scope) = respond(&runtime, None, body).await;
        let held = data(&mut body).await;
        if !body.is_end_stream() {
            stop(&scope).await;
        }
        assert!(held.len() <= 16 << 10 && scope.used_bytes() < MIB);
        assert!(runtime.active_tasks().is_empty());
    }
}

#[tokio::test]
async fn a_large_frame_arrives_whole_and_its_length_stays_exact() {
    let runtime = runtime();
    let bytes = || (0..100_000u32).map(|index| (index % 251) as u8).collect::<Vec<_>>();
    let (mut body, _) = respond(&runtime, None, move || bytes().into()).await;
    let first = data(&mut body).await;
    assert_eq!(body.size_hint().exact(), Some(100_000 - first.len() as u64));
    assert_eq!([first, to_bytes(body, MIB).await.unwrap()].concat(), bytes());
    assert_eq!(last_outcome(&runtime), TaskOutcome::Finished);

    let (mut body, _) = respond(&runtime, None, move || bytes().into()).await;
    data(&mut body).await;
    drop(body);
    assert_eq!(last_outcome(&runtime), TaskOutcome::Cancelled);
}
