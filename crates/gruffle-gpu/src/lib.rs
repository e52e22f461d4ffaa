//! gruffle's GPU back end.

pub mod compiler;
