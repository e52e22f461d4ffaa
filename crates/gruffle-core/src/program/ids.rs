//! The indices by which ops name a program's values, weights, caches and states.

/// An index into a program's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// An index into [`Program::weights`](crate::Program::weights).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// An index into [`Program::ropes`](crate::Program::ropes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RopeId(pub usize);

/// An index into [`Program::caches`](crate::Program::caches).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// An index into [`Program::states`](crate::Program::states).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub usize);

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// A row for each token of the step.
    Tokens,
    /// A row for each token whose logits are needed.
    Outputs,
}
