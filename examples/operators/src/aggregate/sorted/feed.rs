//! A feed is one copy of the input, for the calls that want the same rows in the same order.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::FilterBuilder;
use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use memweir::spill::Record;

use super::record::{Kind, Tag};
use crate::aggregate::function::{AggregateFunction, FunctionCall, InputRows};
use crate::error::{OperatorError, Result, column_index, unsupported};
use crate::map::expanded;
use crate::rows::{Encoded, EncodedKeys, RowCodec, SortCodec, SortKey, cast_exactly, pick};

pub(super) struct Feed {
    /// That of its rows.
    pub(super) tag: Tag,
    pub(super) calls: Vec<BoundCall>,
    /// The input columns that it carries.
    columns: Vec<usize>,
    codec: Codec,
    /// The codec of all its calls' states, if its rows can be pre-aggregated.
    states: Option<RowCodec>,
}

enum Codec {
    Unsorted(RowCodec),
    Sorted(SortCodec),
}

pub(super) struct BoundCall {
    pub(super) function: Arc<dyn AggregateFunction>,
    /// Its number among the aggregation's results.
    pub(super) position: usize,
    pub(super) field: FieldRef,
    /// The type of its values, if it is a percentile.
    pub(super) percentile_of: Option<DataType>,
    pub(super) state_fields: Option<Vec<FieldRef>>,
    /// Among the columns of its feed, as `filter` is.
    arguments: Vec<usize>,
    filter: Option<usize>,
}

/// The kind of a call's records, and their order in a group.
fn arrangement(call: &FunctionCall) -> (Kind, Vec<SortKey>) {
    match &call.rows {
        InputRows::All => (Kind::Row, Vec::new()),
        InputRows::Ordered(order) => (Kind::Row, order.clone()),
        // A row that the filter drops must not stand for an equal one that it keeps.
        InputRows::Distinct(columns) => {
            let columns = call.filter.iter().chain(columns);
            (Kind::DistinctRow, columns.map(SortKey::ascending).collect())
        }
    }
}

impl Feed {
    pub(super) fn for_calls(input: &SchemaRef, calls: &[FunctionCall]) -> Result<Vec<Self>> {
        let mut arrangements = Vec::new();
        let feed_of: Vec<usize> =
            calls.iter().map(|call| place_in(&mut arrangements, arrangement(call))).collect();
        if arrangements.len() > Tag::MOST_FEEDS {
            return Err(OperatorError::InvalidPlan("an aggregation has too many distinct orders"));
        }
        let feeds = arrangements.into_iter().enumerate().map(|(feed, (kind, order))| {
            let own = calls.iter().enumerate().filter(|&(at, _)| feed_of[at] == feed);
            Self::new(input, Tag { feed: feed as u16, kind }, &order, own)
        });
        feeds.collect()
    }

    fn new<'a>(
        input: &SchemaRef,
        tag: Tag,
        order: &[SortKey],
        calls: impl Iterator<Item = (usize, &'a FunctionCall)>,
    ) -> Result<Self> {
        let mut columns = Vec::new();
        let calls =
            calls.map(|(position, call)| BoundCall::new(input, position, call, &mut columns));
        let calls: Vec<_> = calls.collect::<Result<_>>()?;
        for key in order {
            place_in(&mut columns, column_index(input, &key.column)?);
        }
        let schema = Arc::new(input.project(&columns)?);
        let codec = match order.is_empty() {
            true => Codec::Unsorted(RowCodec::new(schema.fields(), 0)?),
            false => Codec::Sorted(SortCodec::new(&schema, order)?),
        };
        let state_fields: Option<Vec<_>> =
            calls.iter().map(|call| call.state_fields.clone()).collect();
        let states = state_fields
            .filter(|_| order.is_empty() && tag.kind == Kind::Row)
            .and_then(|fields| RowCodec::new(&fields.concat(), 0).ok());
        Ok(Self { tag, calls, columns, codec, states })
    }

    pub(super) fn has_states(&self) -> bool {
        self.states.is_some()
    }

    /// Writes the values of its rows, and returns their sort keys if it has an order.
    pub(super) fn encode(
        &self,
        batch: &RecordBatch,
        values: &mut Encoded,
    ) -> Result<Option<EncodedKeys>> {
        let batch = batch.project(&self.columns)?;
        match &self.codec {
            Codec::Unsorted(codec) => {
                codec.encode(batch.columns(), batch.num_rows(), values).map(|()| None)
            }
            Codec::Sorted(codec) => {
                codec.encode_values(&batch, values)?;
                codec.encode_keys(&batch).map(Some)
            }
        }
    }

    pub(super) fn decode(&self, rows: &[Record<'_>]) -> Result<Vec<ArrayRef>> {
        match &self.codec {
            Codec::Unsorted(codec) => codec.decode(&values_of(rows)),
            Codec::Sorted(codec) => Ok(codec.decode(rows)?.columns().to_vec()),
        }
    }

    fn state_codec(&self) -> Result<&RowCodec> {
        self.states.as_ref().ok_or(OperatorError::InvalidPlan("these functions have no states"))
    }

    /// `states` are the columns of all its calls, with a row for each of `groups`.
    pub(super) fn encode_states(
        &self,
        states: &[ArrayRef],
        groups: usize,
        out: &mut Encoded,
    ) -> Result<()> {
        let fields: Vec<_> =
            self.calls.iter().flat_map(|call| call.state_fields.iter().flatten()).collect();
        if states.len() != fields.len() || states.iter().any(|state| state.len() != groups) {
            return Err(OperatorError::InvalidPlan(
                "an aggregate function gave other states than it declared",
            ));
        }
        let states =
            states.iter().zip(fields).map(|(state, field)| cast_exactly(state, field.data_type()));
        self.state_codec()?.encode(&states.collect::<Result<Vec<_>, _>>()?, groups, out)
    }

    pub(super) fn decode_states(&self, states: &[Record<'_>]) -> Result<Vec<ArrayRef>> {
        self.state_codec()?.decode(&values_of(states))
    }
}

impl BoundCall {
    /// Adds the input columns that it reads to `columns`.
    fn new(
        input: &SchemaRef,
        position: usize,
        call: &FunctionCall,
        columns: &mut Vec<usize>,
    ) -> Result<Self> {
        let field_of = |name: &String| column_index(input, name).map(|at| input.field(at));
        if let Some(filter) = call.filter.as_ref().map(field_of).transpose()?
            && *filter.data_type() != DataType::Boolean
        {
            return Err(unsupported(filter, "a filter"));
        }
        let percentile_of = call.arguments.first().map(field_of).transpose()?;
        let percentile_of = percentile_of.map(|field| field.data_type().clone()).filter(|values| {
            call.function.as_percentile().is_some()
                && values.is_primitive()
                && !matches!(values, DataType::Interval(_))
        });
        // Selection needs a percentile's values themselves.
        let state_types = call.function.state_types().filter(|_| percentile_of.is_none());
        let state_field = |data_type| expanded(&Arc::new(Field::new("state", data_type, true)));
        let mut place = |name: &String| column_index(input, name).map(|at| place_in(columns, at));
        Ok(Self {
            function: Arc::clone(&call.function),
            position,
            field: expanded(&call.function.field()),
            percentile_of,
            state_fields: state_types.map(|types| types.into_iter().map(state_field).collect()),
            arguments: call.arguments.iter().map(&mut place).collect::<Result<_>>()?,
            filter: call.filter.as_ref().map(place).transpose()?,
        })
    }

    /// Its arguments and their groups, in the rows of its feed's `columns` that pass its filter.
    pub(super) fn select(
        &self,
        columns: &[ArrayRef],
        groups: &[usize],
    ) -> Result<(Vec<ArrayRef>, Vec<usize>)> {
        let arguments = pick(columns, &self.arguments);
        let Some(filter) = self.filter.map(|at| columns[at].as_boolean()) else {
            return Ok((arguments, groups.to_vec()));
        };
        let kept = groups.iter().zip(filter).filter(|(_, is_kept)| *is_kept == Some(true));
        let filter = FilterBuilder::new(filter).build();
        let arguments = arguments.iter().map(|argument| filter.filter(argument));
        Ok((arguments.collect::<Result<_, _>>()?, kept.map(|(&group, _)| group).collect()))
    }
}

fn values_of<'a>(records: &[Record<'a>]) -> Vec<&'a [u8]> {
    records.iter().map(|record| record.value).collect()
}

/// The index of `item` in `list`. A new item is appended.
fn place_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
