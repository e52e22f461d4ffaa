//! From a JSON schema as clients write it to one that a grammar can hold, and that never dead-ends.
//!
//! `normalize` rewrites what it knows, and passes over what no grammar holds. llguidance may still refuse the rest,
//! and `relax` then finds the keyword to blame.

mod context;
mod keys;
mod keyword;
mod limits;
mod normalize;
pub mod pattern;
mod recursion;
mod relax;
mod subschemas;
#[cfg(test)]
mod tests;
mod variants;

pub use limits::{MAX_SOURCE_BYTES, check_size};
pub use relax::{Demand, compile_all};
pub use subschemas::with_definitions;
pub use variants::{COMBINATORS, KINDS, Variant, object_variants, resolve, variants};
