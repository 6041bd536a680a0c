//! The pprof format: gzipped protocol buffers. The messages are the part of `profile.proto` in use.

use std::collections::HashMap;
use std::io::Write;

use flate2::write::GzEncoder;
use prost::Message;

use super::{Frame, HeapProfile};
use crate::account::sampling::MEAN_INTERVAL_BYTES;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}

/// The one mapping, which tells a viewer not to look for the program's symbols.
const MAPPING_ID: u64 = 1;

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: HashMap<&'a str, i64>,
    functions: HashMap<(i64, i64), u64>,
    locations: HashMap<&'a Frame, u64>,
}

impl<'a> Builder<'a> {
    fn string(&mut self, text: &'a str) -> i64 {
        let table = &mut self.profile.string_table;
        *self.strings.entry(text).or_insert_with(|| {
            table.push(text.to_owned());
            table.len() as i64 - 1
        })
    }

    fn in_bytes(&mut self, kind: &'a str) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string("bytes") }
    }

    fn location(&mut self, frame: &'a Frame) -> u64 {
        let name = self.string(&frame.function);
        let filename = self.string(frame.file.as_deref().unwrap_or_default());
        let Profile { function, location, .. } = &mut self.profile;
        let function_id = *self.functions.entry((name, filename)).or_insert_with(|| {
            let id = function.len() as u64 + 1;
            function.push(Function { id, name, filename });
            id
        });
        *self.locations.entry(frame).or_insert_with(|| {
            let id = location.len() as u64 + 1;
            let line = vec![Line { function_id, line: frame.line.unwrap_or(0).into() }];
            location.push(Location { id, mapping_id: MAPPING_ID, line });
            id
        })
    }
}

pub(super) fn encode(heap: &HeapProfile) -> Vec<u8> {
    let task_id = heap.task_id.to_string();
    let mut builder = Builder::default();
    // The format requires the first string to be empty.
    builder.string("");
    builder.profile.sample_type = vec![builder.in_bytes("inuse_space")];
    builder.profile.period_type = Some(builder.in_bytes("space"));
    builder.profile.period = MEAN_INTERVAL_BYTES as i64;
    builder.profile.mapping = vec![Mapping { id: MAPPING_ID, has_functions: true }];
    for site in &heap.sites {
        let operator = site.operator.as_deref().map(|operator| ("operator", operator));
        let labels = [("task", &*heap.task), ("task_id", &*task_id)].into_iter().chain(operator);
        let label = labels
            .map(|(key, text)| Label { key: builder.string(key), text: builder.string(text) })
            .collect();
        let location_id = site.frames.iter().map(|frame| builder.location(frame)).collect();
        builder.profile.sample.push(Sample { location_id, value: vec![site.bytes as i64], label });
    }
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&builder.profile.encode_to_vec())
        .and_then(|()| gzip.finish())
        .expect("a Vec takes every write")
}
