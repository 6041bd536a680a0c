//! Sorts.
