//! The work of one step.

use crate::{Draw, Error, Limits, Result};

/// Positions in a page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// An input token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// An id in the vocabulary.
    Id(u32),
    /// This element of the previous step's [`Outputs::tokens`](crate::Outputs::tokens), which the host may
    /// not have seen yet.
    Sampled(usize),
}

/// What a span asks for.
#[derive(Clone, Debug, PartialEq)]
pub enum Want {
    /// Only to fill the cache.
    Nothing,
    /// A token, drawn from the logits of the span's last position.
    Token(Draw),
    /// The logits of this many of the span's last positions.
    Logits(usize),
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// At least one.
    pub tokens: Vec<Token>,
    /// The position of the first token. Earlier steps have put all positions before it into the cache.
    pub position: usize,
    /// The sequence's pages, as far as the span's last token. Only pages that no span writes may be shared.
    pub pages: Vec<u32>,
    /// What to return.
    pub want: Want,
}

impl Span {
    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.position + self.tokens.len()
    }

    /// How many of the span's last positions need logits.
    pub fn outputs(&self) -> usize {
        match self.want {
            Want::Nothing => 0,
            Want::Token(_) => 1,
            Want::Logits(count) => count,
        }
    }

    /// The row of the whole cache that holds a position.
    pub fn cache_row(&self, position: usize) -> usize {
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// How the span's token is to be drawn, if it wants one.
    pub fn draw(&self) -> Option<&Draw> {
        match &self.want {
            Want::Token(draw) => Some(draw),
            _ => None,
        }
    }
}

/// The spans of one step. Their tokens, in order, are the rows of the program's values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// At most one for each sequence.
    pub spans: Vec<Span>,
}

impl Batch {
    /// Tokens in all spans.
    pub fn tokens(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    /// The rows whose logits are needed, in order.
    pub fn output_rows(&self) -> impl Iterator<Item = usize> {
        let mut end = 0;
        self.spans.iter().flat_map(move |span| {
            end += span.tokens.len();
            end - span.outputs()..end
        })
    }

    /// Checks every index that a back end will trust. `sampled` is how many tokens the previous step drew.
    pub fn check(&self, program: &crate::Program, limits: &Limits, sampled: usize) -> Result<()> {
        let at_most = |what: &str, count: usize, limit: usize| match count <= limit {
            true => Ok(()),
            false => Err(Error::Batch(format!("{count} {what}, where the limit is {limit}"))),
        };
        let below = |what: &str, index: usize, count: usize| match index < count {
            true => Ok(()),
            false => Err(Error::Batch(format!("{what} {index} does not exist: there are {count}"))),
        };
        if self.spans.is_empty() || self.spans.iter().any(|span| span.tokens.is_empty()) {
            return Err(Error::Batch("a step and each of its spans need a token".into()));
        }
        let adjustments = || self.spans.iter().filter_map(Span::draw).flat_map(|draw| &draw.adjustments);
        at_most("spans", self.spans.len(), limits.sequences)?;
        at_most("tokens", self.tokens(), limits.tokens)?;
        at_most("outputs", self.spans.iter().map(Span::outputs).sum(), limits.outputs)?;
        at_most("logit adjustments", adjustments().count(), limits.adjustments)?;
        let (vocabulary, logits) = (program.vocabulary(), program.width(program.result()));
        adjustments().try_for_each(|adjustment| below("token", adjustment.token as usize, logits))?;
        for span in &self.spans {
            at_most("positions", span.end(), limits.context)?;
            at_most("outputs of a span", span.outputs(), span.tokens.len())?;
            below("page table entry", (span.end() - 1) / PAGE_TOKENS, span.pages.len())?;
            span.pages.iter().try_for_each(|&page| below("page", page as usize, limits.pages))?;
            for token in &span.tokens {
                match *token {
                    Token::Id(id) => below("token", id as usize, vocabulary)?,
                    Token::Sampled(index) => below("sampled token", index, sampled)?,
                }
            }
        }
        Ok(())
    }
}
