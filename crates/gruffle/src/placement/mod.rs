//! The memory plan: which devices to open and what goes where, decided before anything is loaded.
//!
//! A plan is a pure function of the model, the options and the room on each device. It sizes a partition by a dry
//! run of its back end's own allocation code.

mod beside;
mod cgroup;
mod context;
mod drafters;
mod drafting;
mod expert_cache;
mod fit;
mod gpus;
mod hardware;
mod host;
mod limits;
#[cfg(test)]
mod lowering_tests;
mod machine;
mod offloads;
mod plan;
mod planner;
mod report;
mod shares;
#[cfg(test)]
mod tests;

pub use beside::Beside;
pub use drafters::with_wanted_head;
pub use drafting::{check_drafters, with_drafts};
pub use gpus::{GpuSearch, open_backend};
pub use hardware::Hardware;
pub use limits::{limits_for, program_for};
pub use plan::MemoryPlan;
pub use report::{Bytes, DevicePlan};
