//! Items as bytes: postcard's format, with a check that each comes back in the shape that it had.

use std::any::type_name;
use std::fmt::Display;

use memweir_tracker::untracked;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::shape::Shape;
use crate::error::Error;

/// What a collection can hold. Every type with these bounds is one.
///
/// The stored form has no field names. A type that needs them, through `skip_serializing_if`,
/// `flatten`, an enum that is not externally tagged or a `serde_json::Value`, gives [`Error::Item`].
pub trait Item: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Item for T {}

#[inline(always)]
pub(super) fn shape_of<T: Item>(item: &T) -> Result<Shape, Error> {
    Shape::of(item).map_err(unstorable::<T>)
}

/// Puts the item in `bytes` into `slot`, and returns its shape.
#[inline(always)]
pub(super) fn decode<T: Item>(
    bytes: &[u8],
    fingerprint: [u8; 2],
    slot: &mut Option<T>,
) -> Result<Shape, Error> {
    let mut deserializer = postcard::Deserializer::from_bytes(bytes);
    let outcome = T::deserialize(&mut deserializer);
    // Moving the one-byte error out with `?` makes the compiler copy the item in unaligned pieces.
    let shape = match &outcome {
        Ok(item) => shape_of(item)?,
        Err(error) => return Err(unreadable::<T>(error)),
    };
    *slot = outcome.ok();
    if !deserializer.finalize().is_ok_and(<[u8]>::is_empty) || shape.fingerprint() != fingerprint {
        return Err(unstorable::<T>(ASYMMETRIC));
    }
    Ok(shape)
}

const ASYMMETRIC: &str = "it does not deserialize to what it serialized, as when a field or a \
                          variant is skipped in one direction";

#[cold]
#[inline(never)]
fn unreadable<T>(error: &postcard::Error) -> Error {
    match error {
        postcard::Error::WontImplement => unstorable::<T>(
            "it needs a self-describing format, as `serde_json::Value` and untagged or internally \
             tagged enums do; store that part as a string",
        ),
        error => unstorable::<T>(format_args!("{ASYMMETRIC} ({error})")),
    }
}

#[cold]
pub(super) fn unstorable<T>(problem: impl Display) -> Error {
    Error::Item { type_name: type_name::<T>(), problem: untracked(|| problem.to_string().into()) }
}
