//! DataFusion's windows on memweir's.
