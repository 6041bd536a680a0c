//! The arbiter on one thread, with no collector: every wake-up here is the arbiter's own doing.

mod cancelling;
mod crowds;
mod idling;
mod labels;
mod reclaiming;
mod waiting;
