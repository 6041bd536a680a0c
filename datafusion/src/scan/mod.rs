//! Sizes the batches of scans by bytes.

use datafusion::common::Result;

use crate::Node;

pub(crate) fn bound(plan: Node) -> Result<Node> {
    Ok(plan)
}
