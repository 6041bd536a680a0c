//! A `tower` layer that gives each HTTP request a task.
//!
//! The task lasts from the request's head to the end of its response body. The handler runs under
//! [`run`](crate::MemTracker::run), and finds its [`Task`](crate::Task) in the request's extensions, or through
//! [`Task::current`](crate::Task::current).
//!
//! ```
//! use std::time::Duration;
//!
//! use axum::{Extension, Router, routing::get};
//! use memweir::{Runtime, Task, tower::TaskLayer};
//!
//! async fn used(Extension(task): Extension<Task>) -> String {
//!     task.used_bytes().to_string()
//! }
//!
//! fn app(runtime: &Runtime) -> Router {
//!     let tasks = TaskLayer::new(runtime).limit(16 << 20).timeout(Duration::from_secs(5));
//!     Router::new().route("/", get(used)).layer(tasks)
//! }
//! ```

mod request;
mod response;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::{Body, Frame};
use memweir_tracker::{MemoryError, TaskBuilder, TaskOutcome};
pub use request::RequestBody;
pub use response::ResponseBody;
use tower_layer::Layer;
use tower_service::Service;

use crate::runtime::Runtime;
use response::CancelOnDrop;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

/// A label is kept outside its task's limit, and a client chooses the path.
const LABEL_BYTES: usize = 256;

/// Runs each request in a task of its own.
///
/// A request whose task cannot start, or is stopped before the handler has answered, gets a 503. Its
/// body is the [`MemoryError`] as plain text, and the error is in its extensions too.
#[derive(Clone)]
pub struct TaskLayer {
    describe: Arc<dyn Fn(&Parts) -> TaskBuilder + Send + Sync>,
}

impl TaskLayer {
    /// Each request is a query of `runtime`, labelled with its method and path.
    pub fn new(runtime: &Runtime) -> Self {
        let runtime = runtime.clone();
        Self::from_fn(move |request| {
            let label = format!("{} {}", request.method, request.uri.path());
            runtime.query(&label[..label.floor_char_boundary(LABEL_BYTES)])
        })
    }

    /// `describe` chooses each request's label, limit, group and so on.
    pub fn from_fn(describe: impl Fn(&Parts) -> TaskBuilder + Send + Sync + 'static) -> Self {
        Self { describe: Arc::new(describe) }
    }

    /// Sets [`TaskBuilder::limit`] for every request.
    #[must_use]
    pub fn limit(self, limit_bytes: usize) -> Self {
        Self::from_fn(move |request| (self.describe)(request).limit(limit_bytes))
    }

    /// Sets [`TaskBuilder::timeout`] for every request. It covers the response body too.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self::from_fn(move |request| (self.describe)(request).timeout(timeout))
    }
}

impl<S> Layer<S> for TaskLayer {
    type Service = TaskService<S>;

    fn layer(&self, inner: S) -> TaskService<S> {
        TaskService { inner, layer: self.clone() }
    }
}

impl fmt::Debug for TaskLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskLayer").finish_non_exhaustive()
    }
}

/// The service that [`TaskLayer`] makes.
#[derive(Clone, Debug)]
pub struct TaskService<S> {
    inner: S,
    layer: TaskLayer,
}

impl<S, In, Out> Service<Request<In>> for TaskService<S>
where
    S: Service<Request<RequestBody<In>>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    In: Send + 'static,
    Out: Body + Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The task may queue, so the future takes the service that was polled ready.
        let unready = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, unready);
        let (mut head, body) = request.into_parts();
        let builder = (self.layer.describe)(&head);
        Box::pin(async move {
            let task = match builder.start_async().await {
                Ok(task) => task,
                Err(error) => return Ok(unavailable(error)),
            };
            let (unfinished, is_head) = (CancelOnDrop::new(&task), head.method == Method::HEAD);
            head.extensions.insert(task.clone());
            let request = Request::from_parts(head, RequestBody::new(&task, body));
            match task.run(async move { inner.call(request).await }).await {
                Ok(Ok(response)) => Ok(ResponseBody::wrap(response, is_head, &task, unfinished)),
                Ok(Err(error)) => {
                    task.cancel_as(TaskOutcome::Failed, "the service returned an error");
                    Err(error)
                }
                Err(error) => Ok(unavailable(error)),
            }
        })
    }
}

fn unavailable<B>(error: MemoryError) -> Response<ResponseBody<B>> {
    let mut response = Response::new(ResponseBody::text(format!("{error}\n")));
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    // The text holds the label, and so the client's path.
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.extensions_mut().insert(error);
    response
}
