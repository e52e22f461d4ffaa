//! What a plan needs in memory and where it lies. All of it is allocated at load, or counted in a dry run.

mod gemv_limits;
mod layout;
mod resident;
mod staging;
mod usage;

pub use layout::Layout;
pub use resident::{STREAMING_BUFFERS, StreamedMatrix};
pub use staging::{QUEUE_DEPTH, transfer_ranges};
pub use usage::usage;
pub(crate) use usage::{DryRun, driver_bytes};
