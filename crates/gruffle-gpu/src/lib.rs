//! gruffle's GPU back end.
