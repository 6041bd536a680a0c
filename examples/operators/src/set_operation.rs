//! `DISTINCT`, `INTERSECT` and `EXCEPT`, as aggregations that group by every column.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Int64Array};
use arrow::compute::kernels::boolean::and_not;
use arrow::compute::kernels::cmp::gt;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use arrow::error::ArrowError;

use crate::aggregate::accumulator::extreme;
use crate::aggregate::{Aggregate, AggregateCall};
use crate::error::{OperatorError, Result};
use crate::map::cast_batch;
use crate::plan::Flow;
use crate::rows::{common_type, make_batch};

impl Flow {
    /// Gives each distinct row once. It spills as [`aggregate`](Self::aggregate) does, and has the
    /// same minimum and largest row.
    pub fn distinct(self) -> Result<Flow> {
        if self.schema.fields().is_empty() {
            // An aggregation with no keys gives its one row even if there is no input.
            return self
                .aggregate(&[], &[Aggregate::CountRows])?
                .filter(|batch| gt(batch.column(0), &Int64Array::new_scalar(0)))
                .select_indices(Vec::new());
        }
        let columns = (0..self.schema.fields().len()).collect();
        self.aggregate_calls("distinct", columns, Vec::new())
    }

    /// Gives each distinct row that is in both flows. NULLs are equal here. Columns are paired by
    /// position, take this flow's names, and a type that holds both sides' values.
    ///
    /// Both sides feed one [`aggregate`](Self::aggregate), so the minimum is twice its own.
    pub fn intersect(self, other: Flow) -> Result<Flow> {
        self.compare_sets("intersect", other, |all_left, any_left| and_not(any_left, all_left))
    }

    /// Gives each distinct row of this flow that is not in `other`. See [`intersect`](Self::intersect).
    pub fn except(self, other: Flow) -> Result<Flow> {
        self.compare_sets("except", other, |all_left, _| Ok(all_left.clone()))
    }

    /// `keep` is told, for each distinct row, whether all and whether any of its copies came from
    /// this flow.
    fn compare_sets(
        self,
        label: &str,
        other: Flow,
        keep: fn(&BooleanArray, &BooleanArray) -> Result<BooleanArray, ArrowError>,
    ) -> Result<Flow> {
        self.require_plan(&other.plan)?;
        let width = self.schema.fields().len();
        if other.schema.fields().len() != width {
            return Err(OperatorError::InvalidPlan(
                "the two sides of a set operation have different numbers of columns",
            ));
        }
        let common = |(left, right): (&FieldRef, &FieldRef)| {
            let is_nullable = left.is_nullable() || right.is_nullable();
            let mut field = Field::new(left.name(), common_type(left, right)?, is_nullable);
            if left.metadata() == right.metadata() {
                field.set_metadata(left.metadata().clone());
            }
            Ok(Arc::new(field))
        };
        let fields: Vec<FieldRef> = self
            .schema
            .fields()
            .iter()
            .zip(other.schema.fields())
            .map(common)
            .collect::<Result<_>>()?;
        let tag = Arc::new(Field::new("is_left", DataType::Boolean, false));
        let (untagged, tagged) = (
            Arc::new(Schema::new(fields.clone())),
            Arc::new(Schema::new([fields, vec![Arc::clone(&tag)]].concat())),
        );

        let [left, right] = [(self, true), (other, false)].map(|(flow, is_left)| {
            let (untagged, schema) = (Arc::clone(&untagged), Arc::clone(&tagged));
            flow.transform("tag", Arc::clone(&tagged), move |batch| {
                let mut columns = cast_batch(batch, &untagged)?.columns().to_vec();
                columns.push(Arc::new(BooleanArray::from(vec![is_left; batch.num_rows()])));
                Ok(vec![make_batch(&schema, columns, batch.num_rows())?])
            })
        });
        let call = |is_max| {
            Ok(AggregateCall {
                name: String::new(),
                function: extreme(&tag, is_max, width == 0)?,
                column: Some(width),
                metadata: Default::default(),
            })
        };
        let calls = [false, true].into_iter().map(call).collect::<Result<_>>()?;
        left.beside(right)
            .aggregate_calls(label, (0..width).collect(), calls)?
            .filter(move |batch| {
                keep(batch.column(width).as_boolean(), batch.column(width + 1).as_boolean())
            })
            .select_indices((0..width).collect())
    }
}
