//! Types that the stored form can and cannot express.

use std::collections::{BTreeMap, HashMap};

use memweir_spill::Error;
use memweir_spill::collections::{CollectionsExt, Item};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::sort_all;
use crate::support::{MIB, Rig};

/// The first push is refused, with memory to spare.
#[track_caller]
fn assert_refused<T: Item>(make: impl Fn() -> T, cause: &str) {
    let task = Rig::new(MIB).task();
    let mut sorter = task.sorter_by_key(|_: &T| 0);
    for error in [sorter.push(make()).unwrap_err(), task.queue().push(make()).unwrap_err()] {
        assert!(
            matches!(error, Error::Item { .. }) && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(sorter.finish().unwrap().count(), 0);
}

#[test]
fn types_that_need_field_names_are_refused_at_once() {
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
        count: u8,
    }
    #[derive(Serialize, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        rest: BTreeMap<String, u8>,
    }
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u8),
    }
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Tagged {
        Click { x: u8 },
    }
    assert_refused(|| Sparse { note: None, count: 0 }, "`note` has `skip_serializing_if`");
    assert_refused(|| Flat { rest: BTreeMap::new() }, "flatten");
    assert_refused(|| Untagged::Number(1), "untagged");
    assert_refused(|| Tagged::Click { x: 1 }, "internally tagged");
    assert_refused(|| json!({"a": [1]}), "serde_json::Value");
}

#[test]
fn a_variant_that_would_come_back_as_another_is_an_error() {
    #[derive(Debug, Default, Serialize, Deserialize)]
    enum Level {
        Low,
        #[default]
        #[serde(skip)]
        Unknown,
        High,
        Highest,
    }
    assert_refused(|| Level::High, "skipped in one direction");
    assert_refused(Level::default, "cannot be serialized");

    let task = Rig::new(MIB).task();
    let queue = task.queue();
    queue.push(Level::Low).and_then(|()| queue.push(Level::High)).unwrap();
    assert!(matches!(queue.pop(), Ok(Some(Level::Low))));
    assert!(matches!(queue.pop(), Err(Error::Item { .. })));
    assert!(queue.is_empty());
}

#[test]
fn a_field_that_would_come_back_as_another_is_an_error() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Shifted {
        #[serde(skip_serializing)]
        first: u32,
        middle: u32,
        #[serde(skip_deserializing)]
        last: u32,
    }
    let shifted = |middle, last| Shifted { first: 1, middle, last };
    assert_refused(|| shifted(0, 2), "skipped in one direction");
    assert_refused(|| shifted(2, 2), "skipped in one direction");

    // The sample sees only the first.
    let queue = Rig::new(MIB).task().queue();
    queue.push(shifted(0, 0)).and_then(|()| queue.push(shifted(0, 2))).unwrap();
    assert_eq!(queue.pop().unwrap().unwrap().first, 0);
    assert!(matches!(queue.pop(), Err(Error::Item { .. })));
}

#[test]
fn every_kind_of_serde_value_comes_back() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Node {
        Leaf,
        Nested(Option<Option<()>>),
        Numbers(i128, f64, char),
        Branch { children: Vec<Node>, names: HashMap<String, Vec<u8>> },
    }
    let names = (0..20).map(|n| (n.to_string(), vec![n; n.into()])).collect();
    let mut nodes = vec![Node::Leaf, Node::Nested(Some(None)), Node::Numbers(i128::MIN, -0.5, 'é')];
    nodes.push(Node::Branch { children: nodes.clone(), names });
    let rig = Rig::new(MIB);
    assert_eq!(sort_all(rig.forced_task().sorter_by_key(|_| 0), nodes.clone()).unwrap(), nodes);
}
