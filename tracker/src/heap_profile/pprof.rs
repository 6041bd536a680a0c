//! The pprof format: a gzipped `Profile` message. The field numbers are those of `profile.proto`.

use std::collections::HashMap;
use std::hash::Hash;
use std::io::Write;

use flate2::write::GzEncoder;
use prost::encoding::{bytes, uint64};

use super::{Frame, HeapProfile};
use crate::account::sampling::MEAN_INTERVAL_BYTES;
use crate::text::Printable;

const SAMPLE_TYPE: u32 = 1;
const SAMPLE: u32 = 2;
const MAPPING: u32 = 3;
const LOCATION: u32 = 4;
const FUNCTION: u32 = 5;
const STRING_TABLE: u32 = 6;
const PERIOD_TYPE: u32 = 11;
const PERIOD: u32 = 12;

const MAPPING_ID: u64 = 1;

/// A message of numeric fields. No number is negative, so `int64` and `bool` encode alike.
fn message(fields: &[(u32, u64)]) -> Vec<u8> {
    let mut message = Vec::new();
    fields.iter().for_each(|(field, value)| uint64::encode(*field, value, &mut message));
    message
}

/// The id of `key`, counted from one, and whether it is new.
fn intern<K: Eq + Hash>(ids: &mut HashMap<K, u64>, key: K) -> (u64, bool) {
    let next = ids.len() as u64 + 1;
    let id = *ids.entry(key).or_insert(next);
    (id, id == next)
}

/// Appends each string, function and location when it is first used.
#[derive(Default)]
struct Encoder<'a> {
    profile: Vec<u8>,
    strings: HashMap<&'a str, u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<&'a Frame, u64>,
}

impl<'a> Encoder<'a> {
    fn add(&mut self, field: u32, value: Vec<u8>) {
        bytes::encode(field, &value, &mut self.profile);
    }

    fn string(&mut self, text: &'a str) -> u64 {
        let (id, is_new) = intern(&mut self.strings, text);
        if is_new {
            // Viewers print labels to a terminal as they are.
            self.add(STRING_TABLE, Printable(text).to_string().into());
        }
        id - 1
    }

    /// A `ValueType` or a `Label`.
    fn string_pair(&mut self, first: &'a str, second: &'a str) -> Vec<u8> {
        message(&[(1, self.string(first)), (2, self.string(second))])
    }

    fn location(&mut self, frame: &'a Frame) -> u64 {
        let name = self.string(&frame.function);
        let file = self.string(frame.file.as_deref().unwrap_or_default());
        let (function_id, is_new) = intern(&mut self.functions, (name, file));
        if is_new {
            self.add(FUNCTION, message(&[(1, function_id), (2, name), (4, file)]));
        }
        let (id, is_new) = intern(&mut self.locations, frame);
        if is_new {
            let line = message(&[(1, function_id), (2, frame.line.unwrap_or(0).into())]);
            let mut location = message(&[(1, id), (2, MAPPING_ID)]);
            bytes::encode(4, &line, &mut location);
            self.add(LOCATION, location);
        }
        id
    }
}

pub(super) fn encode(heap: &HeapProfile) -> Vec<u8> {
    let task_id = heap.task_id.to_string();
    let mut encoder = Encoder::default();
    // The format requires the first string to be empty.
    encoder.string("");
    for (field, name) in [(SAMPLE_TYPE, "inuse_space"), (PERIOD_TYPE, "space")] {
        let value_type = encoder.string_pair(name, "bytes");
        encoder.add(field, value_type);
    }
    uint64::encode(PERIOD, &(MEAN_INTERVAL_BYTES as u64), &mut encoder.profile);
    // `has_functions` tells a viewer not to look for the program's symbols.
    encoder.add(MAPPING, message(&[(1, MAPPING_ID), (7, 1)]));
    for site in &heap.sites {
        let locations: Vec<_> = site.frames.iter().map(|frame| encoder.location(frame)).collect();
        let mut sample = message(&[(2, site.bytes as u64)]);
        uint64::encode_packed(1, &locations, &mut sample);
        let operator = site.operator.as_deref().map(|operator| ("operator", operator));
        let labels = [("task", &*heap.task), ("task_id", &*task_id)].into_iter().chain(operator);
        labels
            .for_each(|(key, text)| bytes::encode(3, &encoder.string_pair(key, text), &mut sample));
        encoder.add(SAMPLE, sample);
    }
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&encoder.profile).and_then(|()| gzip.finish()).expect("a Vec takes every write")
}
