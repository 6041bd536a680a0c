//! Which copy of a plan, and which memweir query, each executed partition runs in.
//!
//! DataFusion's nodes keep state in the plan, and can give each partition once. An [`Execution`] is
//! one copy of that state. A partition joins one that has yet to give it, and else starts another.
//! The rule has seen to it that a partition has the same rows in every copy.
//!
//! An execution has a query while any of its partitions is open.

mod admission;
mod copy;
mod stream;

use std::sync::{Arc, Weak};

use admission::{Admission, Admitted, admit};
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlanProperties;
use memweir::Lock;
pub(crate) use stream::PartitionStream;

use crate::Node;
use crate::query::IsAlone;
use crate::session::Session;

/// The executions of one copy of a plan that the host holds.
#[derive(Debug, Default)]
pub(crate) struct Executions {
    /// Those that have partitions open, or to give. `None` before the first.
    own: Lock<Option<Vec<Arc<Execution>>>>,
    /// Those of all the host's copies, which share some state. `None` before the first.
    all: Arc<Lock<Option<Vec<Weak<Execution>>>>>,
}

impl Executions {
    pub(crate) fn of_a_copy(&self) -> Self {
        Self { own: Lock::default(), all: Arc::clone(&self.all) }
    }

    pub(crate) fn open(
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
            // Partitions that were asked for together should share a query.
            own.sort_by_key(|execution| execution.host.as_ptr() != Arc::as_ptr(&host));
            let joined = own.iter().find_map(|execution| execution.open(partition, session, &host));
            if let Some(stream) = joined {
                return Ok(stream);
            }
        }

        // One that is idle must not go on, since the state that it shares is about to be reset.
        let others = all.iter().flatten().filter_map(Weak::upgrade);
        let mut others: Vec<_> = others.filter(|other| other.close_if_idle()).collect();
        own.iter_mut().for_each(|own| own.retain(|execution| execution.close_if_idle()));
        let is_alone = others.is_empty();
        for other in &others {
            *other.is_alone.lock() = false;
        }
        let copy = all.is_some().then(|| copy::unused(plan, !is_alone)).transpose()?;
        let execution = Arc::new(Execution {
            host: Arc::downgrade(&host),
            is_alone: Arc::new(Lock::new(is_alone)),
            state: Lock::new(State {
                // The first runs the host's own nodes, where the host looks for their metrics.
                plan: copy.filter(|_| own.is_some()).or_else(|| Some(Arc::clone(plan))),
                is_given: vec![false; partitions],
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
    is_alone: IsAlone,
    state: Lock<State>,
}

#[derive(Debug)]
struct State {
    /// `None` once it gives no more partitions.
    plan: Option<Node>,
    is_given: Vec<bool>,
    open_streams: usize,
    admission: Option<Admission>,
}

impl State {
    fn admitted(&self) -> Option<&Admitted> {
        self.admission.as_ref()?.peek()?.as_deref().ok()
    }
}

impl Execution {
    /// `None` if it cannot give `partition`.
    fn open(
        self: &Arc<Self>,
        partition: usize,
        session: &Arc<Session>,
        host: &Arc<TaskContext>,
    ) -> Option<PartitionStream> {
        let state = &mut *self.state.lock();
        if state.is_given[partition] || state.admitted().is_some_and(Admitted::has_failed) {
            return None;
        }
        let plan = state.plan.clone()?;
        state.is_given[partition] = true;
        state.plan.take_if(|_| !state.is_given.contains(&false));
        state.open_streams += 1;
        let admission = state.admission.get_or_insert_with(|| {
            let is_alone = Arc::clone(&self.is_alone);
            admit(Arc::clone(&plan), Arc::clone(session), Arc::clone(host), is_alone)
        });
        Some(PartitionStream::new(plan, partition, admission.clone(), Open(Arc::clone(self))))
    }

    /// Gives no more partitions, unless one is open. Says whether one is.
    fn close_if_idle(&self) -> bool {
        // Ending a query takes other locks, so it happens after this one is released.
        let _released = match &mut *self.state.lock() {
            state if state.open_streams > 0 => return true,
            state => (state.plan.take(), state.admission.take()),
        };
        false
    }
}

/// Counts one open partition.
struct Open(Arc<Execution>);

impl Drop for Open {
    fn drop(&mut self) {
        // Ending a query takes other locks, so it happens after this one is released.
        let _released = {
            let state = &mut *self.0.state.lock();
            state.open_streams -= 1;
            if state.open_streams > 0 {
                return;
            }
            // What was cut short in the plan's nodes cannot be taken up again.
            let is_cut_short = state.admitted().is_some_and(Admitted::is_cut_short);
            let plan = state.plan.take_if(|_| is_cut_short);
            let is_needed =
                state.plan.is_some() && state.admitted().is_some_and(Admitted::is_in_use);
            (plan, state.admission.take_if(|_| !is_needed))
        };
    }
}
