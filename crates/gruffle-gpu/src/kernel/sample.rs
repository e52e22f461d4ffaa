//! The kernel of `kernels/sample.cuh`.

use super::spec::Spec;
use super::step::{ListRef, StepHeader, StepResults};
use crate::driver::Address;
use crate::target::Target;
use crate::target::twin::{records, twins};

records! {
    /// How one token is sampled.
    struct SampleParams {
        key: u64, row: i32, last_token: i32, adjustments: ListRef, temperature: f32, top_k: u32, top_p: f32,
        log_min_p: f32, repeat_penalty: f32, frequency_penalty: f32, presence_penalty: f32, unused: u32,
    }
    /// One token's bias, and its count for the penalties.
    struct LogitAdjustment { token: u32, count: u32, bias: f32 }
}

twins! {
    struct Sample { step: Address, logits: Address, ids: Address, sampled: Address, vocabulary: i64 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SampleKernel;

impl SampleKernel {
    pub fn spec(self, _: &Target) -> Spec {
        Spec::new("Sample", &["sample"])
            .block(32)
            .expect_record::<StepHeader>("StepHeader")
            .expect_record::<StepResults>("StepResults")
            .expect_record::<SampleParams>("SampleParams")
            .expect_record::<LogitAdjustment>("LogitAdjustment")
    }
}
