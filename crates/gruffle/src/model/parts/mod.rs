//! The layers and helpers that architectures are built from.

mod attention;
mod experts;
mod feed_forward;
mod keys;
mod net;
mod rope;
mod state_space;
mod weights;

pub use keys::Keys;
pub use net::Net;
pub use rope::RopeRules;
pub use weights::{Weights, constant, floats, split_interleaved};
