//! The windows that memweir runs.

use super::Candidate;
use crate::Node;

pub(super) fn candidate(_: &Node) -> Option<Candidate<'_>> {
    None
}
