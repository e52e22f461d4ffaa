//! The `gruffle` program.

fn main() {}
