//! Plan nodes that run none of memweir's operators: the wrapper that tracks each of DataFusion's
//! nodes, and those that only choose which input partitions to execute.

mod broadcast;
mod pad;
mod pass_through;
mod subqueries;
mod tracked;

pub(crate) use broadcast::Broadcast;
pub(crate) use pad::Pad;
pub(crate) use pass_through::PassThrough;
pub(crate) use tracked::TrackedExec;
