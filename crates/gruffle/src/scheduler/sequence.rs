//! One request's progress, in tokens.

use std::ops::Range;

use gruffle_core::{Span, Token, Want};

use super::RequestId;
use super::pages::PageTable;
use crate::sampling::Sampler;

/// What a sequence is computed for.
pub enum Goal {
    /// Draw this many tokens, at least one.
    Generate { count: usize, sampler: Sampler },
    /// Return the logits of each position from this one on.
    Score { from: usize },
}

pub struct Sequence {
    pub id: RequestId,
    /// The prompt, then the drawn tokens that the host has seen.
    pub tokens: Vec<u32>,
    pub table: PageTable,
    /// Positions that the cache holds once all submitted steps have run.
    pub submitted: usize,
    /// Tokens of the prompt that were in the cache when the sequence first started.
    pub reused: Option<usize>,
    /// Where the newest draw will stand among its step's tokens.
    pub slot: usize,
    goal: Goal,
    prompt: usize,
    /// Draws submitted, whether or not they have been collected.
    draws: usize,
}

impl Sequence {
    pub fn new(id: RequestId, tokens: Vec<u32>, goal: Goal) -> Self {
        let (prompt, table) = (tokens.len(), PageTable::default());
        Self { id, tokens, table, submitted: 0, reused: None, slot: 0, goal, prompt, draws: 0 }
    }

    /// Positions whose input is decided, if only on the device. The last token drawn is never an input.
    pub fn inputs(&self) -> usize {
        match self.goal {
            Goal::Generate { count, .. } => self.prompt + self.draws.min(count - 1),
            Goal::Score { .. } => self.prompt,
        }
    }

    /// Inputs that are yet to be submitted.
    pub fn backlog(&self) -> usize {
        self.inputs() - self.submitted
    }

    /// The tokens that another sequence's pages may stand in for: those whose logits are not needed.
    pub fn reusable(&self) -> &[u32] {
        match self.goal {
            Goal::Generate { .. } => &self.tokens[..self.inputs() - 1],
            Goal::Score { from } => &self.tokens[..from],
        }
    }

    /// Whether the host has all that was asked for. Holds only right after a step was collected.
    pub fn is_complete(&self) -> bool {
        match self.goal {
            Goal::Generate { count, .. } => self.tokens.len() == self.prompt + count,
            Goal::Score { from } => from == self.prompt,
        }
    }

    /// Takes as many positions as fit before `end` and in `outputs` rows of logits.
    pub fn take_span(&mut self, end: usize, outputs: usize) -> Option<Span> {
        let first_output = match self.goal {
            Goal::Generate { .. } => self.inputs() - 1,
            Goal::Score { from } => from,
        };
        let positions = self.submitted..end.min(self.inputs()).min(first_output + outputs);
        if positions.is_empty() {
            return None;
        }
        let want = match &mut self.goal {
            _ if positions.end <= first_output => Want::Nothing,
            Goal::Generate { sampler, .. } => {
                self.draws += 1;
                Want::Token(sampler.draw(self.draws - 1, &self.tokens[..first_output]))
            }
            Goal::Score { from } => {
                *from = positions.end;
                Want::Logits(positions.end - first_output)
            }
        };
        self.submitted = positions.end;
        Some(self.span(positions, want))
    }

    fn span(&self, positions: Range<usize>, want: Want) -> Span {
        let token =
            |position| self.tokens.get(position).map_or(Token::Sampled(self.slot), |&id| Token::Id(id));
        Span {
            position: positions.start,
            pages: self.table.covering(positions.end).to_vec(),
            tokens: positions.map(token).collect(),
            want,
        }
    }
}
