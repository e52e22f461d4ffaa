//! The counts that a step's launches depend on, and the offsets in its description that follow from them.

use gruffle_core::{Limits, Pass, RowCounts};

use crate::heuristics::expert_cache::LONG_STEP_TOKENS;
use crate::heuristics::matmul::GEMV_MAX_TOKENS;
use crate::kernel::recurrent::ScanSpan;
use crate::kernel::step::{ListRef, PooledRows, StepHeader, TokenExtras, TokenLocation};
use crate::target::constants::TOKEN_PADDING;

/// All that a step's launches depend on. The counts include what pads a step to the size of a graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub pass: Pass,
    pub rows: RowCounts,
    /// The tokens that the step samples.
    pub samples: usize,
    pub spans: SpanCounts,
    /// The work for each distinct [`AttentionShape`] of the program.
    pub attention: Vec<TaskCounts>,
}

/// A step's spans, as the recurrent kernels and the grid of decode attention count them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpanCounts {
    /// The spans of one token and any drafts, and the replays that come before a prefill.
    pub decode: usize,
    /// The other spans of several tokens.
    pub prefill: usize,
    /// The tokens in the longest span.
    pub longest: usize,
    /// Whether a recurrent state has drafts to record or to replay.
    pub has_drafts: bool,
}

/// The tasks of the attention kernels, as far as their launches depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskCounts {
    pub prefill: usize,
    pub has_decode: bool,
}

/// The tokens in the graph that runs a decode step of so many.
///
/// In a GEMV each token costs its own time, so those sizes are exact. Above them, four sizes lie between two
/// powers of two, unless that leaves them under eight tokens apart.
pub fn graph_tokens(tokens: usize, limits: &Limits) -> usize {
    let step = if tokens <= GEMV_MAX_TOKENS { 1 } else { (tokens.next_power_of_two() / 8).max(8) };
    let largest = limits.tokens.min(limits.outputs).min(limits.sequences * (1 + limits.drafts));
    tokens.next_multiple_of(step).min(largest)
}

impl StepShape {
    /// A step that decodes one token for each of so many sequences.
    pub fn decode(sequences: usize, attention_shapes: usize) -> Self {
        Self {
            pass: Pass::Model,
            rows: RowCounts { tokens: sequences, outputs: sequences },
            samples: sequences,
            spans: SpanCounts { decode: sequences, prefill: 0, longest: 1, has_drafts: false },
            attention: vec![TaskCounts { prefill: 0, has_decode: true }; attention_shapes],
        }
    }

    /// Whether the step stops before a cached mixture of so many rows, for the host to upload experts. A decode step
    /// never does, so that it can be a graph.
    pub fn uploads_experts(&self, rows: usize) -> bool {
        self.spans.prefill > 0 && rows >= LONG_STEP_TOKENS
    }

    /// The offset of an attention shape's list of prefill tasks.
    pub fn prefill_tasks(&self, attention_shape: usize) -> usize {
        size_of::<StepHeader>() + 2 * attention_shape * size_of::<ListRef>()
    }

    /// The offset of an attention shape's list of decode tasks.
    pub fn decode_tasks(&self, attention_shape: usize) -> usize {
        self.prefill_tasks(attention_shape) + size_of::<ListRef>()
    }

    /// The offset of the tokens' locations in an attention shape's cache. RoPE needs the first even without attention.
    pub fn locations(&self, attention_shape: usize) -> usize {
        let each = self.rows.tokens.next_multiple_of(TOKEN_PADDING) * size_of::<TokenLocation>();
        self.prefill_tasks(self.attention.len()) + attention_shape * each
    }

    /// The offset of the tokens' extras.
    pub fn extras(&self) -> usize {
        self.locations(self.attention.len().max(1))
    }

    /// The offset of the rows that each output is pooled from.
    pub fn pooled_rows(&self) -> usize {
        self.extras() + self.rows.tokens * size_of::<TokenExtras>()
    }

    /// The offset of the token ids.
    pub fn ids(&self) -> usize {
        self.pooled_rows() + self.rows.outputs * size_of::<PooledRows>()
    }

    /// The offset of the token row of each output.
    pub fn output_rows(&self) -> usize {
        self.ids() + self.rows.tokens * size_of::<i32>()
    }

    /// The offset of the row of hidden states that each token of a head takes.
    pub fn hidden_rows(&self) -> usize {
        self.output_rows() + self.rows.outputs * size_of::<i32>()
    }

    /// The offset of the decode spans.
    pub fn decode_spans(&self) -> usize {
        self.hidden_rows() + if self.pass == Pass::Head { self.rows.tokens * size_of::<i32>() } else { 0 }
    }

    /// The offset of the prefill spans.
    pub fn prefill_spans(&self) -> usize {
        self.decode_spans() + self.spans.decode * size_of::<ScanSpan>()
    }

    pub(super) fn fixed_bytes(&self) -> usize {
        self.prefill_spans() + self.spans.prefill * size_of::<ScanSpan>()
    }
}
