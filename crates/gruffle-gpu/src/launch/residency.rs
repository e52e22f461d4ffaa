//! Keeps the blocks of consecutive matmuls at one for each SM.
//!
//! With PDL, a block takes the first half of an SM that is free. After a short or small kernel some SMs are wholly
//! free, and would get two blocks while others get none. Every later kernel inherits that, and runs at the pace of
//! those SMs. So every other matmul takes a little more than half of an SM's shared memory, and never fits twice. The
//! kernel after it then finds exactly one place on each SM.

use crate::heuristics::matmul::GemvBlock;
use crate::kernel::gemv::SelectorType;
use crate::kernel::matmul::MatmulKernel;
use crate::kernel::moe::MoeKernel;
use crate::kernel::{Kernel, Launch};
use crate::target::Target;

/// Gives the larger half of an SM to each matmul that takes a half, unless the launch before it has that.
///
/// A router's GEMV ends too soon to hold its place for the experts after it, so it leaves the larger half to them.
pub fn alternate_halves(launches: &mut [Launch], target: &Target) {
    let mut is_taken = false;
    for index in 0..launches.len() {
        let mut later = launches[index + 1..].iter();
        let next = later.find(|it| !matches!(it.kernel, Kernel::Moe(MoeKernel::PostMisses(..))));
        let is_router = next.is_some_and(|next| chooses_experts(&next.kernel));
        let launch = &mut launches[index];
        is_taken = takes_half(&launch.kernel) && !is_taken && !is_router && launch.blocks <= target.sm_count;
        launch.takes_larger_half = is_taken;
    }
}

fn takes_half(kernel: &Kernel) -> bool {
    match kernel {
        Kernel::Gemv(gemv) => {
            gemv.all().all(|it| matches!(it.block, GemvBlock::Wgmma { blocks_per_sm: 2, .. }))
        }
        kernel => matches!(kernel, Kernel::Matmul(MatmulKernel::WgmmaGemm { co_resident: true, .. })),
    }
}

fn chooses_experts(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Gemv(gemv) if gemv.all().any(|it| matches!(it.selector, SelectorType::Expert(_))))
}
