//! Keeps the blocks of consecutive matmuls at one for each SM.
//!
//! With PDL, a block takes the first half of an SM that is free. After a short or small kernel some SMs are wholly
//! free, and would get two blocks while others get none. Every later kernel inherits that, and runs at the pace of
//! those SMs. So every other matmul takes a little more than half of an SM's shared memory, and never fits twice. The
//! kernel after it then finds exactly one place on each SM.

use crate::heuristics::matmul::GemvBlock;
use crate::kernel::matmul::MatmulKernel;
use crate::kernel::{Kernel, Launch};
use crate::target::Target;

/// Gives the larger half of an SM to each matmul that takes a half, unless the launch before it has that.
pub fn alternate_halves(launches: &mut [Launch], target: &Target) {
    let mut is_taken = false;
    for launch in launches {
        let takes_half = match &launch.kernel {
            Kernel::Gemv(gemv) => {
                gemv.all().all(|it| matches!(it.block, GemvBlock::Wgmma { blocks_per_sm: 2, .. }))
            }
            kernel => matches!(kernel, Kernel::Matmul(MatmulKernel::WgmmaGemm { co_resident: true, .. })),
        };
        launch.takes_larger_half = takes_half && !is_taken && launch.blocks <= target.sm_count;
        is_taken = launch.takes_larger_half;
    }
}
