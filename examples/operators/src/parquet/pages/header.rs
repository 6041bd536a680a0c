//! A page's header.

use crate::parquet::thrift::{Cursor, Fault, I32, STRUCT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Dictionary,
    /// Numbers of the dictionary's entries.
    Keys,
    /// Strings without the prefix that each shares with the one before.
    Suffixes,
    Values,
    /// A page that the decoder passes over.
    Index,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) content: Content,
    /// The header and the body, as they are in the file.
    pub(super) stored_bytes: usize,
    /// The body once it is decompressed.
    pub(super) bytes: usize,
    /// The number of values, with NULLs and empty lists.
    pub(super) levels: usize,
}

impl Header {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let mut cursor = Cursor(bytes);
        let (mut sizes, mut levels, mut encoding) = ([None; 3], 0, 0);
        cursor.fields(|cursor, id, kind| match (id, kind) {
            (1..=3, I32) => cursor.count().map(|count| sizes[id as usize - 1] = Some(count)),
            // The details of a data page, a dictionary, or a data page of version 2.
            (5 | 7 | 8, STRUCT) => cursor.fields(|cursor, detail, kind| match (id, detail, kind) {
                (_, 1, I32) => cursor.count().map(|count| levels = count),
                (5, 2, I32) | (8, 4, I32) => cursor.count().map(|number| encoding = number),
                _ => cursor.skip(kind),
            }),
            _ => cursor.skip(kind),
        })?;
        let [Some(page_type), Some(decompressed_bytes), Some(body_bytes)] = sizes else {
            return Err(Fault::Invalid);
        };
        // The numbers are those of `PageType` and `Encoding` in parquet.thrift.
        let content = match (page_type, encoding) {
            (0 | 3, 2 | 8) => Content::Keys,
            (0 | 3, 7) => Content::Suffixes,
            (0 | 3, _) => Content::Values,
            (1, _) => Content::Index,
            (2, _) => Content::Dictionary,
            _ => return Err(Fault::Invalid),
        };
        let stored_bytes = bytes.len() - cursor.0.len() + body_bytes;
        Ok(Self { content, stored_bytes, bytes: decompressed_bytes, levels })
    }
}
