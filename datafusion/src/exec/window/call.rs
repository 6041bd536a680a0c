//! Which of memweir's kinds of window function runs each of DataFusion's.
//!
//! DataFusion's evaluators of ranks and of values in a frame index into one array of the partition,
//! so those functions go to memweir's cursors. All others run as DataFusion's own code.

use std::num::NonZeroU64;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, new_null_array};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_window::cume_dist::cume_dist_udwf;
use datafusion::functions_window::lead_lag::{WindowShift, WindowShiftKind};
use datafusion::functions_window::nth_value::{NthValue, NthValueKind};
use datafusion::functions_window::ntile::ntile_udwf;
use datafusion::functions_window::rank::{dense_rank_udwf, percent_rank_udwf, rank_udwf};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::expressions::Literal;
use datafusion::physical_plan::windows::{StandardWindowExpr, WindowUDFExpr};
use memweir_operators::window::{Bound, Factory, Frame, FrameAccumulator, Function, Ranking};

use super::accumulator::{Bridge, as_aggregate};
use super::evaluator::HostFunction;
use super::frame::{frame_of, range_key};
use crate::exec::aggregate::has_bounded_state;
use crate::exec::relation::Term;
use crate::version::{ignores_nulls, is_reversed, window_filter};

/// A function whose columns have no names yet.
pub(super) struct Call {
    function: Arc<dyn WindowExpr>,
    kind: Kind,
    arguments: Vec<Term>,
    range_key: Option<Term>,
}

enum Kind {
    Ranking(Ranking),
    /// `lag` and `lead` have a frame of their own.
    Nth {
        frame: Option<Frame>,
        nth: i64,
        ignores_nulls: bool,
        default: ArrayRef,
    },
    Extreme {
        descending: bool,
    },
    Aggregate {
        types: Vec<DataType>,
        default: ScalarValue,
    },
    Host(HostFunction),
}

impl Call {
    pub(super) fn of(function: &Arc<dyn WindowExpr>, input: &Schema) -> Result<Self> {
        let (expressions, field) = (function.expressions(), function.field()?);
        let terms = expressions.iter().map(|expr| Term::of(expr, input));
        let (kind, arguments) = if let Some(aggregate) = as_aggregate(&**function) {
            let (mut arguments, udf) =
                (terms.collect::<Result<Vec<_>>>()?, aggregate.fun().inner());
            // DataFusion's sliding `min` and `max` can hold every row of the frame.
            let is_extreme = (udf.is::<Min>() || udf.is::<Max>())
                && !function.get_window_frame().is_ever_expanding()
                && !field.data_type().is_nested();
            let kind = match (is_extreme, window_filter(&**function)?) {
                (true, filter) => {
                    if let Some(filter) = filter {
                        arguments = vec![Term::guarded(&expressions[0], filter, input)?];
                    }
                    Kind::Extreme { descending: udf.is::<Max>() }
                }
                (false, filter) => {
                    let types = arguments.iter().map(|term| term.data_type.clone()).collect();
                    arguments.extend(filter.map(|filter| Term::of(filter, input)).transpose()?);
                    Kind::Aggregate { types, default: aggregate.default_value(field.data_type())? }
                }
            };
            (kind, arguments)
        } else if let Some(ranking) = as_udf(&**function).and_then(ranking) {
            (Kind::Ranking(ranking), Vec::new())
        } else if let Some(nth) = as_udf(&**function).and_then(|udf| nth(udf, field.data_type())) {
            (nth, terms.take(1).collect::<Result<_>>()?)
        } else {
            let host = HostFunction::new(function, input);
            let columns = host.columns.iter().map(|&at| Term::column(at, input)).collect();
            (Kind::Host(host), columns)
        };
        let range_key = range_key(&**function).map(|key| Term::of(&key.expr, input)).transpose()?;
        Ok(Self { function: Arc::clone(function), kind, arguments, range_key })
    }

    /// The columns that it needs in the flow.
    pub(super) fn terms(&self) -> Vec<Term> {
        self.arguments.iter().chain(&self.range_key).cloned().collect()
    }

    /// Takes the flow's names for its [`terms`](Self::terms) from `names`.
    pub(super) fn bind(self, names: &mut impl Iterator<Item = String>) -> Result<Function> {
        let arguments: Vec<_> = names.take(self.arguments.len()).collect();
        let argument = arguments.first().cloned().unwrap_or_default();
        let (function, key) = (self.function, self.range_key.and_then(|_| names.next()));
        let own_frame = || frame_of(&*function, key);
        Ok(match self.kind {
            Kind::Ranking(ranking) => Function::Ranking(ranking),
            Kind::Nth { frame, nth, ignores_nulls, default } => {
                let frame = frame.map_or_else(own_frame, Ok)?;
                Function::Nth { argument, frame, nth, ignores_nulls, default }
            }
            Kind::Extreme { descending } => {
                Function::Extreme { argument, frame: own_frame()?, descending }
            }
            Kind::Aggregate { types, default } => {
                let frame = own_frame()?;
                let accumulator = Factory::<dyn FrameAccumulator>::new(move || {
                    Box::new(Bridge::new(Arc::clone(&function), types.clone(), default.clone()))
                });
                Function::Aggregate { arguments, frame, accumulator }
            }
            Kind::Host(host) => {
                let row_bytes = host.row_bytes();
                let evaluator = Factory::new(move || host.evaluator());
                Function::Custom { arguments, row_bytes, evaluator }
            }
        })
    }
}

/// Whether `function` may keep a frame or a partition in a state that cannot be spilled.
pub(crate) fn has_growing_state(function: &dyn WindowExpr) -> bool {
    match (as_aggregate(function), as_udf(function), function.field()) {
        (Some(aggregate), ..) => !has_bounded_state(aggregate, false, true),
        (_, Some(udf), Ok(field)) => {
            ranking(udf).is_none() && nth(udf, field.data_type()).is_none()
        }
        _ => true,
    }
}

fn as_udf(function: &dyn WindowExpr) -> Option<&WindowUDFExpr> {
    let standard = function.as_any().downcast_ref::<StandardWindowExpr>()?;
    standard.get_standard_func_expr().as_any().downcast_ref()
}

/// DataFusion has checked, while planning, that these arguments are valid literals.
fn literal(udf: &WindowUDFExpr, at: usize) -> Option<&ScalarValue> {
    udf.args().get(at)?.downcast_ref().map(Literal::value)
}

fn ranking(udf: &WindowUDFExpr) -> Option<Ranking> {
    if *udf.fun() == ntile_udwf() {
        let buckets = literal(udf, 0)?.cast_to(&DataType::UInt64).and_then(u64::try_from);
        return NonZeroU64::new(buckets.ok()?).map(Ranking::Ntile);
    }
    let rankings = [
        (row_number_udwf(), Ranking::RowNumber),
        (rank_udwf(), Ranking::Rank),
        (dense_rank_udwf(), Ranking::DenseRank),
        (percent_rank_udwf(), Ranking::PercentRank),
        (cume_dist_udwf(), Ranking::CumeDist),
    ];
    rankings.into_iter().find(|(known, _)| known == udf.fun()).map(|(_, ranking)| ranking)
}

/// The kind of `first_value`, `last_value`, `nth_value`, `lag` or `lead`.
fn nth(udf: &WindowUDFExpr, result: &DataType) -> Option<Kind> {
    let (function, ignores_nulls) = (udf.fun().inner(), ignores_nulls(udf));
    // The second argument, counted the other way if the optimizer has reversed the window.
    let count = || {
        let count = match literal(udf, 1) {
            None => 1,
            Some(null) if null.is_null() => 0,
            Some(count) => count.cast_to(&DataType::Int64).and_then(i64::try_from).ok()?,
        };
        Some(if is_reversed(udf) { count.saturating_neg() } else { count })
    };
    let null = new_null_array(result, 1);
    if let Some(value) = function.downcast_ref::<NthValue>() {
        let nth = match value.kind() {
            NthValueKind::First => 1,
            NthValueKind::Last => -1,
            NthValueKind::Nth => count()?,
        };
        return Some(Kind::Nth { frame: None, nth, ignores_nulls, default: null });
    }
    let offset = match function.downcast_ref::<WindowShift>()?.kind() {
        WindowShiftKind::Lag => count()?.saturating_neg(),
        WindowShiftKind::Lead => count()?,
    };
    let (start, end, nth) = match (ignores_nulls, offset) {
        (true, ..=-1) => (Bound::Unbounded, Bound::Rows(-1), offset),
        (true, 1..) => (Bound::Rows(1), Bound::Unbounded, offset),
        _ => (Bound::Rows(offset), Bound::Rows(offset), 1),
    };
    let default = match literal(udf, 2).filter(|default| !default.is_null()) {
        Some(default) => default.cast_to(result).and_then(|it| it.to_array()).ok()?,
        None => null,
    };
    Some(Kind::Nth { frame: Some(Frame { start, end }), nth, ignores_nulls, default })
}
