//! Cuts a step's attention into tasks for the prefill and decode kernels, and chooses the decode kernel's split-KV.
//!
//! With GQA packing, the query heads that share a KV head are rows of one matrix: see `kernels/attention/task.cuh`.

use gruffle_core::{Attention, Error, Limits, PAGE_TOKENS, Paging, Result};

use crate::target::Target;
use crate::target::constants::{
    DECODE_ROWS, HEAD_PADDING, HEAD_SLICE, LATENT_PADDING, LATENT_ROWS, PREFILL_ROWS,
};
use crate::target::twin::records;

/// The most tasks that split-KV makes of one.
const MAX_SPLIT_KV: usize = 32;
/// A window that no sequence is longer than.
const NO_WINDOW: usize = i32::MAX as usize;

/// Refuses a layer that the kernels cannot run.
pub fn check(&Attention { head_size, scale, latent_rope, .. }: &Attention) -> Result<()> {
    if let Some(rope) = latent_rope {
        let limits = [(head_size, 2 * HEAD_SLICE), (rope, LATENT_PADDING)];
        if limits.iter().any(|&(size, most)| size > most || !size.is_multiple_of(2)) {
            return Err(Error::Unsupported(format!(
                "latent attention has {head_size} elements and {rope} for RoPE, and the GPU needs even numbers up to {} and {LATENT_PADDING}",
                2 * HEAD_SLICE
            )));
        }
    } else if (head_size > HEAD_SLICE && head_size != 2 * HEAD_SLICE) || !head_size.is_multiple_of(2) {
        return Err(Error::Unsupported(format!(
            "the heads have {head_size} elements, and the GPU needs an even number up to {HEAD_SLICE}, or {}",
            2 * HEAD_SLICE
        )));
    }
    if scale.is_nan() || scale <= 0.0 {
        let why = format!("attention has a scale of {scale}, and the GPU needs a positive one");
        return Err(Error::Unsupported(why));
    }
    Ok(())
}

/// The slices that a head is cut into.
pub fn slices(head_size: usize) -> usize {
    head_size.div_ceil(HEAD_SLICE)
}

/// A layer as the kernels keep it, with each slice of a head counted as a head: see `kernels/attention/cache.cuh`.
pub fn sliced(layer: &Attention) -> Attention {
    let slices = if layer.latent_rope.is_some() { 1 } else { slices(layer.head_size) };
    Attention {
        heads: layer.heads * slices,
        kv_heads: layer.kv_heads * slices,
        head_size: layer.head_size / slices,
        ..*layer
    }
}

/// The elements that a head takes on the device.
pub fn padded_head(layer: &Attention) -> usize {
    match layer.latent_rope {
        Some(rope) => {
            layer.head_size.next_multiple_of(LATENT_PADDING) + rope.next_multiple_of(LATENT_PADDING)
        }
        None => layer.head_size.next_multiple_of(HEAD_PADDING),
    }
}

/// The consecutive heads that one warp stores, given the step's total. Longer runs do less work, but need enough heads to keep
/// the SMs busy.
pub fn store_run_heads(heads: usize, target: &Target) -> usize {
    const WARPS_PER_SM: usize = 12;
    1 << (heads / (WARPS_PER_SM * target.sm_count)).clamp(1, 8).ilog2()
}

records! {
    /// Some query rows of a span against some of its pages. A block runs it for one KV head.
    struct AttentionTask {
        token: i32, position: i32, page_table: i32, first_row: i32, rows: i32, first_page: i32, end_page: i32,
        split: i32, splits: i32, first_partial: i32, lookahead: i32, last_position: i32,
    }
}

/// A step's tasks for each kernel, the longest first.
#[derive(Debug, Default)]
pub struct AttentionTasks {
    pub prefill: Vec<AttentionTask>,
    pub decode: Vec<AttentionTask>,
}

/// What attention needs to know of a span.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpan {
    pub first_token: usize,
    pub tokens: usize,
    pub position: usize,
    /// Whether the span is one token and its drafts, which a graph's decode kernel must take however many they are.
    pub is_decode: bool,
    pub looks_ahead: bool,
    /// The offset of the span's page table in the step's description.
    pub page_table: usize,
}

/// The parts of a layer's shape that its tasks depend on. Layers with the same shape share their tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    /// The KV heads, with each slice of a large head counted as one.
    pub kv_heads: usize,
    /// The query heads that share a KV head.
    pub gqa_group: usize,
    /// The elements in a head.
    pub head_size: usize,
    /// The positions that a token sees, its own included.
    pub window: usize,
    /// The later tokens that a token sees, in a span that looks ahead.
    pub lookahead: usize,
    pub paging: Paging,
    /// Latent attention has one kernel for spans of any length, which takes the decode tasks.
    pub is_latent: bool,
}

impl AttentionShape {
    pub fn of(layer: &Attention) -> Self {
        Self {
            kv_heads: sliced(layer).kv_heads,
            gqa_group: layer.heads / layer.kv_heads,
            head_size: layer.head_size,
            window: layer.window.map_or(NO_WINDOW, |window| window.min(NO_WINDOW)),
            lookahead: layer.lookahead,
            paging: layer.paging(),
            is_latent: layer.latent_rope.is_some(),
        }
    }

    /// The most tasks that split-KV makes in a step, which is as many as give each SM a block.
    pub fn max_splits(self, target: &Target) -> usize {
        (target.sm_count / self.kv_heads).max(1)
    }

    /// The decode kernel's blocks for so many spans. With TMA an SM holds two, so that one reads while the other
    /// merges or starts a task.
    pub fn decode_blocks(self, spans: usize, target: &Target) -> usize {
        let each_sm = if target.has.tma { 2 } else { 1 };
        (spans * self.kv_heads).clamp(target.sm_count, each_sm * target.sm_count)
    }

    /// The query rows in a task of the decode kernel.
    pub fn decode_rows(self) -> usize {
        if self.is_latent { LATENT_ROWS } else { DECODE_ROWS / slices(self.head_size) }
    }

    /// The most tasks that any step has, for both kernels together.
    pub fn max_tasks(self, limits: &Limits, target: &Target) -> usize {
        limits.tokens * self.gqa_group / self.decode_rows() + limits.sequences + self.max_splits(target)
    }

    /// A prompt's span goes to the prefill kernel if its rows more than fill one of that kernel's tasks, or if it looks
    /// ahead, which the decode kernel cannot. For batch invariance all spans go there, and nothing is split.
    pub fn tasks(self, spans: &[AttentionSpan], target: &Target) -> AttentionTasks {
        let mut tasks = AttentionTasks::default();
        for span in spans {
            let rows = span.tokens * self.gqa_group;
            let is_long = target.is_invariant || (rows > PREFILL_ROWS && !span.is_decode);
            let (list, task_rows) = match (is_long && !self.is_latent) || self.lookahead_in(span) > 0 {
                true => (&mut tasks.prefill, PREFILL_ROWS),
                false => (&mut tasks.decode, self.decode_rows()),
            };
            let firsts = (0..rows).step_by(task_rows);
            list.extend(firsts.map(|first| self.task(span, first, task_rows.min(rows - first))));
        }
        if target.is_invariant {
            // A tile of keys may be two pages, and must hold the same two wherever a task's window starts.
            tasks.prefill.iter_mut().for_each(|task| task.first_page &= !1);
        } else {
            tasks.decode = self.split_kv(&tasks.decode, target);
        }
        for list in [&mut tasks.prefill, &mut tasks.decode] {
            list.sort_by_key(|task| task.first_page - task.end_page);
        }
        tasks
    }

    /// The prefill tasks that a graph of so many tokens has room for.
    pub fn graph_prefill_tasks(self, tokens: usize, target: &Target) -> usize {
        if target.is_invariant && !self.is_latent {
            tokens * self.gqa_group.div_ceil(PREFILL_ROWS)
        } else {
            0
        }
    }

    fn lookahead_in(self, span: &AttentionSpan) -> usize {
        if span.looks_ahead { self.lookahead.min(span.tokens - 1) } else { 0 }
    }

    fn task(self, span: &AttentionSpan, first_row: usize, rows: usize) -> AttentionTask {
        let [first_position, last_position] =
            [first_row, first_row + rows - 1].map(|row| span.position + row / self.gqa_group);
        let lookahead = self.lookahead_in(span);
        let span_last = span.position + span.tokens - 1;
        AttentionTask {
            token: span.first_token as i32,
            position: span.position as i32,
            page_table: span.page_table as i32,
            first_row: first_row as i32,
            rows: rows as i32,
            first_page: ((first_position + 1).saturating_sub(self.window) / PAGE_TOKENS) as i32,
            end_page: (span_last.min(last_position + lookahead) / PAGE_TOKENS + 1) as i32,
            lookahead: lookahead as i32,
            last_position: span_last as i32,
            splits: 1,
            ..AttentionTask::default()
        }
    }

    /// Split-KV, as in FlashDecoding: each task gets SMs by its length, where that saves more than merging costs.
    fn split_kv(self, tasks: &[AttentionTask], target: &Target) -> Vec<AttentionTask> {
        // The unit of time is one block reading one page.
        let has_large_pages = self.head_size > 128;
        // Latent attention merges in a kernel of its own, which runs whether or not there are splits.
        let (merge_time, most_splits) = match self.is_latent {
            true => (0, usize::MAX),
            false => (if has_large_pages { 2 } else { 4 }, MAX_SPLIT_KV),
        };
        let pages_of = |task: &AttentionTask| (task.end_page - task.first_page) as usize;
        let all_pages: usize = tasks.iter().map(pages_of).sum();
        // A lone block reads at 2.5 times its share of the bandwidth, so no split ends sooner than this.
        let bandwidth_time = 5 * all_pages * self.kv_heads / (2 * target.sm_count);
        let mut split_tasks = Vec::with_capacity(tasks.len());
        let mut partials = 0;
        for task in tasks {
            let pages = pages_of(task);
            let by_length = pages * self.max_splits(target) / all_pages;
            // A split of one page pays only if that page is large, and there are few rows to merge.
            let least_pages = if self.is_latent || (has_large_pages && task.rows <= 2) { 1 } else { 2 };
            let offered = by_length.clamp(1, pages.div_ceil(least_pages).min(most_splits));
            let split_time = pages.div_ceil(offered).max(bandwidth_time) + merge_time;
            let splits = if split_time < pages { offered } else { 1 };
            let edge = |split: usize| task.first_page + (pages * split / splits) as i32;
            split_tasks.extend((0..splits).map(|split| AttentionTask {
                first_page: edge(split),
                end_page: edge(split + 1),
                split: split as i32,
                splits: splits as i32,
                first_partial: partials as i32,
                ..*task
            }));
            partials += if splits > 1 { splits } else { 0 };
        }
        split_tasks
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::target::H100;

    const LLAMA: AttentionShape = AttentionShape {
        kv_heads: 8,
        gqa_group: 4,
        head_size: 128,
        window: NO_WINDOW,
        lookahead: 0,
        paging: Paging::Whole,
        is_latent: false,
    };

    fn attention_spans(spans: &[(usize, usize)]) -> Vec<AttentionSpan> {
        let mut end = 0;
        let span = |&(position, tokens): &(usize, usize)| {
            end += tokens;
            AttentionSpan {
                first_token: end - tokens,
                tokens,
                position,
                is_decode: tokens == 1,
                looks_ahead: false,
                page_table: 0,
            }
        };
        spans.iter().map(span).collect()
    }

    #[test]
    fn keys_are_split_only_where_sms_would_idle() {
        let tasks = |spans: &[(usize, usize)]| LLAMA.tasks(&attention_spans(spans), &H100).decode.len();
        assert_eq!(tasks(&[(128, 1)]), 1);
        assert_eq!(tasks(&[(8192, 1)]), 16);
        assert_eq!(tasks(&[(512, 1); 8]), 8);
        assert_eq!(tasks(&[(32768, 1), (10, 1)]), 16);
    }

    #[test]
    fn large_heads_are_split_sooner() {
        let gemma = AttentionShape { gqa_group: 2, head_size: 256, ..LLAMA };
        let tasks = |spans: &[(usize, usize)]| gemma.tasks(&attention_spans(spans), &H100).decode.len();
        assert_eq!([tasks(&[(512, 1)]), tasks(&[(512, 1); 4])], [9, 16]);
    }

    #[test]
    fn pages_before_the_window_are_not_read() {
        let AttentionTasks { prefill, decode } =
            AttentionShape { window: 129, ..LLAMA }.tasks(&attention_spans(&[(639, 1), (600, 64)]), &H100);
        let pages =
            |tasks: &[AttentionTask]| Vec::from_iter(tasks.iter().map(|task| task.first_page..task.end_page));
        assert_eq!((pages(&decode), pages(&prefill)), (Vec::from_iter(Some(7..10)), vec![7..11, 7..10]));
    }

    proptest! {
        #[test]
        fn each_row_meets_each_of_its_pages_once_and_all_fits(
            spans in prop::collection::vec((0..5000_usize, prop_oneof![Just(1), 1..300_usize]), 1..20),
            kv_heads in 1..9_usize,
            gqa_group in prop_oneof![1..9_usize, Just(200)],
            head_size in prop::sample::select(vec![128, 256, 512]),
            sm_count in 1..200_usize,
            is_latent: bool,
        ) {
            let (shape, target) = (AttentionShape { kv_heads, gqa_group, head_size, is_latent, ..LLAMA }, Target { sm_count, ..H100 });
            let attention_spans = attention_spans(&spans);
            let AttentionTasks { prefill, decode } = shape.tasks(&attention_spans, &target);
            let tokens = spans.iter().map(|span| span.1).sum();
            let limits = Limits { tokens, sequences: spans.len(), outputs: 0, context: 0, pages: 0, window_pages: 0, slots: 0, adjustments: 0, drafts: 0 };
            prop_assert!(prefill.len() + decode.len() <= shape.max_tasks(&limits, &target));

            let mut partials: Vec<_> = decode.iter().filter(|task| task.splits > 1).map(|task| task.first_partial + task.split).collect();
            partials.sort_unstable();
            prop_assert!(partials.len() <= shape.max_splits(&target));
            prop_assert!(partials.iter().copied().eq(0..partials.len() as i32));

            let mut all = [prefill, decode].concat();
            all.sort_by_key(|task| task.first_page);
            let mut pages_done = vec![0; tokens * gqa_group];
            for task in all {
                for done in &mut pages_done[task.token as usize * gqa_group + task.first_row as usize..][..task.rows as usize] {
                    prop_assert_eq!(*done, task.first_page);
                    *done = task.end_page;
                }
            }
            for span in &attention_spans {
                for row in 0..span.tokens * gqa_group {
                    let reached = pages_done[span.first_token * gqa_group + row] as usize * PAGE_TOKENS;
                    prop_assert!(reached > span.position + row / gqa_group);
                    prop_assert!(reached <= (span.position + span.tokens).next_multiple_of(PAGE_TOKENS));
                }
            }
        }
    }
}
