//! The description of a step that kernels read: see `kernels/step.cuh`.
//!
//! It is one upload. First come the parts whose offsets follow from the step's [`Shape`], so that a graph can
//! point at them; the rest is found through lists.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use gruffle_core::{Batch, Limits, PAGE_TOKENS, Paging, Span, Token};

use crate::driver::Address;
use crate::kernel::TOKEN_PADDING;
use crate::kernel::args::{self, List, NO_ROW, NO_SLOT, Place};
use crate::runner::RowCounts;
use crate::target::Target;
use crate::tasks::{Extent, Grouping, Tasks};

const ALIGNMENT: usize = 16;

/// All that a step's launches depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// With those that pad it to the size of a graph, like the next two.
    pub tokens: usize,
    pub outputs: usize,
    pub draws: usize,
    pub lengths: Lengths,
    /// For each grouping: the prompt kernel's tasks, and whether the split kernel has any.
    pub attention: Vec<(usize, bool)>,
}

/// How many spans have one token, how many have more, and the most that any has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub single: usize,
    pub long: usize,
    pub longest: usize,
}

impl Shape {
    /// A token for each of so many sequences.
    pub fn generation(sequences: usize, groupings: usize) -> Self {
        Self {
            tokens: sequences,
            outputs: sequences,
            draws: sequences,
            lengths: Lengths { single: sequences, long: 0, longest: 1 },
            attention: vec![(0, true); groupings],
        }
    }

    pub fn rows(&self) -> RowCounts {
        RowCounts { tokens: self.tokens, outputs: self.outputs }
    }

    /// The offset of a grouping's list of prompt tasks. That of its split tasks follows.
    pub fn tasks(&self, grouping: usize) -> usize {
        size_of::<args::Step>() + 2 * grouping * size_of::<List>()
    }

    /// Each grouping has its own cache rows. The first list is there for its positions even without any.
    pub fn places(&self, grouping: usize) -> usize {
        let list = self.tokens.next_multiple_of(TOKEN_PADDING) * size_of::<Place>();
        self.tasks(self.attention.len()) + grouping * list
    }

    pub fn ids(&self) -> usize {
        self.places(self.attention.len().max(1))
    }

    pub fn output_rows(&self) -> usize {
        self.ids() + self.tokens * size_of::<i32>()
    }

    /// Those of one token come first.
    pub fn spans(&self) -> usize {
        self.output_rows() + self.outputs * size_of::<i32>()
    }

    fn end(&self) -> usize {
        self.spans() + (self.lengths.single + self.lengths.long) * size_of::<args::Span>()
    }
}

/// The most bytes that any step's description takes.
pub fn capacity(limits: &Limits, groupings: &[Grouping], target: &Target) -> usize {
    let fixed = Shape::generation(limits.tokens, groupings.len()).end();
    let tasks: usize = groupings.iter().map(|grouping| grouping.most_tasks(limits, target)).sum();
    let page_tables = groupings.len() * limits.context.div_ceil(PAGE_TOKENS) * size_of::<u32>();
    let lists = (groupings.len() + 1) * limits.sequences + 2 * groupings.len() + 1;
    fixed
        + tasks * size_of::<args::Task>()
        + limits.sequences * (page_tables + size_of::<args::Draw>())
        + limits.adjustments * size_of::<args::Adjustment>()
        + lists * ALIGNMENT
}

/// Describes a checked batch, padded to `graph` sequences if it is to run as one. Returns the bytes used.
pub fn describe(
    batch: &Batch,
    graph: Option<usize>,
    groupings: &[Grouping],
    target: &Target,
    results: Address,
    bytes: &mut [u8],
) -> (Shape, usize) {
    let output_rows: Vec<i32> = batch.output_rows().map(|row| row as i32).collect();
    let mut shape = Shape::generation(graph.unwrap_or(batch.tokens()), groupings.len());
    let (mut single, long): (Vec<_>, Vec<_>) =
        batch.span_rows().map(recurrent_span).partition(|span| span.tokens == 1);
    if graph.is_none() {
        let longest = long.iter().map(|span| span.tokens as usize).max().unwrap_or(1);
        shape.lengths = Lengths { single: single.len(), long: long.len(), longest };
        (shape.outputs, shape.draws) =
            (output_rows.len(), batch.spans.iter().filter_map(Span::sample_params).count());
    }
    let mut writer = Writer { bytes, end: shape.end() };

    for index in 0..groupings.len().max(1) {
        let paging = groupings.get(index).map_or(Paging::Whole, |grouping| grouping.paging);
        writer.put(shape.places(index), &places(batch, paging, shape.tokens));
    }
    let id = |token: &Token| match *token {
        Token::Id(id) => id as i32,
        Token::Sampled(index) => !(index as i32),
    };
    let mut ids: Vec<_> = batch.spans.iter().flat_map(|span| &span.tokens).map(id).collect();
    ids.resize(shape.tokens, 0);
    writer.put(shape.ids(), &ids);
    writer.put(
        shape.output_rows(),
        &(0..shape.outputs).map(|row| output_rows.get(row).copied().unwrap_or(0)).collect::<Vec<_>>(),
    );

    let padding =
        |row| args::Span { first_token: row as i32, tokens: 1, position: 0, from: NO_SLOT, to: NO_SLOT };
    single.extend((single.len()..shape.lengths.single).map(padding));
    writer.put(shape.spans(), &[single, long].concat());

    let draws = writer.append_adjustments(&batch.spans);
    let header = args::Step { results, draws: writer.append(&draws) };
    writer.put(0, &[header]);
    for (index, grouping) in groupings.iter().enumerate() {
        let extents = writer.append_page_tables(batch, grouping.paging);
        let Tasks { prompt, split } = grouping.tasks(&extents, target);
        let lists = [writer.append(&prompt), writer.append(&split)];
        writer.put(shape.tasks(index), &lists);
        shape.attention[index] = (prompt.len(), !split.is_empty());
    }
    (shape, writer.end)
}

fn places(batch: &Batch, paging: Paging, tokens: usize) -> Vec<Place> {
    let place = |(span, position): (&Span, usize)| Place {
        position: position as i32,
        cache_row: span.cache_row(paging, position) as i32,
    };
    let mut places: Vec<_> = batch.positions().map(place).collect();
    places.resize(tokens.next_multiple_of(TOKEN_PADDING), Place { position: 0, cache_row: NO_ROW });
    places
}

fn recurrent_span((span, rows): (&Span, Range<usize>)) -> args::Span {
    args::Span {
        first_token: rows.start as i32,
        tokens: rows.len() as i32,
        position: span.position as i32,
        from: if span.position == 0 { NO_SLOT } else { span.slots.from as i32 },
        to: span.slots.to as i32,
    }
}

struct Writer<'a> {
    bytes: &'a mut [u8],
    end: usize,
}

impl Writer<'_> {
    fn put<T: Pod>(&mut self, offset: usize, items: &[T]) {
        self.bytes[offset..][..size_of_val(items)].copy_from_slice(cast_slice(items));
    }

    fn append<T: Pod>(&mut self, items: &[T]) -> List {
        let offset = self.end.next_multiple_of(ALIGNMENT);
        self.put(offset, items);
        self.end = offset + size_of_val(items);
        List { offset: offset as i32, count: items.len() as i32 }
    }

    /// Returns what points to the tables.
    fn append_page_tables(&mut self, batch: &Batch, paging: Paging) -> Vec<Extent> {
        let extent = |(span, rows): (&Span, Range<usize>)| Extent {
            first_token: rows.start,
            tokens: rows.len(),
            position: span.position,
            page_table: self.append(&span.table(paging)[..span.end().div_ceil(PAGE_TOKENS)]).offset as usize,
        };
        batch.span_rows().map(extent).collect()
    }

    /// Returns the draws that point to the adjustments.
    fn append_adjustments(&mut self, spans: &[Span]) -> Vec<args::Draw> {
        let (mut draws, mut first_token, mut outputs) = (Vec::new(), 0, 0);
        for span in spans {
            first_token += span.tokens.len();
            outputs += span.outputs();
            let Some(draw) = span.sample_params() else { continue };
            let adjustments = draw.adjustments.iter().map(|a| args::Adjustment {
                token: a.token,
                count: a.count,
                bias: a.bias,
            });
            draws.push(args::Draw {
                key: draw.key,
                row: outputs as i32 - 1,
                last_token: if draw.penalize_last { first_token as i32 - 1 } else { NO_ROW },
                adjustments: self.append(&adjustments.collect::<Vec<_>>()),
                temperature: draw.temperature,
                top_k: draw.top_k,
                top_p: draw.top_p,
                log_min_p: draw.min_p.ln(),
                repeat_penalty: draw.repeat_penalty,
                frequency_penalty: draw.frequency_penalty,
                presence_penalty: draw.presence_penalty,
                unused: 0,
            });
        }
        draws
    }
}
