//! DataFusion's window frames as memweir's.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::kernels::numeric::{add, sub};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::{WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::WindowExpr;
use memweir_operators::window::{Bound, Frame, RangeOffset};

use crate::error::to_memweir;

/// The key that the frame's offsets are added to, if it is a `RANGE` frame that has any.
pub(super) fn range_key(function: &dyn WindowExpr) -> Option<&PhysicalSortExpr> {
    let frame = function.get_window_frame();
    let is_offset =
        |bound: &WindowFrameBound| !bound.is_unbounded() && *bound != WindowFrameBound::CurrentRow;
    let has_offsets = frame.units == WindowFrameUnits::Range
        && (is_offset(&frame.start_bound) || is_offset(&frame.end_bound));
    function.order_by().first().filter(|_| has_offsets)
}

/// `key` is the flow's name for the [`range_key`].
pub(super) fn frame_of(function: &dyn WindowExpr, key: Option<String>) -> Result<Frame> {
    let frame = function.get_window_frame();
    let bound = |bound: &WindowFrameBound| {
        let (offset, follows) = match bound {
            _ if bound.is_unbounded() => return Ok(Bound::Unbounded),
            WindowFrameBound::CurrentRow if frame.units == WindowFrameUnits::Rows => {
                return Ok(Bound::Rows(0));
            }
            WindowFrameBound::CurrentRow => return Ok(Bound::Groups(0)),
            WindowFrameBound::Preceding(offset) => (offset.clone(), false),
            WindowFrameBound::Following(offset) => (offset.clone(), true),
        };
        let signed = |count: u64| count.min(i64::MAX as u64) as i64 * if follows { 1 } else { -1 };
        match (frame.units, offset, key.clone().zip(range_key(function))) {
            (WindowFrameUnits::Rows, ScalarValue::UInt64(Some(rows)), _) => {
                Ok(Bound::Rows(signed(rows)))
            }
            (WindowFrameUnits::Groups, ScalarValue::UInt64(Some(groups)), _) => {
                Ok(Bound::Groups(signed(groups)))
            }
            (_, offset, Some((key, &PhysicalSortExpr { options, .. }))) => {
                let adds = follows != options.descending;
                let shift =
                    Arc::new(move |keys: &ArrayRef| shift(keys, &offset, adds).map_err(to_memweir));
                Ok(Bound::Range(RangeOffset { key, options, follows, shift }))
            }
            _ => internal_err!("{frame} is not a valid frame"),
        }
    };
    Ok(Frame { start: bound(&frame.start_bound)?, end: bound(&frame.end_bound)? })
}

/// Each key plus or minus `offset`, or NULL where DataFusion takes that as beyond all keys.
fn shift(keys: &ArrayRef, offset: &ScalarValue, adds: bool) -> Result<ArrayRef> {
    let kernel = if adds { add } else { sub };
    if let Ok(shifted) = kernel(keys, &offset.to_scalar()?) {
        return Ok(shifted);
    }
    // The kernel fails for all keys if it does for one.
    let shift_one = |row| {
        let key = ScalarValue::try_from_array(keys, row)?;
        Ok(match adds {
            _ if key.is_null() => None,
            true => key.add_checked(offset).ok(),
            // DataFusion stops an unsigned key at zero.
            false if key.is_unsigned() && key < *offset => Some(key.sub(&key)?),
            false => key.sub_checked(offset).ok(),
        })
    };
    let shifted = (0..keys.len()).map(shift_one).collect::<Result<Vec<_>>>()?;
    // A sum of decimals has more digits than the keys.
    let data_type = shifted.iter().flatten().next().map(ScalarValue::data_type);
    let null = ScalarValue::try_from(data_type.as_ref().unwrap_or(keys.data_type()))?;
    ScalarValue::iter_to_array(shifted.into_iter().map(|key| key.unwrap_or_else(|| null.clone())))
}
