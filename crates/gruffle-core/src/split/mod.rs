//! One program on several devices: pipeline splits over GPUs, and offloading to the CPU.
//!
//! A [`Placement`] assigns each op to a device, and so gives each device a [`Partition`]. In a step the devices take
//! turns: each runs a [`Segment`] of consecutive ops, and passes the values that others need through host memory.
//! With an [`ExpertCache`], one GPU has all ops instead, and the CPU works beside it.

mod backend;
mod executable;
mod expert_cache;
mod partition;
mod placement;
mod program;
#[cfg(test)]
mod tests;

pub use backend::{PartitionBackend, Runner, SplitStep, Transfers, Usage};
pub use expert_cache::{ExpertCache, HostExperts, HostRates, Miss};
pub use partition::{Partition, Segment};
pub use placement::{DeviceId, Offload, OffloadMode, Placement, StreamedWork};
pub use program::SplitProgram;
