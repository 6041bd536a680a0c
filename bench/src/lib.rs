//! The workloads that need a process of their own, because they compare global allocators.

pub mod os;
pub mod programs;
