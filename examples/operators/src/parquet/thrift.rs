//! Walks Thrift's compact encoding, in which footers and page headers are written.
//!
//! The Parquet library decodes these only whole, and keeps a page's header to itself.

use parquet_rs::errors::ParquetError;

const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
pub(super) const I32: u8 = 5;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
pub(super) const LIST: u8 = 9;
const SET: u8 = 10;
const MAP: u8 = 11;
pub(super) const STRUCT: u8 = 12;
const UUID: u8 = 13;

const DEEPEST_NESTING: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// More bytes may complete the value.
    Truncated,
    Invalid,
}

impl From<Fault> for ParquetError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Truncated => Self::EOF("a page or the footer is cut short".to_owned()),
            Fault::Invalid => Self::General("a page or the footer is malformed".to_owned()),
        }
    }
}

/// The bytes that have not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub(super) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(super) fn take(&mut self, bytes: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..bytes).ok_or(Fault::Truncated)
    }

    pub(super) fn byte(&mut self) -> Result<u8, Fault> {
        self.0.split_off_first().copied().ok_or(Fault::Truncated)
    }

    /// It accepts padded numbers, as the Parquet library does.
    pub(super) fn varint(&mut self) -> Result<u64, Fault> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Fault::Invalid)
    }

    pub(super) fn zigzag(&mut self) -> Result<i64, Fault> {
        self.varint().map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
    }

    /// A 32-bit field that is not negative.
    pub(super) fn count(&mut self) -> Result<usize, Fault> {
        let count = i32::try_from(self.zigzag()?).map_err(|_| Fault::Invalid)?;
        count.try_into().map_err(|_| Fault::Invalid)
    }

    /// The id and type of the field after the one with `last_id`, or `None` where the struct ends.
    pub(super) fn field(&mut self, last_id: i64) -> Result<Option<(i64, u8)>, Fault> {
        let tag = self.byte()?;
        Ok(match (tag >> 4, tag & 0xf) {
            (_, 0) => None,
            (0, kind) => Some((self.zigzag()?, kind)),
            (delta, kind) => Some((last_id.wrapping_add(delta.into()), kind)),
        })
    }

    /// Reads a struct. `visit` gets each field's id and type, and must read or skip its value.
    pub(super) fn fields(
        &mut self,
        mut visit: impl FnMut(&mut Self, i64, u8) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut last_id = 0;
        while let Some((id, kind)) = self.field(last_id)? {
            visit(self, id, kind)?;
            last_id = id;
        }
        Ok(())
    }

    /// The length of a list and the type of its elements.
    pub(super) fn list(&mut self) -> Result<(usize, u8), Fault> {
        let tag = self.byte()?;
        let length = if tag >> 4 == 0xf { self.varint()? as usize } else { (tag >> 4).into() };
        Ok((length, tag & 0xf))
    }

    pub(super) fn skip(&mut self, kind: u8) -> Result<(), Fault> {
        self.skip_field(kind, DEEPEST_NESTING)
    }

    fn skip_field(&mut self, kind: u8, depth: usize) -> Result<(), Fault> {
        let depth = depth.checked_sub(1).ok_or(Fault::Invalid)?;
        // A boolean is part of its field's tag, but takes a byte in a collection.
        let element = |kind| if matches!(kind, TRUE | FALSE) { BYTE } else { kind };
        match kind {
            TRUE | FALSE => Ok(()),
            BYTE => self.byte().map(drop),
            I16 | I32 | I64 => self.varint().map(drop),
            DOUBLE => self.take(8).map(drop),
            UUID => self.take(16).map(drop),
            BINARY => self.varint().and_then(|bytes| self.take(bytes as usize)).map(drop),
            LIST | SET => {
                let (length, kind) = self.list()?;
                (0..length).try_for_each(|_| self.skip_field(element(kind), depth))
            }
            MAP => {
                let length = self.varint()?;
                let kinds = if length == 0 { 0 } else { self.byte()? };
                let mut kinds = (0..length).flat_map(|_| [kinds >> 4, kinds & 0xf]);
                kinds.try_for_each(|kind| self.skip_field(element(kind), depth))
            }
            STRUCT => self.fields(|cursor, _, kind| cursor.skip_field(kind, depth)),
            _ => Err(Fault::Invalid),
        }
    }
}

/// What comes before the elements of a list of structs.
pub(super) fn struct_list_header(length: usize) -> Vec<u8> {
    let mut header = vec![0xf0 | STRUCT; 1 + memweir::spill::varint::len(length as u128)];
    memweir::spill::varint::write(length as u128, &mut header[1..]);
    header
}
