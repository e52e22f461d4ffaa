//! The launches that draw tokens from logits, and their workspace.

use gruffle_core::Result;

use crate::driver::{Address, Allocator, Purpose};
use crate::kernel::Launch;
use crate::kernel::sample::{
    Draw, LOGIT_GROUP_BYTES, SURVEY_THREADS, SampleBuffers, SampleKernel, SurveyLogits,
};
use crate::target::Target;
use crate::target::constants::SAMPLE_GROUPS;

/// So many blocks keep an SM busy to the survey's end, and more would only cost their launches.
const SURVEY_BLOCKS_PER_SM: usize = 32;

/// Room for what the survey finds in each draw's logits, and for the drawn tokens.
#[derive(Clone, Copy, Debug)]
pub struct SampleWorkspace {
    /// The tokens that the last step sampled.
    pub sampled: Address,
    groups: Address,
    vocabulary: usize,
    group_size: usize,
    /// The groups of a row, in whole blocks of the survey.
    group_count: usize,
    /// The most blocks that can share the survey of one row.
    row_blocks: usize,
    enough_blocks: usize,
}

impl SampleWorkspace {
    pub fn allocate(
        vocabulary: usize,
        draws: usize,
        target: &Target,
        allocator: &mut dyn Allocator,
    ) -> Result<Self> {
        const WHAT: Purpose = Purpose::Workspace("sampling");
        let group_size = vocabulary.div_ceil(SAMPLE_GROUPS).max(1).next_multiple_of(4 * target.lanes);
        let warps = SURVEY_THREADS / target.lanes;
        let row_blocks = vocabulary.div_ceil(group_size * warps);
        let group_count = row_blocks * warps;
        Ok(Self {
            sampled: allocator.scratch::<u32>(WHAT, draws)?,
            groups: allocator.scratch::<u8>(WHAT, draws * group_count * LOGIT_GROUP_BYTES)?,
            vocabulary,
            group_size,
            group_count,
            row_blocks,
            enough_blocks: SURVEY_BLOCKS_PER_SM * target.sm_count,
        })
    }

    /// Makes up to so many draws, as the step's description lists them. `ids` has the step's input tokens.
    pub fn launches(&self, step: Address, logits: Address, ids: Address, draws: usize) -> [Launch; 2] {
        let buffers = SampleBuffers {
            step,
            logits,
            ids,
            groups: self.groups,
            vocabulary: self.vocabulary as i32,
            group_size: self.group_size as i32,
            group_count: self.group_count as i64,
        };
        let rounds = (draws * self.row_blocks).div_ceil(self.enough_blocks).max(1);
        let row_blocks = self.row_blocks.div_ceil(rounds);
        let survey = SurveyLogits { buffers, row_blocks: row_blocks as i64 };
        [
            Launch::new(SampleKernel::SurveyLogits, draws * row_blocks, survey),
            Launch::new(SampleKernel::Draw, draws, Draw { buffers, sampled: self.sampled }),
        ]
    }
}
