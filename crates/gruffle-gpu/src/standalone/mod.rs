//! The matmul and the selective scan by themselves, on a caller's own buffers and streams.

mod checks;
mod matmul;
mod scan;

pub use matmul::{Matmul, Numbers};
pub use scan::{Scan, ScanBuffers};

pub use crate::kernel::prologue::HalfType;
