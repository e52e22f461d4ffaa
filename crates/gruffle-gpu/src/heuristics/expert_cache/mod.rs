//! Decides what a cache of experts holds: how large its pools are, and which experts go where.

mod directory;
mod sizes;
#[cfg(test)]
mod tests;

pub use directory::{Admission, Directory, ExpertCosts, MixtureShape};
pub use sizes::{PoolDemand, pool_slots};

/// From so many tokens on, a mixture has enough misses for the bus to take a share of them. The host then waits
/// for its routes.
pub const LONG_STEP_TOKENS: usize = 32;
