//! The device that the kernels run on.

use std::fmt;

use gruffle_core::Backend;

use crate::error::Result;

/// An NVIDIA GPU, through its primary context: the one that the CUDA runtime and most libraries use.
#[derive(Clone)]
pub struct Gpu(pub(super) gruffle_gpu::Gpu);

impl Gpu {
    /// Opens `cuda:ordinal`, and finds or installs NVRTC.
    pub fn open(ordinal: usize) -> Result<Self> {
        Ok(Self(gruffle_gpu::Gpu::open(ordinal)?))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.describe())
    }
}
