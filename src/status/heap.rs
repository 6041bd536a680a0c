//! `/heap.json` and `/heap.pb.gz`: one task's heap profile, for the page and for pprof's tools.

use std::collections::HashMap;

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use memweir_tracker::{Frame, HeapProfile, ProfileMoment, untracked};
use serde::{Deserialize, Serialize};

use super::{internal_error, respond};
use crate::Runtime;

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Wanted {
    task: u64,
    #[serde(default)]
    moment: Moment,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Moment {
    #[default]
    Live,
    Peak,
    Failure,
}

impl Moment {
    fn with_name(self) -> (ProfileMoment, &'static str) {
        match self {
            Self::Live => (ProfileMoment::Live, "live"),
            Self::Peak => (ProfileMoment::Peak, "peak"),
            Self::Failure => (ProfileMoment::Failure, "failure"),
        }
    }
}

#[derive(Serialize)]
struct HeapReport<'a> {
    /// Whether sampling is on, for the runtime or for this task.
    sampling: bool,
    /// Each frame once, since stacks share most of theirs.
    frames: Vec<FrameReport<'a>>,
    /// `None` if there is no such profile.
    sites: Option<Vec<SiteReport<'a>>>,
}

#[derive(Serialize)]
struct FrameReport<'a> {
    function: &'a str,
    file: Option<&'a str>,
    line: Option<u32>,
}

#[derive(Serialize)]
struct SiteReport<'a> {
    bytes: usize,
    operator: Option<&'a str>,
    /// Places in `frames`, innermost first.
    stack: Vec<usize>,
}

impl<'a> HeapReport<'a> {
    fn new(profile: Option<&'a HeapProfile>, sampling: bool) -> Self {
        let (mut frames, mut places) = (Vec::new(), HashMap::new());
        let mut place_of = |frame: &'a Frame| {
            *places.entry(frame).or_insert_with(|| {
                let (function, file) = (&*frame.function, frame.file.as_deref());
                frames.push(FrameReport { function, file, line: frame.line });
                frames.len() - 1
            })
        };
        let sites = profile.map(|profile| {
            let sites = profile.sites().iter().map(|site| SiteReport {
                bytes: site.bytes,
                operator: site.operator.as_deref(),
                stack: site.frames.iter().map(&mut place_of).collect(),
            });
            sites.collect()
        });
        Self { sampling, frames, sites }
    }
}

/// Reading the program's symbols blocks, so it is kept off the server's async threads.
async fn blocking(answer: impl FnOnce() -> Response + Send + 'static) -> Response {
    let answer = untracked(|| tokio::task::spawn_blocking(|| untracked(answer)));
    answer.await.map_err(internal_error).into_response()
}

pub(super) async fn json(State(runtime): State<Runtime>, Query(wanted): Query<Wanted>) -> Response {
    blocking(move || {
        let profile = runtime.heap_profile(wanted.task, wanted.moment.with_name().0);
        let sampling = runtime.is_heap_sampling() || runtime.is_task_heap_sampling(wanted.task);
        let json = serde_json::to_string(&HeapReport::new(profile.as_ref(), sampling));
        respond("application/json", json.map_err(internal_error))
    })
    .await
}

pub(super) async fn pprof(
    State(runtime): State<Runtime>,
    Query(wanted): Query<Wanted>,
) -> Response {
    blocking(move || {
        let (task, (moment, name)) = (wanted.task, wanted.moment.with_name());
        let Some(profile) = runtime.heap_profile(task, moment) else {
            let why = format!(
                "task {task} has no {name} heap profile: it was not sampled, had no such moment, \
                 or ended too long ago"
            );
            return respond("text/plain; charset=utf-8", (StatusCode::NOT_FOUND, why));
        };
        let file = format!("attachment; filename=\"task-{task}-{name}.pb.gz\"");
        respond("application/gzip", ([(header::CONTENT_DISPOSITION, file)], profile.to_pprof()))
    })
    .await
}
