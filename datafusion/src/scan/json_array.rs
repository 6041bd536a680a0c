//! Turns the text of a JSON array into one line for each element, a part at a time.

use bytes::Bytes;
use datafusion::arrow::error::ArrowError;
use datafusion::common::Result;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Default)]
pub(super) struct JsonArray {
    place: Place,
    /// The brackets and braces that are open in the current element.
    depth: isize,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Before,
    Inside,
    InString,
    AfterBackslash,
    After,
    /// There was text outside the array.
    Astray,
}

impl JsonArray {
    pub(super) fn lines_of(&mut self, part: &[u8]) -> Bytes {
        let mut lines = Vec::with_capacity(part.len());
        lines.extend(part.iter().filter_map(|&byte| self.convert(byte)));
        lines.into()
    }

    /// Call it at the end of the file.
    pub(super) fn finish(&self) -> Result<()> {
        let problem = match self.place {
            Place::Before | Place::After => return Ok(()),
            Place::Astray => "the file has text outside its array",
            _ => "the file ends inside its array",
        };
        Err(ArrowError::JsonError(problem.to_owned()).into())
    }

    fn convert(&mut self, byte: u8) -> Option<u8> {
        match (self.place, byte) {
            (Place::Before, b'[') => {
                self.place = Place::Inside;
                return None;
            }
            (Place::Before, _) if BYTE_ORDER_MARK.contains(&byte) => return None,
            (Place::Before | Place::After, _) if byte.is_ascii_whitespace() => return None,
            (Place::Before | Place::After | Place::Astray, _) => {
                self.place = Place::Astray;
                return None;
            }
            (Place::Inside, b']') if self.depth == 0 => {
                self.place = Place::After;
                return None;
            }
            (Place::Inside, b',') if self.depth == 0 => return Some(b'\n'),
            (Place::Inside, b'[' | b'{') => self.depth += 1,
            (Place::Inside, b']' | b'}') => self.depth -= 1,
            (Place::Inside, b'"') | (Place::AfterBackslash, _) => self.place = Place::InString,
            (Place::InString, b'"') => self.place = Place::Inside,
            (Place::InString, b'\\') => self.place = Place::AfterBackslash,
            (Place::Inside | Place::InString, _) => {}
        }
        Some(byte)
    }
}
