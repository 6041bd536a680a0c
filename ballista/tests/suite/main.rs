//! Real executors under Ballista's own scheduler and client, against DataFusion in one process.

mod answers;
mod cluster;
mod command;
mod failures;
#[path = "../../examples/cluster/processes.rs"]
mod processes;
