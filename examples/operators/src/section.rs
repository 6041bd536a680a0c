//! Names the operators that stand for one node of a host's own plan.

use std::sync::Arc;

use memweir::spill::{OperatorProfile, Stage};
use memweir::{Lock, Task};

/// A part of a plan, which [`Plan::in_section`](crate::Plan::in_section) fills. Its label goes before
/// those of its operators.
#[derive(Clone, Debug)]
pub struct Section {
    label: Arc<str>,
    stages: Arc<Lock<Vec<Stage>>>,
}

impl Section {
    /// A section with no operators yet.
    pub fn new(label: impl AsRef<str>) -> Self {
        Self { label: label.as_ref().into(), stages: Arc::default() }
    }

    /// What its operators have done so far, in the order that they run. It is empty until the plan
    /// has become drivers, and keeps its figures after the task has ended.
    pub fn profiles(&self) -> Vec<OperatorProfile> {
        self.stages.lock().iter().map(Stage::profile).collect()
    }

    pub(crate) fn add_stage(&self, task: &Task, label: &str) -> Stage {
        let stage = task.repeated_stage(format!("{}: {label}", self.label));
        self.stages.lock().push(stage.clone());
        stage
    }
}
