//! Cuts a step's attention into tasks: see `kernels/attention/task.cuh`.

use gruffle_core::{Attention, Limits, PAGE_TOKENS};

use crate::kernel::args::Task;
use crate::target::Target;

/// Rows in a task of the prompt kernel. A span with no more than this goes to the other.
pub const PROMPT_ROWS: usize = 128;
/// Rows in a task of the split kernel.
pub const SPLIT_ROWS: usize = 16;
const MOST_SPLITS: usize = 32;

/// All that tasks depend on of a layer. Layers that agree in it share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouping {
    pub kv_heads: usize,
    /// Query heads for each.
    pub group: usize,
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
        Self { kv_heads: shape.kv_heads, group: shape.heads / shape.kv_heads }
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
        let last_position = span.position + (first_row + rows - 1) / self.group;
        Task {
            token: span.first_token as i32,
            position: span.position as i32,
            page_table: span.page_table as i32,
            first_row: first_row as i32,
            rows: rows as i32,
            end_page: (last_position / PAGE_TOKENS + 1) as i32,
            splits: 1,
            ..Task::default()
        }
    }

    /// Gives each task a part of the budget, by its length.
    fn split_keys(self, tasks: &[Task], target: &Target) -> Vec<Task> {
        // Merging tasks takes about as long as this many pages.
        let worth_splitting = crate::tune::get("splitpages", 5);
        let all_pages: usize = tasks.iter().map(|task| task.end_page as usize).sum();
        let (mut parts, mut partials) = (Vec::with_capacity(tasks.len()), 0);
        for task in tasks {
            let pages = task.end_page as usize;
            let wanted = if pages <= worth_splitting { 1 } else { pages.div_ceil(2).min(MOST_SPLITS) };
            let splits = (pages * self.budget(target) / all_pages).clamp(1, wanted);
            let edge = |split: usize| (pages * split / splits) as i32;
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
