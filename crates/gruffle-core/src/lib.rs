//! What gruffle's models and back ends share: weight formats, programs, batches, splits over devices, and the
//! scalar reference.
//!
//! This crate is internal. Programs use the `gruffle` crate, which pins its exact version.

mod backend;
mod batch;
pub mod bench;
mod cache_dir;
mod error;
mod extras;
pub mod formats;
mod head_step;
pub mod host;
pub mod kv;
mod limits;
mod lock;
mod program;
pub mod progress;
mod reference;
mod sampling;
pub mod split;

pub use backend::{Backend, Executable, ExpertHits, Outputs, Precision};
pub use batch::{Batch, RowCounts, Slots, Span, Token, Want};
pub use cache_dir::cache_dir;
pub use error::{Error, Result};
pub use extras::{Coordinates, Extras, GivenRows};
pub use gruffle_gguf::{Tensor, TensorType};
pub use head_step::HeadStep;
pub use kv::{CacheType, CacheTypes, PAGE_TOKENS, Paging};
pub use limits::Limits;
pub use lock::lock_file;
pub use program::{
    Activation, Attention, CacheId, Delta, DeltaInputs, DeltaWeights, ExpertGroups, ExpertLinear, Experts,
    Head, HeadKind, LatentHeads, LongRope, Mixture, Op, OpWeights, Pairing, Pass, PassResults, Program,
    ProgramBuilder, Reduction, Rope, RopeId, RouteWeights, Rows, Runs, Scan, ScanInputs, ScanWeights,
    ScoreMod, Scoring, StateId, Value, WeightId,
};
pub use reference::Reference;
pub use sampling::{LogitAdjustment, SampleParams, TokenMask, logprobs, split_mix};
