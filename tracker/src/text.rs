//! How sizes, times and users' labels are written.

use std::fmt::{self, Write};
use std::time::Duration;

use serde::Serializer;

/// Displays a number of bytes, as in `1.5 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&bytesize::ByteSize(self.0 as u64).display().iec().to_string())
    }
}

/// Displays text with its control characters escaped, so that it cannot steer a terminal or forge
/// a line of a log.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| {
            let reorders_text =
                matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || reorders_text {
                write!(f, "{}", character.escape_default())
            } else {
                f.write_char(character)
            }
        })
    }
}

/// Displays a long label without its middle, so that a whole SQL statement cannot swamp a message.
pub(crate) struct Brief<'a>(pub(crate) &'a str);

impl fmt::Display for Brief<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const START_BYTES: usize = 64;
        // A holder's label ends in its tracker's, which must stay.
        const END_BYTES: usize = 32;
        let text = self.0;
        if text.len() <= START_BYTES + END_BYTES {
            return Printable(text).fmt(f);
        }
        let start = &text[..text.floor_char_boundary(START_BYTES)];
        let end = &text[text.ceil_char_boundary(text.len() - END_BYTES)..];
        write!(f, "{}…{}", Printable(start), Printable(end))
    }
}

pub(crate) fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}
