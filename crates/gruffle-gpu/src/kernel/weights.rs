//! The kernel of `kernels/weights/`, which repacks a file's blocks into slabs.

use gruffle_core::TensorType;

use super::spec::Spec;
use crate::driver::Address;
use crate::heuristics::matmul::slab_bytes;
use crate::target::Target;
use crate::target::constants::MAX_FORMATS;
use crate::target::twin::{records, twins};

records! {
    /// A repacked matrix, as the matmul kernels take it.
    struct Matrix { slabs: Address, row_scales: Address, row_biases: Address, format_ends: [i32; MAX_FORMATS], k_blocks: i32 }
    /// What repacking measures of a matrix.
    struct WeightStats { max_squared_norms: [f32; 2], bad_row_end: u32 }
}

twins! {
    #[derive(Clone, Copy, Default)]
    struct Repack {
        rows: Address, slabs: Address, row_scales: Address, is_scaled: i64, stats: Address,
        column_absmax: Address, columns: i32, first_row: i32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RepackKernel(pub TensorType);

impl RepackKernel {
    pub fn spec(self, _: &Target) -> Spec {
        let Self(format) = self;
        Spec::new(format!("Repack<{format}>"), &["weights/repack"])
            .formats(&[format])
            .registers(255)
            .expect(format_args!("sizeof({format})"), format.block_bytes())
            .expect(format_args!("{format}::Slab::BYTES"), slab_bytes(format).unwrap_or(0))
            .expect_record::<WeightStats>("WeightStats")
    }
}
