//! Cuts a step's attention into tasks: see `kernels/attention/task.cuh`.

use gruffle_core::{Attention, Limits, PAGE_TOKENS, Paging};

use crate::kernel::args::Task;
use crate::target::Target;

/// Rows in a task of the prompt kernel. A span with no more than this goes to the other.
pub const PROMPT_ROWS: usize = 128;
/// Rows in a task of the split kernel.
pub const SPLIT_ROWS: usize = 16;
const MOST_SPLITS: usize = 32;
/// No sequence is longer.
const WIDEST_WINDOW: usize = i32::MAX as usize;

/// The most elements that the kernels attend with at once.
pub const SLICE: usize = 256;

/// A layer as the kernels keep it, with each slice of a head counted as one: see `kernels/attention/cache.cuh`.
pub fn sliced(shape: &Attention) -> Attention {
    let slices = shape.head_size.div_ceil(SLICE);
    Attention {
        heads: shape.heads * slices,
        kv_heads: shape.kv_heads * slices,
        head_size: shape.head_size / slices,
        ..*shape
    }
}

/// All that tasks depend on of a layer. Layers that agree in it share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouping {
    pub kv_heads: usize,
    /// Query heads for each.
    pub group: usize,
    /// Positions that a token sees.
    pub window: usize,
    pub paging: Paging,
}

/// A span, as attention sees it.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub first_token: usize,
    pub tokens: usize,
    pub position: usize,
    /// Its offset in the step's description.
    pub page_table: usize,
}

/// The tasks of each kernel, the longest first.
#[derive(Debug, Default)]
pub struct Tasks {
    pub prompt: Vec<Task>,
    pub split: Vec<Task>,
}

impl Grouping {
    pub fn of(shape: &Attention) -> Self {
        let window = shape.window.map_or(WIDEST_WINDOW, |window| window.min(WIDEST_WINDOW));
        Self {
            kv_heads: sliced(shape).kv_heads,
            group: shape.heads / shape.kv_heads,
            window,
            paging: shape.paging(),
        }
    }

    /// How many tasks keep every multiprocessor busy. No more than this are ever parts of a longer one.
    pub fn budget(self, target: &Target) -> usize {
        (target.multiprocessors / self.kv_heads).max(1)
    }

    /// The most tasks that any step has, for both kernels together.
    pub fn most_tasks(self, limits: &Limits, target: &Target) -> usize {
        limits.tokens * self.group / SPLIT_ROWS + limits.sequences + self.budget(target)
    }

    pub fn tasks(self, spans: &[Extent], target: &Target) -> Tasks {
        let mut tasks = Tasks::default();
        for span in spans {
            let rows = span.tokens * self.group;
            let (list, step) = match rows > PROMPT_ROWS && span.tokens > 1 {
                true => (&mut tasks.prompt, PROMPT_ROWS),
                false => (&mut tasks.split, SPLIT_ROWS),
            };
            list.extend((0..rows).step_by(step).map(|first| self.task(span, first, step.min(rows - first))));
        }
        tasks.split = self.split_keys(&tasks.split, target);
        for list in [&mut tasks.prompt, &mut tasks.split] {
            list.sort_by_key(|task| task.first_page - task.end_page);
        }
        tasks
    }

    fn task(self, span: &Extent, first_row: usize, rows: usize) -> Task {
        let [first_position, last_position] =
            [first_row, first_row + rows - 1].map(|row| span.position + row / self.group);
        Task {
            token: span.first_token as i32,
            position: span.position as i32,
            page_table: span.page_table as i32,
            first_row: first_row as i32,
            rows: rows as i32,
            first_page: ((first_position + 1).saturating_sub(self.window) / PAGE_TOKENS) as i32,
            end_page: (last_position / PAGE_TOKENS + 1) as i32,
            splits: 1,
            ..Task::default()
        }
    }

    /// Gives each task a part of the budget, by its length, where that saves more than merging costs.
    fn split_keys(self, tasks: &[Task], target: &Target) -> Vec<Task> {
        // Times are in the pages that a block gets through in them. It streams 2.5 times its share of memory.
        const MERGING: usize = 4;
        let pages_of = |task: &Task| (task.end_page - task.first_page) as usize;
        let all_pages: usize = tasks.iter().map(pages_of).sum();
        let streaming = 5 * all_pages * self.kv_heads / (2 * target.multiprocessors);
        let (mut parts, mut partials) = (Vec::with_capacity(tasks.len()), 0);
        for task in tasks {
            let pages = pages_of(task);
            let most = (pages * self.budget(target) / all_pages).clamp(1, pages.div_ceil(2).min(MOST_SPLITS));
            let splits = if pages.div_ceil(most).max(streaming) + MERGING < pages { most } else { 1 };
            let edge = |split: usize| task.first_page + (pages * split / splits) as i32;
            parts.extend((0..splits).map(|split| Task {
                first_page: edge(split),
                end_page: edge(split + 1),
                split: split as i32,
                splits: splits as i32,
                first_partial: partials as i32,
                ..*task
            }));
            partials += if splits > 1 { splits } else { 0 };
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::target::H100;

    const LLAMA: Grouping = Grouping { kv_heads: 8, group: 4, window: WIDEST_WINDOW, paging: Paging::Whole };

    fn extents(spans: &[(usize, usize)]) -> Vec<Extent> {
        let mut end = 0;
        let extent = |&(position, tokens): &(usize, usize)| {
            end += tokens;
            Extent { first_token: end - tokens, tokens, position, page_table: 0 }
        };
        spans.iter().map(extent).collect()
    }

    #[test]
    fn keys_are_split_only_where_multiprocessors_would_idle() {
        let tasks = |spans: &[(usize, usize)]| LLAMA.tasks(&extents(spans), &H100).split.len();
        assert_eq!(tasks(&[(128, 1)]), 1);
        assert_eq!(tasks(&[(8192, 1)]), 16);
        assert_eq!(tasks(&[(512, 1); 8]), 8);
        assert_eq!(tasks(&[(32768, 1), (10, 1)]), 16);
    }

    #[test]
    fn pages_before_the_window_are_not_read() {
        let Tasks { prompt, split } =
            Grouping { window: 129, ..LLAMA }.tasks(&extents(&[(639, 1), (600, 64)]), &H100);
        let pages = |tasks: &[Task]| Vec::from_iter(tasks.iter().map(|task| task.first_page..task.end_page));
        assert_eq!((pages(&split), pages(&prompt)), (Vec::from_iter(Some(7..10)), vec![7..11, 7..10]));
    }

    proptest! {
        #[test]
        fn each_row_meets_each_of_its_pages_once_and_all_fits(
            spans in prop::collection::vec((0..5000_usize, prop_oneof![Just(1), 1..300_usize]), 1..20),
            kv_heads in 1..9_usize,
            group in prop_oneof![1..9_usize, Just(200)],
            multiprocessors in 1..200_usize,
        ) {
            let (grouping, target) = (Grouping { kv_heads, group, ..LLAMA }, Target { multiprocessors, ..H100 });
            let extents = extents(&spans);
            let Tasks { prompt, split } = grouping.tasks(&extents, &target);
            let tokens = spans.iter().map(|span| span.1).sum();
            let limits = Limits { tokens, sequences: spans.len(), outputs: 0, context: 0, pages: 0, window_pages: 0, slots: 0, adjustments: 0 };
            prop_assert!(prompt.len() + split.len() <= grouping.most_tasks(&limits, &target));

            let mut partials: Vec<_> = split.iter().filter(|task| task.splits > 1).map(|task| task.first_partial + task.split).collect();
            partials.sort_unstable();
            prop_assert!(partials.len() <= grouping.budget(&target));
            prop_assert!(partials.iter().copied().eq(0..partials.len() as i32));

            let mut all = [prompt, split].concat();
            all.sort_by_key(|task| task.first_page);
            let mut pages_done = vec![0; tokens * group];
            for task in all {
                for done in &mut pages_done[task.token as usize * group + task.first_row as usize..][..task.rows as usize] {
                    prop_assert_eq!(*done, task.first_page);
                    *done = task.end_page;
                }
            }
            for span in &extents {
                for row in 0..span.tokens * group {
                    let reached = pages_done[span.first_token * group + row] as usize * PAGE_TOKENS;
                    prop_assert!(reached > span.position + row / group);
                    prop_assert!(reached <= (span.position + span.tokens).next_multiple_of(PAGE_TOKENS));
                }
            }
        }
    }
}
