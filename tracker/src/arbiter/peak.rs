//! Fails a task that went past its own limit between two safe points, and has freed the bytes since.

use super::{Arbiter, cancel, report};
use crate::account::Shortage;
use crate::error::LimitReport;
use crate::task::TaskCore;

impl Arbiter {
    #[cold]
    pub(crate) fn cancel_for_peak(&self, task: &TaskCore) {
        let shortage = Shortage::at(&task.account);
        self.decide(self.now(), |view, effects| {
            let report = |audience| LimitReport {
                used_bytes: task.account.peak_bytes(),
                top_holders: Vec::new(),
                ..report::describe(view, task, 0, &shortage, audience)
            };
            cancel::at_limit(task, report, view.now, effects);
        });
        self.arbitrate_for(task, None);
    }
}
