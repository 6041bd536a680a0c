//! Bounds what writers hold.

use datafusion::common::Result;

use crate::Node;

pub(crate) fn bound(plan: Node) -> Result<Node> {
    Ok(plan)
}
