//! Runs steps: CUDA graphs for decode, the queue of steps in flight, and one device's part of a split.

mod executable;
mod expert_cache;
mod graphs;
mod miss_server;
mod runner;
mod weight_streamer;

pub use executable::GpuExecutable;
pub use runner::GpuRunner;
