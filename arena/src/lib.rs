//! memweir's containers: arena, plain-data arrays, hash tables and block pool.
