//! Any of DataFusion's aggregate functions, as one of memweir's.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, StructArray, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::percentile_cont::percentile_cont_udaf;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_plan::expressions::{Column, Literal, lit};
use datafusion::physical_plan::udaf::AggregateFunctionExpr;
use memweir_operators::aggregate::{self, AggregateFunction, Percentile};
use memweir_operators::{cast_exactly, expanded_type};

use crate::error::to_arrow;
use crate::exec::Expr;
use crate::exec::restore::for_each_piece;
use crate::version::allow_empty_groups;

/// What DataFusion gives the accumulators of `function`: its arguments, and then its sort keys.
pub(super) fn arguments_of(function: &AggregateFunctionExpr) -> Vec<Expr> {
    let sort_keys = function.order_bys().iter().map(|key| Arc::clone(&key.expr));
    function.expressions().into_iter().chain(sort_keys).collect()
}

#[derive(Clone, Debug)]
pub(super) struct Bridge {
    function: Arc<AggregateFunctionExpr>,
    arguments: Vec<Argument>,
    /// The function's own arguments, for no rows.
    no_rows: Vec<ArrayRef>,
    state_types: Option<Vec<DataType>>,
    /// The position among its sorted values, if it is an exact percentile.
    fraction: Option<f64>,
    /// Without keys, DataFusion runs a function's `Accumulator` even if it has one for groups.
    pub(super) has_keys: bool,
    /// Its arguments are the function's states.
    takes_states: bool,
    /// The fields of its result, if that is a struct of the function's states.
    given_states: Option<Fields>,
}

#[derive(Clone, Debug)]
enum Argument {
    /// It is not stored with the rows.
    Constant(ScalarValue),
    Column(DataType),
}

impl Bridge {
    /// Also returns the arguments that it must be given.
    pub(super) fn new(
        function: Arc<AggregateFunctionExpr>,
        input: &Schema,
        state_types: Option<Vec<DataType>>,
        fraction: Option<f64>,
    ) -> Result<(Self, Vec<Expr>)> {
        let (mut arguments, mut columns) = (Vec::new(), Vec::new());
        for expr in arguments_of(&function) {
            // A percentile's values must be a column.
            let may_be_constant = fraction.is_none() || !arguments.is_empty();
            match expr.downcast_ref::<Literal>().filter(|_| may_be_constant) {
                Some(constant) => arguments.push(Argument::Constant(constant.value().clone())),
                None => {
                    arguments.push(Argument::Column(expr.data_type(input)?));
                    columns.push(expr);
                }
            }
        }
        let bridge = Self::merging(function, input, Vec::new(), state_types)?;
        Ok((Self { arguments, fraction, takes_states: false, ..bridge }, columns))
    }

    /// It is given states of the types `given`, and not `rows`.
    pub(super) fn merging(
        function: Arc<AggregateFunctionExpr>,
        rows: &Schema,
        given: Vec<DataType>,
        state_types: Option<Vec<DataType>>,
    ) -> Result<Self> {
        let empty = |argument: Expr| Ok(new_empty_array(&argument.data_type(rows)?));
        Ok(Self {
            no_rows: arguments_of(&function).into_iter().map(empty).collect::<Result<_>>()?,
            function,
            arguments: given.into_iter().map(Argument::Column).collect(),
            state_types,
            fraction: None,
            has_keys: true,
            takes_states: true,
            given_states: None,
        })
    }

    pub(super) fn giving_states(self) -> Result<Self> {
        let plain =
            |state: FieldRef| Field::new(state.name(), expanded_type(state.data_type()), true);
        let fields = self.function.state_fields()?.into_iter().map(plain);
        Ok(Self { given_states: Some(fields.collect()), ..self })
    }

    fn groups_accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.has_keys && self.function.groups_accumulator_supported() {
            return self.function.create_groups_accumulator();
        }
        let function = Arc::clone(&self.function);
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
    }
}

impl AggregateFunction for Bridge {
    fn field(&self) -> FieldRef {
        match self.given_states.clone() {
            Some(states) => Arc::new(Field::new_struct(self.function.name(), states, true)),
            None => self.function.field(),
        }
    }

    fn accumulator(&self) -> Result<Box<dyn aggregate::GroupsAccumulator>, ArrowError> {
        let inner = self.groups_accumulator().map_err(to_arrow)?;
        Ok(Box::new(Accumulator { inner, bridge: self.clone(), group_count: 0 }))
    }

    fn state_types(&self) -> Option<Vec<DataType>> {
        self.state_types.clone()
    }

    fn as_percentile(&self) -> Option<&dyn Percentile> {
        self.fraction.map(|_| self as _)
    }
}

impl Percentile for Bridge {
    fn fraction(&self) -> Result<f64, ArrowError> {
        Ok(self.fraction.unwrap_or(f64::NAN))
    }

    /// Among two values, the percentile `weight` lies that far from the first to the second. So
    /// DataFusion's own accumulator interpolates, and rounds as it would have.
    fn interpolate(&self, neighbours: &ArrayRef, weight: f64) -> Result<ArrayRef, ArrowError> {
        let interpolate = || {
            let mut accumulator = match self.fraction {
                // The median of the neighbours is that of all, and takes more types.
                Some(0.5) => self.function.create_accumulator()?,
                _ => {
                    let field = Field::new("value", neighbours.data_type().clone(), true);
                    let arguments = vec![Arc::new(Column::new("value", 0)), lit(weight)];
                    let function = AggregateExprBuilder::new(percentile_cont_udaf(), arguments)
                        .schema(Arc::new(Schema::new(vec![field])))
                        .alias(self.function.name());
                    function.build()?.create_accumulator()?
                }
            };
            accumulator.update_batch(std::slice::from_ref(neighbours))?;
            accumulator.evaluate()?.to_array()
        };
        interpolate().map_err(to_arrow)
    }
}

struct Accumulator {
    inner: Box<dyn GroupsAccumulator>,
    bridge: Bridge,
    group_count: usize,
}

impl Accumulator {
    fn grow_to(&mut self, group_count: usize) -> Result<(), ArrowError> {
        self.group_count = group_count;
        allow_empty_groups(&mut *self.inner, &self.bridge.no_rows, group_count).map_err(to_arrow)
    }
}

impl aggregate::GroupsAccumulator for Accumulator {
    fn update(
        &mut self,
        columns: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> Result<(), ArrowError> {
        self.grow_to(group_count)?;
        let types = self.bridge.arguments.iter().filter_map(|argument| match argument {
            Argument::Constant(_) => None,
            Argument::Column(original) => Some(original),
        });
        let columns: Vec<_> = columns.iter().zip(types).collect();
        let updated = for_each_piece(&columns, 0..groups.len(), &mut |columns, rows| {
            let mut columns = columns.into_iter();
            let arguments = self.bridge.arguments.iter().filter_map(|argument| match argument {
                Argument::Constant(value) => Some(value.to_array_of_size(rows.len())),
                Argument::Column(_) => columns.next().map(Ok),
            });
            let arguments = arguments.collect::<Result<Vec<_>>>()?;
            match self.bridge.takes_states {
                true => self.inner.merge_batch(&arguments, &groups[rows], group_count),
                false => self.inner.update_batch(&arguments, &groups[rows], None, group_count),
            }
        });
        updated.map_err(to_arrow)
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef, ArrowError> {
        let Some(fields) = self.bridge.given_states else {
            return self.inner.evaluate(EmitTo::All).map_err(to_arrow);
        };
        let states = self.inner.state(EmitTo::All).map_err(to_arrow)?;
        let states = states.iter().zip(&fields).map(|(it, own)| cast_exactly(it, own.data_type()));
        let states = states.collect::<Result<_, _>>()?;
        Ok(Arc::new(StructArray::try_new(fields, states, None)?))
    }

    fn take_states(&mut self, count: usize) -> Result<Vec<ArrayRef>, ArrowError> {
        self.group_count -= count;
        let taken = if self.group_count == 0 { EmitTo::All } else { EmitTo::First(count) };
        self.inner.state(taken).map_err(to_arrow)
    }

    fn merge(
        &mut self,
        states: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> Result<(), ArrowError> {
        self.grow_to(group_count)?;
        let states: Vec<_> = states.iter().zip(self.bridge.state_types.iter().flatten()).collect();
        let merged = for_each_piece(&states, 0..groups.len(), &mut |states, rows| {
            self.inner.merge_batch(&states, &groups[rows], group_count)
        });
        merged.map_err(to_arrow)
    }
}
