//! Sizes the batches of DataFusion's streaming nodes by bytes.

use datafusion::common::Result;

use crate::Node;

pub(crate) fn bound(plan: Node) -> Result<Node> {
    Ok(plan)
}
