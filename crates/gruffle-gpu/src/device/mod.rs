//! The machine's GPUs: listing them, opening one as a back end, and checking that it works.

mod bus;
mod discovery;
mod gpu;
mod self_test;

pub use discovery::{AMD_CAVEAT, DeviceInfo};
pub use gpu::Gpu;
