//! The launches of the kernels that treat each row alone.

use crate::driver::Address;
use crate::kernel::elementwise::{ElementwiseKernel, OutputRows, Scale, Unary};
use crate::kernel::{Kernel, Launch};
use crate::target::constants::ELEMENTWISE_COLUMNS;
use crate::target::twin::Twin;

/// The rows of f32 that an elementwise kernel is to write.
#[derive(Clone, Copy, Debug)]
pub struct ElementwiseOutput {
    pub address: Address,
    pub rows: usize,
    pub width: usize,
}

impl ElementwiseOutput {
    /// Launches a kernel over the output. `arguments` is given the output as the kernel takes it.
    pub fn launch<A: Twin + 'static>(
        self,
        kernel: impl Into<Kernel>,
        arguments: impl FnOnce(OutputRows) -> A,
    ) -> Launch {
        let rows = OutputRows { out: self.address, width: self.width as i64 };
        Launch::new(kernel, self.rows * self.width.div_ceil(ELEMENTWISE_COLUMNS), arguments(rows))
    }

    /// Launches a kernel that applies `function` to each element of x.
    pub fn unary(self, kernel: ElementwiseKernel, x: Address, function: impl Twin + 'static) -> Launch {
        self.launch(kernel, |rows| Unary { rows, x, function: Box::new(function) })
    }

    /// Copies by a kernel, which unlike a memcpy keeps a chain of PDL launches whole. Either end may be pinned memory.
    pub fn copy(self, from: Address) -> Launch {
        self.unary(ElementwiseKernel::Scale, from, Scale { factor: 1.0 })
    }
}
