//! Turns states that list a group's values back into rows, so that no group has to fit in memory.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::arrow::error::ArrowError;
use memweir_operators::{expanded_type, row_bytes};

use crate::exec::relation::{Evaluated, Relation, Term, flow_name};

const MOST_PIECE_ROWS: usize = 4096;

/// The most that the repeated keys of a piece take, unless it has one row.
const KEY_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It is in every row.
    Key,
    /// Each row has one of its values, or NULL after the last.
    List,
    /// It is in the first row, and NULL in the others.
    Other,
}

/// Gives each row as many rows as the longest of its `lists` has values, and at least one. A last
/// column says which of them is the first. `input` starts with `key_count` keys.
pub(super) fn unpack(input: Relation, key_count: usize, lists: &[usize]) -> Relation {
    let schema = Arc::clone(input.schema());
    let (mut roles, mut fields) = (Vec::new(), Vec::new());
    for (at, field) in schema.fields().iter().enumerate() {
        let (role, data_type) = match field.data_type() {
            DataType::List(item) if lists.contains(&at) => (Role::List, item.data_type()),
            own if at < key_count => (Role::Key, own),
            own => (Role::Other, own),
        };
        let is_nullable = field.is_nullable() || role != Role::Key;
        fields.push(Field::new(field.name(), data_type.clone(), is_nullable));
        roles.push(role);
    }
    fields.push(Field::new("is first", DataType::Boolean, false));
    let plain = fields.iter().enumerate().map(|(at, field)| {
        let plain = expanded_type(field.data_type());
        let is_nullable = field.is_nullable() || plain != *field.data_type();
        Field::new(flow_name(field.name(), at), plain, is_nullable)
    });
    let plain = Fields::from_iter(plain);

    let terms = (0..roles.len()).map(|at| Term::column(at, &schema));
    let Evaluated { flow, columns } = input.evaluate(terms.collect());
    let flow = flow.flat_map("unpack states", plain, move |batch| {
        let columns = columns.iter().map(|&at| Arc::clone(batch.column(at)));
        Pieces::new(columns.zip(roles.iter().copied()).collect(), batch.num_rows())
    });
    let columns = (0..fields.len()).collect();
    Relation::new(flow, &Arc::new(Schema::new(fields)), columns)
}

struct Pieces {
    columns: Vec<(ArrayRef, Role)>,
    /// Of each input row.
    key_bytes: Vec<usize>,
    /// The next input row, and the next position in its lists.
    next: (usize, usize),
}

impl Pieces {
    fn new(columns: Vec<(ArrayRef, Role)>, rows: usize) -> Self {
        let keys = columns.iter().filter(|(_, role)| *role == Role::Key);
        let keys: Vec<_> = keys.map(|(key, _)| Arc::clone(key)).collect();
        Self { key_bytes: row_bytes(&keys, rows), columns, next: (0, 0) }
    }

    /// The input row and the position of each row of the next piece.
    fn advance(&mut self) -> Vec<(usize, usize)> {
        let (mut places, mut bytes) = (Vec::new(), 0);
        let has_room = |rows, bytes| rows < MOST_PIECE_ROWS && bytes < KEY_BYTES;
        while self.next.0 < self.key_bytes.len() && has_room(places.len(), bytes) {
            let (row, mut position) = self.next;
            let lists = self.columns.iter().filter(|(_, role)| *role == Role::List);
            let rows = lists.map(|(list, _)| values_of(list, row).len()).fold(1, usize::max);
            while position < rows && has_room(places.len(), bytes) {
                places.push((row, position));
                (position, bytes) = (position + 1, bytes + self.key_bytes[row]);
            }
            self.next = if position < rows { (row, position) } else { (row + 1, 0) };
        }
        places
    }
}

fn values_of(list: &ArrayRef, row: usize) -> std::ops::Range<u32> {
    let offsets = list.as_list::<i32>().value_offsets();
    if list.is_valid(row) { offsets[row] as u32..offsets[row + 1] as u32 } else { 0..0 }
}

impl Iterator for Pieces {
    type Item = Result<Vec<ArrayRef>, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let places = Some(self.advance()).filter(|places| !places.is_empty())?;
        let column = |(column, role): &(ArrayRef, Role)| {
            let source = |&(row, position): &(usize, usize)| match role {
                Role::Key => Some(row as u32),
                Role::List => values_of(column, row).nth(position),
                Role::Other => (position == 0).then_some(row as u32),
            };
            let values =
                if *role == Role::List { column.as_list::<i32>().values() } else { column };
            take(values, &UInt32Array::from_iter(places.iter().map(source)), None)
        };
        let is_first = BooleanArray::from(Vec::from_iter(places.iter().map(|place| place.1 == 0)));
        Some(self.columns.iter().map(column).chain([Ok(Arc::new(is_first) as ArrayRef)]).collect())
    }
}
