//! Gives the rules what DataFusion does not pass to them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session as HostSession;
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;

use super::notes::PlanNotes;
use crate::Node;
use crate::session::Session;

/// Wraps the host's planner. Before each plan, it reads the session's pool and disk manager, and adds
/// [`PlanNotes`] to a copy of the options.
#[derive(Debug)]
pub(super) struct ObservingPlanner {
    pub(super) session: Arc<Session>,
    pub(super) planner: Arc<dyn QueryPlanner + Send + Sync>,
}

#[async_trait]
impl QueryPlanner for ObservingPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        host: &dyn HostSession,
    ) -> Result<Node> {
        self.session.observe(host.runtime_env());
        let Some(mut state) = host.as_any().downcast_ref::<SessionState>().cloned() else {
            return self.planner.create_physical_plan(plan, host).await;
        };
        state.config_mut().options_mut().extensions.insert(PlanNotes::of(plan)?);
        self.planner.create_physical_plan(plan, &state).await
    }
}
