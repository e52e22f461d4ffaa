//! A model as a flat list of coarse ops.
//!
//! Every value is a matrix of f32 that one op writes: a row for each token of the step, or for each output.
//! Model code checks a file's shapes before it builds, so a mismatch here is a bug and panics.

mod builder;
mod head;
mod ids;
mod listing;
mod mixture;
mod op;
mod shapes;

pub use builder::ProgramBuilder;
pub use head::{Head, HeadKind, Pass, PassResults};
pub use ids::*;
pub use listing::Program;
pub use mixture::{ExpertLinear, Mixture};
pub use op::{Op, OpWeights};
pub use shapes::*;
