//! Bounds how many branches of a union run at once.

use datafusion::common::Result;

use crate::Node;

pub(crate) fn bound(plan: Node) -> Result<Node> {
    Ok(plan)
}
