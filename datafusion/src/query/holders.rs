//! Says who holds a query's memory when it runs out.
//!
//! A batch is charged to the operator that allocated it, usually a scan. It stays alive because a
//! node above keeps it, or the host does, and the error must name that one.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::common::DataFusionError;
use memweir::error::{Holder, Limit, LimitReport};
use memweir::{Lock, MemoryError};

const HOST: &str = "batches that the host keeps";

#[derive(Debug, Default)]
pub(crate) struct Holders {
    /// By a node's label, the nearest node at or above it that cannot spill.
    keepers: HashMap<String, String>,
    output: Lock<Output>,
}

#[derive(Debug, Default)]
struct Output {
    /// A column of the first batch. A host that still has it is taken to have kept the rest.
    first: Option<Weak<dyn Array>>,
    bytes: usize,
}

impl Holders {
    pub(crate) fn new(keepers: HashMap<String, String>) -> Self {
        Self { keepers, output: Lock::default() }
    }

    pub(crate) fn note_output(&self, batch: &RecordBatch) {
        let output = &mut *self.output.lock();
        output.first = output.first.take().or_else(|| batch.columns().first().map(Arc::downgrade));
        if output.is_kept() {
            output.bytes = output.bytes.saturating_add(batch.get_array_memory_size());
        }
    }

    pub(crate) fn exhausted(&self, error: &MemoryError) -> DataFusionError {
        let message = error.to_string();
        DataFusionError::ResourcesExhausted(match error.limit_report() {
            Some(report) => message.replace(&report.to_string(), &self.describe(report.clone())),
            None => message,
        })
    }

    fn describe(&self, mut report: LimitReport) -> String {
        let mut holders = Vec::<(Holder, Option<String>)>::new();
        for mut holder in std::mem::take(&mut report.top_holders) {
            let advice = self.attribute(&mut holder, report.used_bytes);
            match holders.iter_mut().find(|(known, _)| known.label == holder.label) {
                Some((known, _)) => known.held_bytes += holder.held_bytes,
                None => holders.push((holder, advice)),
            }
        }
        holders.sort_by_key(|(holder, _)| Reverse(holder.held_bytes));
        let advice =
            holders.first().and_then(|(_, advice)| Some(format!("; {}", advice.as_ref()?)));
        report.top_holders = holders.into_iter().map(|(holder, _)| holder).collect();
        let description = match report.limit {
            Limit::Task => format!("{}; raise the session's `query_limit`", report.facts()),
            _ => report.to_string(),
        };
        description + &advice.unwrap_or_default()
    }

    /// Renames `holder` for whoever keeps its bytes alive, and returns what would make them fewer.
    fn attribute(&self, holder: &mut Holder, used_bytes: usize) -> Option<String> {
        // The query's own trackers are labelled `query/node` or `query/node: operator`.
        let Some((_, tracker)) = holder.label.rsplit_once('/') else {
            let is_another = holder.task_id == 0
                || holder.label.starts_with(&format!("task {}", holder.task_id));
            let advice = "or close open streams, and drop the results and tables kept in memory";
            return is_another.then(|| advice.to_owned());
        };
        let node = tracker.split_once(':').map_or(tracker, |(node, _)| node);
        if let Some(keeper) = self.keepers.get(node) {
            holder.label = format!("{keeper} with its input");
            return Some(format!("or give {keeper} fewer or narrower rows, since it cannot spill"));
        }
        let output = self.output.lock();
        (output.is_kept() && output.bytes > used_bytes / 2).then(|| {
            holder.label = HOST.to_owned();
            "or read the result as a stream, and drop each batch".to_owned()
        })
    }
}

impl Output {
    fn is_kept(&self) -> bool {
        self.first.as_ref().is_some_and(|column| column.strong_count() > 0)
    }
}
