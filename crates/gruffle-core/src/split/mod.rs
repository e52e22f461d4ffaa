//! One program on several devices: pipeline splits over GPUs, and offloading to the CPU.
//!
//! A [`Placement`] assigns each op to a device, and so gives each device a [`Partition`]. In a step the devices take
//! turns: each runs a [`Segment`] of consecutive ops, and passes the values that others need through host memory.

mod backend;
mod executable;
mod partition;
mod placement;
mod program;
#[cfg(test)]
mod tests;

pub use backend::{PartitionBackend, Runner, SplitStep, Transfers, Usage};
pub use partition::{Partition, Segment};
pub use placement::{DeviceId, Offload, OffloadMode, Placement, StreamedWork};
pub use program::SplitProgram;
