//! A walk over an item that estimates its memory, and finds what the stored form cannot express.
//!
//! For a struct of numbers and strings, the walk compiles to a sum of the strings' lengths.

use std::fmt::Display;
use std::mem::needs_drop;

use memweir_alloc::prefetch;
use serde::Serialize;
use serde::ser::{self, Error as _};

/// A string's or a list's pointer, length and capacity, and the rounding of its allocation.
const ALLOCATION_BYTES: usize = 24 + 16;

/// Odd, with its bits well spread.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// An item's size, and a hash of its numbers, lengths and variants.
///
/// Neither depends on the order in which a map or a set is walked.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    bytes: usize,
    hash: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unsupported(Box<str>);

impl ser::Error for Unsupported {
    #[cold]
    fn custom<M: Display>(message: M) -> Self {
        Self(message.to_string().into())
    }
}

type Outcome<T = ()> = Result<T, Unsupported>;

impl Shape {
    #[inline]
    pub(super) fn of(item: &impl Serialize) -> Outcome<Self> {
        let mut shape = Self::default();
        item.serialize(&mut shape)?;
        Ok(shape)
    }

    /// What a `T` of this shape owns on the heap. Spare capacity is not visible to the walk.
    #[inline]
    fn heap_bytes<T>(self) -> usize {
        if needs_drop::<T>() { self.bytes.saturating_sub(size_of::<T>()) } else { 0 }
    }

    #[inline]
    pub(super) fn memory_bytes<T>(self) -> usize {
        size_of::<T>().max(1) + self.heap_bytes::<T>()
    }

    /// Is stored with the item, and compared with that of what is read back.
    #[inline]
    pub(super) fn fingerprint(self) -> [u8; 2] {
        let hash = self.hash.wrapping_add(self.bytes as u64).wrapping_mul(MULTIPLIER);
        ((hash >> 48) as u16).to_le_bytes()
    }

    #[inline]
    fn add(&mut self, bytes: usize) -> &mut Self {
        self.bytes += bytes;
        self
    }

    /// Variants are stored by number, and `#[serde(skip)]` on one renumbers those after it.
    #[inline]
    fn variant(&mut self, name: &str) -> &mut Self {
        let hash = name.bytes().fold(0u16, |hash, byte| hash.wrapping_mul(251) ^ u16::from(byte));
        self.add(1).mix(hash.into())
    }

    #[inline]
    fn mix(&mut self, hash: u64) -> &mut Self {
        self.hash = self.hash.wrapping_add(hash);
        self
    }

    /// The hash of the earlier parts is multiplied by `weight`, so with 1 their order is ignored.
    #[inline]
    fn part(&mut self, part: &(impl Serialize + ?Sized), weight: u64) -> Outcome {
        let earlier = std::mem::take(&mut self.hash);
        part.serialize(&mut *self)?;
        self.mix(earlier.wrapping_mul(weight));
        Ok(())
    }

    #[inline]
    fn list(&mut self, len: Option<usize>) -> Outcome<&mut Self> {
        let unknown = "it has a map or a list of unknown length, as `#[serde(flatten)]` makes";
        len.map(|_| self.add(ALLOCATION_BYTES)).ok_or_else(|| Unsupported::custom(unknown))
    }
}

/// Also fetches the start of `bytes`, so that a walk can run ahead of the encoder.
#[inline]
fn allocation_bytes(bytes: &[u8]) -> usize {
    prefetch(bytes.as_ptr());
    ALLOCATION_BYTES + bytes.len()
}

macro_rules! leaves {
    ($($method:ident($($argument:tt: $type:ty),*) => $bytes:expr, $hash:expr;)*) => {$(
        #[inline]
        fn $method(self, $($argument: $type),*) -> Outcome {
            self.add($bytes).mix($hash);
            Ok(())
        }
    )*};
}

type Name = &'static str;

impl ser::Serializer for &mut Shape {
    type Ok = ();
    type Error = Unsupported;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    // A float counts only as zero or not, since a conversion in its serde code may round it.
    leaves! {
        serialize_bool(value: bool) => 1, value.into();
        serialize_i8(value: i8) => 1, value as u64;
        serialize_i16(value: i16) => 2, value as u64;
        serialize_i32(value: i32) => 4, value as u64;
        serialize_i64(value: i64) => 8, value as u64;
        serialize_i128(value: i128) => 16, (value ^ (value >> 64)) as u64;
        serialize_u8(value: u8) => 1, value.into();
        serialize_u16(value: u16) => 2, value.into();
        serialize_u32(value: u32) => 4, value.into();
        serialize_u64(value: u64) => 8, value;
        serialize_u128(value: u128) => 16, (value ^ (value >> 64)) as u64;
        serialize_f32(value: f32) => 4, (value != 0.0).into();
        serialize_f64(value: f64) => 8, (value != 0.0).into();
        serialize_char(value: char) => 4, value.into();
        serialize_str(text: &str) => allocation_bytes(text.as_bytes()), text.len() as u64;
        serialize_bytes(bytes: &[u8]) => allocation_bytes(bytes), bytes.len() as u64;
        serialize_none() => 8, 0;
        serialize_unit() => 0, 0;
        serialize_unit_struct(_: Name) => 0, 0;
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Outcome {
        value.serialize(self.add(1))
    }

    #[inline]
    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Outcome {
        self.variant(variant);
        Ok(())
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Outcome {
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Outcome {
        value.serialize(self.variant(variant))
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Outcome<Self> {
        self.list(len)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Outcome<Self> {
        self.list(len)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Outcome<Self> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: Name, _: usize) -> Outcome<Self> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Outcome<Self> {
        Ok(self.variant(variant))
    }

    #[inline]
    fn serialize_struct(self, _: Name, _: usize) -> Outcome<Self> {
        Ok(self)
    }

    #[inline]
    fn serialize_struct_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Outcome<Self> {
        Ok(self.variant(variant))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! compounds {
    ($($trait:ident: $($method:ident($($name:ty)?) * $weight:expr),* $(=> $skip:ident)?;)*) => {$(
        impl ser::$trait for &mut Shape {
            type Ok = ();
            type Error = Unsupported;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? part: &T) -> Outcome {
                self.part(part, $weight)
            })*

            $(fn $skip(&mut self, field: Name) -> Outcome {
                Err(Unsupported::custom(format_args!(
                    "its field `{field}` has `skip_serializing_if`, which needs a format with field names"
                )))
            })?

            #[inline]
            fn end(self) -> Outcome {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq: serialize_element() * 1;
    SerializeTuple: serialize_element() * MULTIPLIER;
    SerializeTupleStruct: serialize_field() * MULTIPLIER;
    SerializeTupleVariant: serialize_field() * MULTIPLIER;
    SerializeMap: serialize_key() * 1, serialize_value() * 1;
    SerializeStruct: serialize_field(Name) * MULTIPLIER => skip_field;
    SerializeStructVariant: serialize_field(Name) * MULTIPLIER => skip_field;
}
