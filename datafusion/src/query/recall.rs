//! Takes back the minimums that a query lent while it was idle.
//!
//! A query wakes in two places: where the host polls it, and where a table gives a batch. Both wait
//! here first, so no operator goes on without its workspace.

use std::task::{Context, Poll, ready};

use datafusion::common::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use memweir::{MemoryError, untracked};

use super::{Live, Query};

type Recalling = BoxFuture<'static, Result<(), MemoryError>>;

/// The query's latest recall. Any stream can drive it, since the host may stop polling the first.
pub(super) type LatestRecall = Option<WeakShared<Recalling>>;

/// One stream's wait.
#[derive(Default)]
pub(crate) struct Recall(Option<Shared<Recalling>>);

impl Recall {
    pub(crate) fn poll(&mut self, query: &Query, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.0.is_none() {
            self.0 = query.while_live(join_or_start)?;
        }
        let Some(recall) = &mut self.0 else { return Poll::Ready(Ok(())) };
        let outcome = ready!(recall.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(outcome.map_err(|refusal| query.explain(refusal)))
    }
}

fn join_or_start(live: &mut Live) -> Option<Shared<Recalling>> {
    let task = live.task.has_lent_minimum().then(|| live.task.clone())?;
    let latest = live.recall.as_ref().and_then(WeakShared::upgrade);
    let recall = latest.filter(|recall| recall.peek().is_none()).unwrap_or_else(|| {
        untracked(|| async move { task.recall_minimum().await }.boxed().shared())
    });
    live.recall = recall.downgrade();
    Some(recall)
}
