//! One request's progress, in tokens.

use std::ops::Range;

use gruffle_core::{PAGE_TOKENS, Slots, Span, Token, Want};

use super::RequestId;
use super::pages::{PageTable, Root, Salt};
use super::states::Slot;
use super::windows::WindowTable;
use crate::sampling::{Sampler, Sampling};

/// What a sequence is computed for: first the logits of some of its prompt's positions, then new tokens.
pub struct Goal {
    /// If tokens are to be drawn too, these end before the prompt does.
    pub scored: Range<usize>,
    pub draws: usize,
    pub sampler: Sampler,
}

impl Goal {
    pub fn generate(draws: usize, sampler: Sampler) -> Self {
        Self { scored: 0..0, draws, sampler }
    }

    pub fn score(scored: Range<usize>) -> Self {
        Self { scored, draws: 0, sampler: Sampler::new(Sampling::greedy()) }
    }
}

pub struct Sequence {
    pub id: RequestId,
    /// The prompt, then the drawn tokens that the host has seen.
    pub tokens: Vec<u32>,
    /// None if the sequence neither reads nor fills the prefix cache.
    pub salt: Option<Salt>,
    /// Whether all positions in the cache are computed with LongRoPE's long factors.
    pub long_rope: bool,
    /// The most positions that LongRoPE's short factors serve. Without LongRoPE there is no limit.
    original_context: usize,
    pub table: PageTable,
    pub window: WindowTable,
    /// The recurrent state once all submitted steps have run.
    pub state: Option<Slot>,
    /// From here on, the state is kept at the end of each page.
    pub first_snapshot: Option<usize>,
    /// Positions that the cache holds once all submitted steps have run.
    pub submitted: usize,
    /// Tokens of the prompt that were in the cache when the sequence first started.
    pub reused: Option<usize>,
    /// Where the newest draw will stand among its step's tokens.
    pub slot: usize,
    /// It shared a step that overflowed, and gets steps of its own until it has come this far.
    pub suspect_until: Option<usize>,
    /// Scored positions leave it as they are submitted.
    pub goal: Goal,
    prompt: usize,
    /// Draws submitted, whether or not they have been collected.
    draws: usize,
}

impl Sequence {
    pub fn new(
        id: RequestId,
        tokens: Vec<u32>,
        goal: Goal,
        salt: Option<Salt>,
        original_context: usize,
    ) -> Self {
        let (prompt, table) = (tokens.len(), PageTable::default());
        Self {
            id,
            tokens,
            salt,
            long_rope: false,
            original_context,
            table,
            window: WindowTable::default(),
            state: None,
            first_snapshot: None,
            submitted: 0,
            reused: None,
            slot: 0,
            suspect_until: None,
            goal,
            prompt,
            draws: 0,
        }
    }

    /// The tree of cached prefixes that the sequence reads and fills, if any.
    pub fn root(&self) -> Option<Root> {
        self.salt.clone().map(|salt| Root { salt, long_rope: self.long_rope })
    }

    /// Whether the sequence needs LongRoPE's long factors, which depends on its length as in transformers.
    pub fn is_long(&self) -> bool {
        self.inputs() > self.original_context
    }

    /// Whether the sequence has outgrown LongRoPE's short factors, and the host has the token that took it there.
    /// Every position must then be computed again.
    pub fn must_restart(&self) -> bool {
        self.is_long() && !self.long_rope && self.tokens.len() >= self.inputs()
    }

    /// Where a chat's next turn can start: it repeats the prompt, even where its template rewrites the answer.
    pub fn last_prompt_page(&self) -> usize {
        (self.prompt - 1) / PAGE_TOKENS
    }

    /// Has the state kept from the prompt's last page on.
    pub fn plan_snapshots(&mut self) {
        self.first_snapshot = Some(self.last_prompt_page() * PAGE_TOKENS);
    }

    /// The state after the newest span, if it is to be kept.
    pub fn snapshot(&self) -> Option<Slot> {
        let is_due = self.submitted >= self.first_snapshot? && self.submitted.is_multiple_of(PAGE_TOKENS);
        self.state.as_ref().filter(|_| is_due).cloned()
    }

    /// Positions whose input is decided, if only on the device. The last token drawn is never an input.
    pub fn inputs(&self) -> usize {
        self.prompt + self.draws.min(self.goal.draws.saturating_sub(1))
    }

    /// Inputs that are yet to be submitted.
    pub fn backlog(&self) -> usize {
        self.inputs() - self.submitted
    }

    /// The tokens that another sequence's pages may stand in for: those whose logits are not needed.
    pub fn reusable(&self) -> &[u32] {
        &self.tokens[..self.next_outputs().start]
    }

    /// Whether the host has all that was asked for. Holds only right after a step was collected.
    pub fn is_complete(&self) -> bool {
        self.goal.scored.is_empty() && self.tokens.len() == self.prompt + self.goal.draws
    }

    /// As many positions as fit before `end` and the first snapshot, and in `outputs` rows of logits.
    pub fn next_positions(&self, end: usize, outputs: usize) -> Option<Range<usize>> {
        let end = self.first_snapshot.filter(|&at| at > self.submitted).map_or(end, |at| at.min(end));
        let end = if self.long_rope { end } else { end.min(self.original_context) };
        let Range { start: first_output, end: outputs_end } = self.next_outputs();
        let positions = self.submitted..end.min(outputs_end).min(first_output + outputs);
        (!positions.is_empty()).then_some(positions)
    }

    /// Submits the [next positions](Self::next_positions).
    pub fn take_span(&mut self, positions: Range<usize>, slots: Slots) -> Span {
        let first_output = self.next_outputs().start;
        let want = if positions.end <= first_output {
            Want::Nothing
        } else if self.goal.scored.is_empty() {
            self.draws += 1;
            Want::Token(self.goal.sampler.draw(self.draws - 1, &self.tokens[..first_output]))
        } else {
            self.goal.scored.start = positions.end;
            Want::Logits(positions.end - first_output)
        };
        self.submitted = positions.end;
        self.span(positions, slots, want)
    }

    /// Wants again what a span asked for whose step has failed: its draw, or its last `scored` positions.
    pub fn withdraw(&mut self, scored: usize) {
        self.draws = self.tokens.len() - self.prompt;
        self.goal.scored.start -= scored;
    }

    /// The positions that are yet to be scored, or else the one that the next token is drawn from.
    fn next_outputs(&self) -> Range<usize> {
        if self.goal.scored.is_empty() { self.inputs() - 1..self.inputs() } else { self.goal.scored.clone() }
    }

    fn span(&self, positions: Range<usize>, slots: Slots, want: Want) -> Span {
        let token =
            |position| self.tokens.get(position).map_or(Token::Sampled(self.slot), |&id| Token::Id(id));
        Span {
            position: positions.start,
            pages: self.table.covering(positions.end).to_vec(),
            window_pages: self.window.covering(positions.end),
            tokens: positions.map(token).collect(),
            slots,
            long_rope: self.long_rope,
            want,
        }
    }
}
