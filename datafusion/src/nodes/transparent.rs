//! What a wrapper around one of DataFusion's nodes needs to pass for that node.

/// The methods of `ExecutionPlan` that describe a node, each forwarded to `self.node`.
macro_rules! forward_to_node {
    () => {
        forward_to_node! {
            fn name(&self) -> &str;
            fn properties(&self) -> &Arc<plan::PlanProperties>;
            fn children(&self) -> Vec<&Node>;
            fn check_invariants(&self, check: plan::execution_plan::InvariantLevel) -> Result<()>;
            fn dynamic_expressions_produced(&self) -> Vec<Arc<dyn plan::PhysicalExpr>>;
            fn input_distribution_requirements(&self) -> plan::InputDistributionRequirements;
            fn required_input_ordering(&self) -> Vec<Option<datafusion::physical_expr::OrderingRequirements>>;
            fn maintains_input_order(&self) -> Vec<bool>;
            fn benefits_from_input_partitioning(&self) -> Vec<bool>;
            fn fetch(&self) -> Option<usize>;
            fn cardinality_effect(&self) -> plan::execution_plan::CardinalityEffect;
            fn child_stats_requests(&self, partition: Option<usize>) -> Vec<plan::ChildStats>;
            fn statistics_from_inputs(
                &self, inputs: &[Arc<plan::Statistics>], args: &plan::StatisticsArgs
            ) -> Result<Arc<plan::Statistics>>;
            fn apply_expressions(
                &self, visit: &mut dyn FnMut(&Arc<dyn plan::PhysicalExpr>) -> Result<TreeNodeRecursion>
            ) -> Result<TreeNodeRecursion>;
        }

        fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
            Some(&*self.node)
        }
    };
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $output {
            self.node.$name($($argument),*)
        }
    )*};
}
pub(crate) use forward_to_node;
