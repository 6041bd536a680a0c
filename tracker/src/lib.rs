//! Who owns which bytes: memweir's accounts, limits, reservations and collector.
