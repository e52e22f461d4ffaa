//! gruffle's CPU back end.
