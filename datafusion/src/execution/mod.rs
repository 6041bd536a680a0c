//! Decides which copy of a plan, and which memweir query, each executed partition runs in.
//!
//! DataFusion's nodes keep state in the plan, so each partition can be executed only once. An
//! [`Execution`] is one copy of that state. A partition joins an execution that has not opened it
//! yet, or else starts a new one. The optimizer ensures that a partition has the same rows in every
//! copy.
//!
//! An execution has a query while any of its partitions is open.

mod admission;
mod copy;
mod root;
mod stream;

use std::sync::{Arc, Weak};

use admission::{Admission, AdmittedQuery, admit};
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlanProperties;
use memweir::Lock;
pub(crate) use root::QueryExec;
use stream::PartitionStream;

use crate::Node;
use crate::query::IsExclusive;
use crate::session::Session;

/// The executions of one `QueryExec`. The host may hold several copies of that node.
#[derive(Debug, Default)]
struct Executions {
    /// This node's executions that have open or unopened partitions. `None` before the first.
    own: Lock<Option<Vec<Arc<Execution>>>>,
    /// The executions of all copies, which share some state. `None` before the first.
    all: Arc<Lock<Option<Vec<Weak<Execution>>>>>,
}

impl Executions {
    fn for_plan_copy(&self) -> Self {
        Self { own: Lock::default(), all: Arc::clone(&self.all) }
    }

    fn open(
        &self,
        plan: &Node,
        partition: usize,
        session: &Arc<Session>,
        host: Arc<TaskContext>,
    ) -> Result<PartitionStream> {
        let partitions = plan.output_partitioning().partition_count();
        if partition >= partitions {
            return internal_err!("there is no partition {partition} among {partitions}");
        }
        let (all, own) = (&mut *self.all.lock(), &mut *self.own.lock());
        if let Some(own) = own {
            // Prefer an execution with the same context, so that partitions opened together share a
            // query.
            own.sort_by_key(|execution| execution.host.as_ptr() != Arc::as_ptr(&host));
            let joined = own.iter().find_map(|execution| execution.open(partition, session, &host));
            if let Some(stream) = joined {
                return Ok(stream);
            }
        }

        // Idle executions are closed, since the state that they share is about to be reset.
        let others = all.iter().flatten().filter_map(Weak::upgrade);
        let mut others: Vec<_> = others.filter(|other| other.close_if_idle()).collect();
        own.iter_mut().for_each(|own| own.retain(|execution| execution.close_if_idle()));
        let is_exclusive = others.is_empty();
        others.iter().for_each(|other| other.stop_publishing());
        let copy = all.is_some().then(|| copy::fresh(plan, !is_exclusive)).transpose()?;
        let execution = Arc::new(Execution {
            host: Arc::downgrade(&host),
            is_exclusive: Arc::new(Lock::new(is_exclusive)),
            state: Lock::new(State {
                // The first execution uses the host's own nodes, where the host looks for metrics.
                plan: copy.filter(|_| own.is_some()).or_else(|| Some(Arc::clone(plan))),
                is_opened: vec![false; partitions],
                open_streams: 0,
                admission: None,
            }),
        });
        let stream = execution.open(partition, session, &host);
        others.push(Arc::clone(&execution));
        *all = Some(others.iter().map(Arc::downgrade).collect());
        own.get_or_insert_default().push(execution);
        stream.map_or_else(|| internal_err!("a new execution lacks partition {partition}"), Ok)
    }
}

#[derive(Debug)]
struct Execution {
    /// The context of its first partition.
    host: Weak<TaskContext>,
    is_exclusive: IsExclusive,
    state: Lock<State>,
}

#[derive(Debug)]
struct State {
    /// `None` once no more partitions can be opened.
    plan: Option<Node>,
    is_opened: Vec<bool>,
    open_streams: usize,
    admission: Option<Admission>,
}

impl State {
    fn admitted(&self) -> Option<&AdmittedQuery> {
        self.admission.as_ref()?.peek()?.as_deref().ok()
    }
}

impl Execution {
    /// `None` if `partition` cannot be opened in this execution.
    fn open(
        self: &Arc<Self>,
        partition: usize,
        session: &Arc<Session>,
        host: &Arc<TaskContext>,
    ) -> Option<PartitionStream> {
        let state = &mut *self.state.lock();
        if state.is_opened[partition] || state.admitted().is_some_and(AdmittedQuery::has_failed) {
            return None;
        }
        let plan = state.plan.clone()?;
        state.is_opened[partition] = true;
        state.plan.take_if(|_| !state.is_opened.contains(&false));
        state.open_streams += 1;
        let admission = state.admission.get_or_insert_with(|| {
            let is_exclusive = Arc::clone(&self.is_exclusive);
            admit(Arc::clone(&plan), Arc::clone(session), Arc::clone(host), is_exclusive)
        });
        Some(PartitionStream::new(
            plan,
            partition,
            admission.clone(),
            OpenPartition(Arc::clone(self)),
        ))
    }

    /// Its drivers stop only between turns, and by then the next execution may have reset the filters.
    fn stop_publishing(&self) {
        *self.is_exclusive.lock() = false;
    }

    /// Closes the execution unless a partition is open. Returns whether one is.
    fn close_if_idle(&self) -> bool {
        // Ending a query takes other locks, so it happens after this one is released.
        let _released = match &mut *self.state.lock() {
            state if state.open_streams > 0 => return true,
            state => {
                self.stop_publishing();
                (state.plan.take(), state.admission.take())
            }
        };
        false
    }
}

/// Counts as one of `open_streams` until it is dropped.
struct OpenPartition(Arc<Execution>);

impl Drop for OpenPartition {
    fn drop(&mut self) {
        // Ending a query takes other locks, so it happens after this one is released.
        let _released = {
            let state = &mut *self.0.state.lock();
            state.open_streams -= 1;
            if state.open_streams > 0 {
                return;
            }
            // After a failure or a dropped stream, the state in the plan's nodes cannot be resumed.
            let is_aborted = state.admitted().is_some_and(AdmittedQuery::is_aborted);
            let plan = state.plan.take_if(|_| is_aborted);
            if state.plan.is_none() {
                self.0.stop_publishing();
            }
            let is_needed = state.plan.is_some()
                && state.admitted().is_some_and(AdmittedQuery::is_still_needed);
            (plan, state.admission.take_if(|_| !is_needed))
        };
    }
}
