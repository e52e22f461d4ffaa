//! The kernels of `kernels/sample/`.

use super::spec::Spec;
use super::step::{ListRef, StepHeader, StepResults};
use crate::driver::Address;
use crate::target::Target;
use crate::target::constants::{CREW, SAMPLE_GROUPS};
use crate::target::twin::{records, twins};

records! {
    /// How one token is sampled.
    struct SampleParams {
        key: u64, row: i32, index: i32, last_token: i32, forced: i32, adjustments: ListRef, mask: ListRef,
        logprobs: ListRef, temperature: f32, top_k: u32, top_p: f32, log_min_p: f32, repeat_penalty: f32,
        frequency_penalty: f32, presence_penalty: f32, last_original: f32,
    }
    /// One token's bias, and its count for the penalties.
    struct LogitAdjustment { token: u32, count: u32, bias: f32, original: f32 }
    struct TokenLogprob { token: u32, logprob: f32 }
    struct SampleBuffers {
        step: Address, logits: Address, ids: Address, groups: Address, vocabulary: i32, group_size: i32,
        group_count: i64,
    }
}

twins! {
    struct SurveyLogits { buffers: SampleBuffers, row_blocks: i64 }
    struct Draw { buffers: SampleBuffers, sampled: Address }
}

/// The threads in a block of the survey.
pub const SURVEY_THREADS: usize = Spec::THREADS;
/// The size of what the survey finds in a group of logits.
pub const LOGIT_GROUP_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SampleKernel {
    SurveyLogits,
    Draw,
}

impl SampleKernel {
    pub fn spec(self, _: &Target) -> Spec {
        let spec = match self {
            Self::SurveyLogits => Spec::new("SurveyLogits", &["sample/survey"]),
            Self::Draw => Spec::new("Draw", &["sample/draw"]).block(SAMPLE_GROUPS / CREW),
        };
        spec.expect("sizeof(LogitGroup)", LOGIT_GROUP_BYTES)
            .expect_record::<StepHeader>("StepHeader")
            .expect_record::<StepResults>("StepResults")
            .expect_record::<SampleParams>("SampleParams")
            .expect_record::<LogitAdjustment>("LogitAdjustment")
            .expect_record::<TokenLogprob>("TokenLogprob")
    }
}
