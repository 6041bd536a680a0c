//! Which parts of a record have a fixed width, and so are stored with no length.

/// The widths that all records of one [`Block`](crate::Block) share.
///
/// A key or a value of fixed width lies in place, with no length before it. If both are fixed, the
/// block is an array of rows, and each column is at a known offset. A block keeps its layout on disk.
///
/// ```
/// use memweir_spill::{Block, Record, RowLayout};
///
/// let layout = RowLayout::new(Some(4), Some(2));
/// let mut block = Block::try_with_capacity(4096)?.with_layout(layout);
/// assert!(block.push_record(Record { key: b"pear", value: &[7, 0] }));
/// assert_eq!((layout.row_bytes(), &block[..]), (Some(6), &b"pear\x07\0"[..]));
/// # Ok::<(), memweir_tracker::MemoryError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    key: u8,
    value: u8,
}

/// In place of a width. A length costs so wide a part next to nothing.
const VARIES: u8 = u8::MAX;

impl RowLayout {
    /// Keys and values of any length.
    pub const VARIABLE: Self = Self { key: VARIES, value: VARIES };

    /// `None` is a part whose length varies. So is one of 255 bytes or more.
    pub fn new(key_bytes: Option<usize>, value_bytes: Option<usize>) -> Self {
        let width =
            |bytes: Option<usize>| bytes.and_then(|it| it.try_into().ok()).unwrap_or(VARIES);
        match (width(key_bytes), width(value_bytes)) {
            // Records of no bytes could not be counted.
            (0, 0) => Self { key: 0, value: VARIES },
            (key, value) => Self { key, value },
        }
    }

    /// The width of every key, if it is fixed.
    #[inline(always)]
    pub fn key_bytes(self) -> Option<usize> {
        (self.key != VARIES).then_some(self.key.into())
    }

    /// The width of every value, if it is fixed.
    #[inline(always)]
    pub fn value_bytes(self) -> Option<usize> {
        (self.value != VARIES).then_some(self.value.into())
    }

    /// The width of every record, if it is fixed. It is never zero.
    #[inline(always)]
    pub fn row_bytes(self) -> Option<usize> {
        Some(self.key_bytes()? + self.value_bytes()?)
    }

    /// This layout, with each part variable that has another width than the one given.
    pub(crate) fn admitting(self, key_bytes: usize, value_bytes: usize) -> Self {
        Self::new(
            self.key_bytes().filter(|&width| width == key_bytes),
            self.value_bytes().filter(|&width| width == value_bytes),
        )
    }

    pub(crate) fn to_bits(self) -> u16 {
        u16::from_le_bytes([self.key, self.value])
    }

    pub(crate) fn from_bits(bits: u16) -> Self {
        let [key, value] = bits.to_le_bytes();
        Self { key, value }
    }
}

impl Default for RowLayout {
    fn default() -> Self {
        Self::VARIABLE
    }
}
