//! Shares one execution among the partitions of a node.

use datafusion::common::{Result, internal_err};

/// A handle for each partition that has yet to be executed. The execution lives until every handle
/// is gone, so partitions may be run one after another.
#[derive(Debug)]
pub(crate) struct Handout<T>(Vec<Option<T>>);

impl<T> Default for Handout<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone> Handout<T> {
    /// The handle of `partition`. If that is taken, a new execution begins.
    pub(crate) fn take(
        &mut self,
        partition: usize,
        partitions: usize,
        begin: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if partition >= partitions {
            return internal_err!("there is no partition {partition} among {partitions}");
        }
        if let Some(handle) = self.0.get_mut(partition).and_then(Option::take) {
            return Ok(handle);
        }
        let handle = begin()?;
        self.0 =
            (0..partitions).map(|other| (other != partition).then(|| handle.clone())).collect();
        Ok(handle)
    }
}
