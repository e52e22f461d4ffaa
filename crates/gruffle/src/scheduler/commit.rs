//! Applying a collected step to its sequences, token by token.

use std::mem;
use std::ops::Range;

use gruffle_core::Outputs;

use super::batching::{OutputRef, Ticket};
use super::event::{Event, Output, Reaction};
use super::pools::Pools;
use super::sequence::Sequence;

/// A collected step.
pub struct Collected {
    pub outputs: Outputs,
    /// The number of logits in a row.
    pub vocabulary: usize,
    /// The numbers in a hidden state, of which there are none without a drafting head.
    pub hidden_width: usize,
}

impl Collected {
    /// Publishes a span's pages and reports its result, and then does the same for each draft while they are
    /// accepted. Returns true if the sequence has ended.
    pub fn commit(
        &mut self,
        Ticket { end, draft, output, first_output, snapshot, .. }: Ticket,
        sequence: &mut Sequence,
        pools: &mut Pools,
        listen: &mut dyn FnMut(Event) -> Reaction,
    ) -> bool {
        pools.publish(sequence, end, snapshot);
        sequence.suspect_until.take_if(|until| *until <= end);
        sequence.drafts.drafted += draft.tokens.len();
        let mut accepted = 0;
        while let Some(mut result) = self.take(&output, accepted, sequence) {
            let mut is_accepted = false;
            if let Output::Token(token, _) = &mut result {
                is_accepted = draft.judge(accepted, token);
                sequence.tokens.push(*token);
                let hidden = &self.outputs.hidden[(first_output + accepted) * self.hidden_width..];
                hidden[..self.hidden_width].clone_into(&mut sequence.hidden);
                sequence.drafts.accepted += usize::from(is_accepted);
            }
            let event = sequence.event(result);
            let is_last = event.last;
            match listen(event) {
                Reaction::End => return true,
                _ if is_last => return true,
                Reaction::Steer(steering) => sequence.goal.sampler.steering = steering,
                Reaction::Continue => {}
            }
            // The device's later draws knew nothing of any steering that has begun since.
            let is_stale = matches!(output, OutputRef::Token { .. }) && sequence.goal.sampler.needs_logits();
            if !is_accepted || is_stale {
                break;
            }
            accepted += 1;
            sequence.accept_draft();
            let snapshot = sequence.snapshot();
            pools.publish(sequence, end + accepted, snapshot);
        }
        false
    }

    /// A span's result after so many accepted drafts, if it wants any.
    fn take(&mut self, output: &OutputRef, accepted: usize, sequence: &mut Sequence) -> Option<Output> {
        Some(match *output {
            OutputRef::Nothing => return None,
            OutputRef::Token { index } => Output::Token(self.outputs.tokens[index + accepted], None),
            OutputRef::HostSample { row } => {
                let (params, row) = (sequence.draw_after(&[]), self.rows(row + accepted, 1));
                match sequence.goal.sampler.sample(&params, &mut self.outputs.logits[row], &sequence.tokens) {
                    Some((token, logprobs)) => Output::Token(token, logprobs),
                    None => Output::DeadEnd,
                }
            }
            // A step's logits can be a hundred megabytes, so a sole owner takes them without a copy.
            OutputRef::Logits { row, count } if self.rows(row, count) == (0..self.outputs.logits.len()) => {
                Output::Logits(mem::take(&mut self.outputs.logits))
            }
            OutputRef::Logits { row, count } => {
                Output::Logits(self.outputs.logits[self.rows(row, count)].to_vec())
            }
        })
    }

    fn rows(&self, first: usize, count: usize) -> Range<usize> {
        first * self.vocabulary..(first + count) * self.vocabulary
    }
}
