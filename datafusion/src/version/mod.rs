//! All that differs between the two versions of DataFusion. Both files have the same items.

#[cfg(feature = "datafusion-55")]
mod v55;
#[cfg(feature = "datafusion-55")]
pub(crate) use v55::*;

#[cfg(not(feature = "datafusion-55"))]
mod v56;
#[cfg(not(feature = "datafusion-55"))]
pub(crate) use v56::*;
