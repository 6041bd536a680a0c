//! memweir.
