//! The sorter, the fold map and the queue, against the standard library's.

mod failures;
mod items;
mod limits;
mod results;
mod sizes;
mod waits;

use fastrand::Rng;
use memweir_spill::collections::{Item, Sorted, Sorter};
use memweir_spill::{Error, Task};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Visit {
    user: u32,
    number: usize,
    page: String,
}

/// Visits of `users`, numbered in order, whose strings are charged to no task.
fn visits(rng: &mut Rng, count: usize, users: u32) -> Vec<Visit> {
    let visit =
        |number| Visit { user: rng.u32(..users), number, page: "p".repeat(rng.usize(..200)) };
    (0..count).map(visit).collect()
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

fn filled<T: Item + Clone>(mut sorter: Sorter<T>, items: &[T]) -> Sorter<T> {
    items.iter().for_each(|item| sorter.push(item.clone()).unwrap());
    sorter
}

fn all<T: Item>(items: Result<Sorted<T>, Error>) -> Vec<T> {
    items.unwrap().map(Result::unwrap).collect()
}

fn sort_all<T: Item>(
    mut sorter: Sorter<T>,
    items: impl IntoIterator<Item = T>,
) -> Result<Vec<T>, Error> {
    items.into_iter().try_for_each(|item| sorter.push(item))?;
    sorter.finish()?.collect()
}

fn has_spilled(task: &Task) -> bool {
    task.profile().spill_written_bytes > 0
}
