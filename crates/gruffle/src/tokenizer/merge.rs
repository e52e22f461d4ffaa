//! The loop that SentencePiece and BPE share: join the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Merges in O(n log n), and keeps its buffers from one word to the next.
#[derive(Default)]
pub(super) struct Merger {
    /// The symbols as a linked list, indexed by the offset at which each starts. One more entry closes the text.
    symbols: Vec<Symbol>,
    /// Pairs that were neighbours when they were queued, the lowest rank first and then the leftmost.
    pairs: BinaryHeap<Reverse<Pair>>,
}

#[derive(Clone, Copy, Default)]
struct Symbol {
    previous: usize,
    /// The offset at which the symbol ends, or zero where no symbol starts.
    end: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    start: usize,
    end: usize,
}

impl Merger {
    /// Cuts `text` into symbols of the given `lengths`, merges them, and returns what remains.
    ///
    /// `rank` is given two neighbours as one slice and the length of the first; `None` keeps them apart.
    pub fn merge<'a>(
        &'a mut self,
        text: &'a [u8],
        lengths: impl Iterator<Item = usize>,
        rank: impl Fn(&[u8], usize) -> Option<u32>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let Self { symbols, pairs } = self;
        let queue = |pairs: &mut BinaryHeap<_>, start: usize, middle: usize, end: usize| {
            if start < middle
                && middle < end
                && let Some(rank) = rank(&text[start..end], middle - start)
            {
                pairs.push(Reverse(Pair { rank, start, end }));
            }
        };

        symbols.clear();
        symbols.resize(text.len() + 1, Symbol::default());
        let (mut previous, mut start) = (0, 0);
        for length in lengths {
            let end = start + length;
            symbols[start] = Symbol { previous, end };
            queue(pairs, previous, start, end);
            (previous, start) = (start, end);
        }

        while let Some(Reverse(Pair { start, end, .. })) = pairs.pop() {
            let Symbol { previous, end: middle } = symbols[start];
            if middle == 0 || symbols[middle].end != end {
                continue;
            }
            symbols[middle].end = 0;
            symbols[start].end = end;
            symbols[end].previous = start;
            queue(pairs, previous, start, end);
            queue(pairs, start, end, symbols[end].end);
        }

        let mut start = 0;
        std::iter::from_fn(move || {
            let end = symbols[start].end;
            (end != 0).then(|| &text[std::mem::replace(&mut start, end)..end])
        })
    }
}
