//! What a plan needs in memory and where it lies. All of it is allocated at load, or counted in a dry run.

mod expert_cache;
mod gemv_limits;
mod layout;
mod resident;
mod staging;
mod usage;

pub use expert_cache::{CacheLayout, ExpertCopy, MixtureSlots};
pub use layout::Layout;
pub use resident::{STREAMING_BUFFERS, StreamedMatrix};
pub use staging::{HostStep, QUEUE_DEPTH, transfer_ranges};
pub(crate) use usage::DryRun;
pub use usage::{driver_bytes, usage};
