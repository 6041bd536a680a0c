//! A reusable buffer of byte rows that is filled one column at a time.

use memweir::spill::varint;

/// Each row has room set aside for it, and a cursor at the end of what it holds so far.
#[derive(Debug, Default)]
pub(crate) struct Encoded {
    pub(super) bytes: Vec<u8>,
    /// Start and cursor.
    pub(super) spans: Vec<(usize, usize)>,
    /// The rows' length, if they were begun with [`begin_fixed`](Self::begin_fixed).
    fixed_width: Option<usize>,
}

/// A buffer that is larger than this, and than the next batch needs, is freed.
const KEPT_BYTES: usize = 1 << 20;

impl Encoded {
    /// Replaces the rows by one for each capacity in `room`. The first `filled` bytes of each count
    /// as written, but keep their old contents.
    pub(crate) fn begin(&mut self, room: impl Iterator<Item = usize>, filled: usize) {
        let mut total = 0;
        self.fixed_width = None;
        self.spans.clear();
        self.spans.extend(room.map(|bytes| {
            total += bytes;
            (total - bytes, total - bytes + filled)
        }));
        self.make_room(total);
    }

    /// [`begin`](Self::begin) for rows that are all `width` bytes, and count as written.
    pub(crate) fn begin_fixed(&mut self, rows: usize, width: usize) {
        // If the width is unchanged, the spans of the last batch are reused.
        let known_rows = if self.fixed_width == Some(width) { self.len().min(rows) } else { 0 };
        self.spans.truncate(known_rows);
        self.spans.extend((known_rows..rows).map(|row| (row * width, (row + 1) * width)));
        self.fixed_width = Some(width);
        self.make_room(rows * width);
    }

    /// The width of every row, if they were begun as fixed.
    pub(crate) fn width(&self) -> Option<usize> {
        self.fixed_width
    }

    /// The width and the bytes of all rows, if they were begun as fixed.
    pub(crate) fn as_fixed(&self) -> Option<(usize, &[u8])> {
        self.fixed_width.map(|width| (width, &self.bytes[..self.total_bytes()]))
    }

    fn make_room(&mut self, total: usize) {
        if self.bytes.len() < total || self.bytes.len() > total.max(KEPT_BYTES) {
            self.bytes = Vec::new();
            self.bytes = vec![0; total + total.min(KEPT_BYTES) / 8];
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.spans.len()
    }

    /// The offset at which the last row ends.
    pub(crate) fn total_bytes(&self) -> usize {
        self.spans.last().map_or(0, |&(_, end)| end)
    }

    #[inline(always)]
    pub(crate) fn get(&self, row: usize) -> &[u8] {
        let (start, end) = match self.fixed_width {
            Some(width) => (row * width, (row + 1) * width),
            None => self.spans[row],
        };
        &self.bytes[start..end]
    }

    pub(crate) fn get_mut(&mut self, row: usize) -> &mut [u8] {
        let (start, end) = self.spans[row];
        &mut self.bytes[start..end]
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.spans.iter().map(|&(start, end)| &self.bytes[start..end])
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, row: usize, value: &[u8]) {
        let cursor = &mut self.spans[row].1;
        copy(&mut self.bytes[*cursor..*cursor + value.len()], value);
        *cursor += value.len();
    }

    #[inline(always)]
    pub(crate) fn push_varint(&mut self, row: usize, value: u128) {
        let cursor = &mut self.spans[row].1;
        *cursor += varint::write(value, &mut self.bytes[*cursor..]);
    }
}

/// For a short value, a call to `memcpy` costs more than the copy. So both ends are copied as words.
#[inline(always)]
fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn ends<const WORD: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - WORD;
        to[..WORD].copy_from_slice(&from[..WORD]);
        to[last..][..WORD].copy_from_slice(&from[last..][..WORD]);
    }
    match from.len() {
        1 => to[0] = from[0],
        2..4 => ends::<2>(to, from),
        4..8 => ends::<4>(to, from),
        8..=16 => ends::<8>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Takes a number that [`Encoded::push_varint`] wrote off the front of `bytes`, or 0 if there is none.
#[inline(always)]
pub(crate) fn read_varint(bytes: &mut &[u8]) -> u128 {
    varint::read(bytes).unwrap_or(0)
}
