//! Reserves for one message, fetches the buffers of it that are needed, and decodes them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::{Buffer, MutableBuffer};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ipc::reader::{read_dictionary, read_record_batch};
use datafusion::arrow::ipc::{self, CompressionType};
use datafusion::common::{DataFusionError, Result};

use super::input::Input;
use super::layout::{Layout, projected_buffers};
use super::{invalid, parse, unsigned};
use crate::scan::budget::reserve;
use crate::version::decode_schema;

/// Arrow copies a buffer that is not aligned for its type.
const ALIGNMENT_BYTES: usize = 64;

/// A compressed buffer starts with its plain length, or with -1 if it was left plain.
const PREFIX_BYTES: usize = 8;

/// The prefix, and the start of an LZ4 frame up to the byte that gives its block size.
const HEAD_BYTES: usize = PREFIX_BYTES + 6;

/// Arrow decompresses a longer buffer into a vector that starts at this size, and doubles.
const PREALLOCATED_BYTES: usize = 64 << 20;

const ZSTD_CONTEXT_BYTES: usize = 256 << 10;

/// What zstd keeps of such a longer buffer, at all of its ordinary levels.
const ZSTD_WINDOW_BYTES: usize = 8 << 20;

pub(super) struct Decoder {
    schema: SchemaRef,
    layouts: Vec<Layout>,
    columns: Vec<usize>,
    dictionaries: HashMap<i64, ArrayRef>,
}

/// A buffer that is needed.
struct Part {
    /// Where the metadata describes it.
    entry: usize,
    file_offset: u64,
    /// Its place in a body that has no other buffers.
    place: Range<usize>,
}

/// The needed buffers of a message.
#[derive(Default)]
struct Body {
    parts: Vec<Part>,
    bytes: usize,
    codec: Option<CompressionType>,
}

impl Decoder {
    pub(super) fn new(schema: Option<ipc::Schema<'_>>, columns: &[usize]) -> Result<Self> {
        let schema = schema.ok_or_else(|| invalid("the schema is missing"))?;
        if !schema.endianness().equals_to_target_endianness() {
            return Err(invalid("the file has another byte order than this machine"));
        }
        let layouts = schema.fields().into_iter().flatten().map(Layout::of).collect();
        let schema = Arc::new(decode_schema(schema)?);
        Ok(Self { schema, layouts, columns: columns.to_vec(), dictionaries: HashMap::new() })
    }

    /// Returns a record batch, and keeps a dictionary if a projected column uses it.
    pub(super) async fn decode(
        &mut self,
        input: &mut Input,
        mut metadata: Vec<u8>,
        body_offset: u64,
    ) -> Result<Option<RecordBatch>> {
        let message = parse(&metadata)?;
        let (body, earlier) = match message.header_as_dictionary_batch() {
            Some(dictionary) if !self.uses(dictionary.id()) => return Ok(None),
            Some(dictionary) => {
                let values = dictionary.data().ok_or_else(|| invalid("a dictionary is empty"))?;
                let earlier = self.dictionaries.get(&dictionary.id());
                let body = Body::of(values, |_| true, &metadata, input, body_offset)?;
                (body, earlier.filter(|_| dictionary.isDelta()))
            }
            None => {
                let batch = message.header_as_record_batch();
                let batch = batch.ok_or_else(|| invalid("a message is not a batch"))?;
                let flags =
                    projected_buffers(&self.layouts, &self.columns, batch, message.version());
                let is_needed = |buffer| flags.get(buffer) == Some(&true);
                (Body::of(batch, is_needed, &metadata, input, body_offset)?, None)
            }
        };
        let mut bytes = body.bytes.saturating_add(body.bytes_to_decompress(input).await?);
        if let Some(earlier) = earlier {
            // A delta is joined to a copy of the values so far.
            bytes = bytes.saturating_mul(2).saturating_add(earlier.get_array_memory_size());
        }
        // One reservation, so that no scan holds half of what it needs while it waits for the rest.
        let room = reserve(bytes.saturating_add(input.scratch_bytes())).await;
        let _room = room.map_err(|error| with_advice(error, input))?;

        let body = body.fetch(input, &mut metadata).await?;
        let message = parse(&metadata)?;
        let (Self { schema, columns, dictionaries, .. }, version) = (self, message.version());
        if let Some(dictionary) = message.header_as_dictionary_batch() {
            read_dictionary(&body, dictionary, schema, dictionaries, &version)?;
        }
        let batch = message.header_as_record_batch().map(|batch| {
            let (schema, columns) = (Arc::clone(schema), Some(&columns[..]));
            read_record_batch(&body, batch, schema, dictionaries, columns, &version)
        });
        Ok(batch.transpose()?)
    }

    fn uses(&self, dictionary: i64) -> bool {
        let mut layouts = self.columns.iter().filter_map(|&column| self.layouts.get(column));
        layouts.any(|layout| layout.dictionaries.contains(&dictionary))
    }
}

fn with_advice(error: DataFusionError, input: &Input) -> DataFusionError {
    let DataFusionError::ResourcesExhausted(message) = error else { return error };
    DataFusionError::ResourcesExhausted(format!(
        "{message}; or select fewer columns of {}, or write it in smaller batches",
        input.path
    ))
}

impl Body {
    /// `batch` is a part of `metadata`.
    fn of(
        batch: ipc::RecordBatch<'_>,
        is_needed: impl Fn(usize) -> bool,
        metadata: &[u8],
        input: &Input,
        body_offset: u64,
    ) -> Result<Self> {
        let codec = batch.compression().map(|compression| compression.codec());
        let prefix_bytes = codec.map_or(0, |_| PREFIX_BYTES);
        let mut body = Self { codec, ..Self::default() };
        let buffers = batch.buffers().into_iter().flatten().enumerate();
        for (_, buffer) in buffers.filter(|&(at, _)| is_needed(at)) {
            let file_offset = body_offset.saturating_add(unsigned(buffer.offset())?);
            let bytes = unsigned(buffer.length())?;
            input.end_of(file_offset, bytes)?;
            let start = (body.bytes + prefix_bytes).next_multiple_of(ALIGNMENT_BYTES);
            let place = start - prefix_bytes..start - prefix_bytes + bytes as usize;
            let entry = buffer.0.as_ptr().addr() - metadata.as_ptr().addr();
            body.bytes = place.end;
            body.parts.push(Part { entry, file_offset, place });
        }
        Ok(body)
    }

    /// The plain buffers, and the most that the codec takes for any one of them meanwhile.
    async fn bytes_to_decompress(&self, input: &mut Input) -> Result<usize> {
        let Some(codec) = self.codec else { return Ok(0) };
        let (mut plain_bytes, mut scratch_bytes) = (0_usize, 0);
        for part in self.parts.iter().filter(|part| part.place.len() >= HEAD_BYTES) {
            let mut head = [0; HEAD_BYTES];
            input.read(part.file_offset, &mut head).await?;
            let [prefix @ .., _, _, _, _, _, descriptor] = head;
            let Ok(bytes) = usize::try_from(i64::from_le_bytes(prefix)) else { continue };
            let is_grown = bytes > PREALLOCATED_BYTES;
            let capacity = if is_grown { (bytes + 1).next_power_of_two() } else { bytes };
            let codec_bytes = match codec {
                // A compressed block, two plain ones, and a window no larger than the least block.
                CompressionType::LZ4_FRAME => (3 << (8 + 2 * ((descriptor >> 4) & 7))) + (64 << 10),
                _ => ZSTD_CONTEXT_BYTES + usize::from(is_grown) * ZSTD_WINDOW_BYTES,
            };
            plain_bytes = plain_bytes.saturating_add(capacity);
            scratch_bytes = scratch_bytes.max(codec_bytes + usize::from(is_grown) * capacity / 2);
        }
        Ok(plain_bytes.saturating_add(scratch_bytes))
    }

    /// Also points the entries of `metadata` at the new places.
    async fn fetch(self, input: &mut Input, metadata: &mut [u8]) -> Result<Buffer> {
        let mut body = MutableBuffer::from_len_zeroed(self.bytes);
        for Part { entry, file_offset, place } in self.parts {
            let moved = ipc::Buffer::new(place.start as i64, place.len() as i64);
            metadata[entry..][..moved.0.len()].copy_from_slice(&moved.0);
            input.read_reserved(file_offset, &mut body.as_slice_mut()[place]).await?;
        }
        Ok(body.into())
    }
}
