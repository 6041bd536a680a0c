//! Carries prepared statements into a rebuilt session.
//!
//! A physical optimizer rule can be added only by building the session's state anew, which drops its
//! prepared statements. DataFusion has no call that lists or copies them. So their names are read
//! from the state's `Debug` text, and each is prepared again as a node that executes the original in
//! the old state, once it has its parameters.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::catalog::MemoryCatalogProviderList;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, Result, ScalarValue, internal_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    Execute, Expr, Extension, LogicalPlan, LogicalPlanBuilder, Prepare, Statement,
    UserDefinedLogicalNodeCore, lit, placeholder,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::prelude::SessionContext;
use futures::FutureExt;

/// The prepared statements of a session's old state.
pub(super) struct OldStatements {
    session: Arc<SessionContext>,
    names: Vec<String>,
}

impl OldStatements {
    /// `None` if it has none.
    pub(super) fn of(state: &SessionState) -> Option<Self> {
        let session = SessionContext::new_with_state(state.clone());
        // Otherwise the `Debug` text would include the rows of every in-memory table.
        session.register_catalog_list(Arc::new(MemoryCatalogProviderList::new()));
        let mut bare = session.state();
        // Their text would take most of an installation's time.
        for name in state.scalar_functions().keys() {
            bare.deregister_udf(name).ok();
        }
        let names = names_in(&format!("{bare:?}"));
        (!names.is_empty()).then(|| Self { session: Arc::new(session), names })
    }

    /// `context` must have [`Unwrap`] as its first analyzer rule.
    pub(super) fn prepare_in(self, context: &SessionContext) -> Result<()> {
        for name in self.names {
            let Some((parameters, plan)) = parameters_of(&self.session, &name) else { continue };
            let session = Arc::clone(&self.session);
            let node = Arc::new(OldStatement { session, name: name.clone(), parameters, plan });
            let input = Arc::new(LogicalPlan::Extension(Extension { node }));
            run(context, Statement::Prepare(Prepare { name, fields: Vec::new(), input }))?;
        }
        Ok(())
    }
}

/// The keys of a map's entries such as `"name": PreparedPlan { .. }`.
fn names_in(text: &str) -> Vec<String> {
    let key_before = |(end, _)| {
        let starts = text[..end].rmatch_indices('"').skip(1);
        // An escaped quote inside the name follows a backslash.
        let (start, _) = starts.into_iter().find(|&(at, _)| !text[..at].ends_with('\\'))?;
        Some(litrs::StringLit::parse(&text[start..end]).ok()?.value().to_owned())
    };
    text.match_indices(": PreparedPlan {").filter_map(key_before).collect()
}

/// A placeholder for each parameter of a statement, and its plan while they are all NULL. DataFusion
/// tells their number only in its errors. `None` if there is no such statement.
fn parameters_of(session: &SessionContext, name: &str) -> Option<(Vec<Expr>, LogicalPlan)> {
    let mut parameters = Vec::new();
    loop {
        let message = match execute(session, name, &parameters) {
            Ok(plan) => return Some((parameters, plan)),
            Err(error) => error.strip_backtrace(),
        };
        let number_after = |words| {
            let digits = message.rsplit_once(words)?.1.split(|c: char| !c.is_ascii_digit()).next();
            digits?.parse::<usize>().ok().filter(|&number| number > parameters.len())
        };
        match number_after("' expects ").or_else(|| number_after("placeholder with id $")) {
            Some(count) => {
                parameters = (1..=count).map(|at| placeholder(format!("${at}"))).collect()
            }
            None if message.ends_with("does not exist") => return None,
            // The statement may still plan with its real parameters.
            None => return Some((parameters, LogicalPlanBuilder::empty(false).build().ok()?)),
        }
    }
}

fn execute(session: &SessionContext, name: &str, parameters: &[Expr]) -> Result<LogicalPlan> {
    let parameters = parameters.iter().map(|parameter| match parameter.clone().unalias() {
        Expr::Placeholder(_) => lit(ScalarValue::Null),
        value => value,
    });
    run(
        session,
        Statement::Execute(Execute { name: name.into(), parameters: parameters.collect() }),
    )
}

/// Neither `PREPARE` nor `EXECUTE` waits for anything.
fn run(session: &SessionContext, statement: Statement) -> Result<LogicalPlan> {
    match session.execute_logical_plan(LogicalPlan::Statement(statement)).now_or_never() {
        Some(frame) => Ok(frame?.into_unoptimized_plan()),
        None => internal_err!("a prepared statement waited"),
    }
}

/// A statement of the old state, and its plan for these parameters.
struct OldStatement {
    session: Arc<SessionContext>,
    name: String,
    parameters: Vec<Expr>,
    plan: LogicalPlan,
}

impl UserDefinedLogicalNodeCore for OldStatement {
    fn name(&self) -> &str {
        "MemweirPrepared"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        self.plan.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        self.parameters.clone()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MemweirPrepared: {}", self.name)
    }

    fn with_exprs_and_inputs(&self, parameters: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        let plan = match parameters == self.parameters {
            true => self.plan.clone(),
            false => execute(&self.session, &self.name, &parameters)?,
        };
        Ok(Self { session: Arc::clone(&self.session), name: self.name.clone(), parameters, plan })
    }
}

impl fmt::Debug for OldStatement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_for_explain(f)
    }
}

impl PartialEq for OldStatement {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.parameters) == (&other.name, &other.parameters)
    }
}

impl Eq for OldStatement {}

impl PartialOrd for OldStatement {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (&self.name, &self.parameters).partial_cmp(&(&other.name, &other.parameters))
    }
}

impl Hash for OldStatement {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, &self.parameters).hash(state);
    }
}

/// Replaces each [`OldStatement`] by its plan.
#[derive(Debug)]
pub(super) struct Unwrap;

impl AnalyzerRule for Unwrap {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let unwrapped = plan.transform_down(|node| {
            // Statements are nested if the session was installed more than once.
            let inner = std::iter::successors(wrapped_plan(&node), |plan| wrapped_plan(plan));
            let inner = inner.last().cloned();
            Ok(inner.map_or(Transformed::no(node), Transformed::yes))
        });
        Ok(unwrapped?.data)
    }

    fn name(&self) -> &str {
        "memweir_prepared"
    }
}

fn wrapped_plan(node: &LogicalPlan) -> Option<&LogicalPlan> {
    let LogicalPlan::Extension(Extension { node }) = node else { return None };
    node.as_any().downcast_ref::<OldStatement>().map(|carried| &carried.plan)
}
