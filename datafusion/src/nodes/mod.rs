//! Plan nodes that run none of memweir's operators: the wrapper that tracks each of DataFusion's
//! nodes, those that only choose which input partitions to execute, and the ASOF join.

mod asof;
mod broadcast;
mod buffer;
mod pad;
mod pass_through;
mod subqueries;
mod tracked;
mod transparent;

pub(crate) use asof::AsOfJoin;
pub(crate) use broadcast::Broadcast;
pub(crate) use buffer::{BatchBuffer, most_held_bytes};
pub(crate) use pad::Pad;
pub(crate) use pass_through::PassThrough;
pub(crate) use subqueries::clear_results;
pub(crate) use tracked::TrackedExec;
pub(crate) use transparent::forward_to_node;
