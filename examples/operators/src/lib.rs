//! Spilling query operators over Arrow batches, built on memweir.
