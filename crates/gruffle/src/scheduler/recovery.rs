//! What follows a step that failed.
//!
//! Numbers that overflow are one sequence's doing, but a back end cannot say whose. So the step's sequences become
//! suspects, and each computes its span again in steps of its own. One that fails alone is the cause.

use gruffle_core::{Error, Result};

use super::plan::{Plan, Ticket};
use super::pools::Pools;
use super::{Event, Output, Scheduler};

/// Whether a failure leaves the device sound, with all that earlier steps put into its cache.
pub fn is_overflow(error: &Error) -> bool {
    matches!(error, Error::AttentionRange | Error::NonFiniteLogits)
}

impl Scheduler {
    /// Undoes a step that overflowed and any behind it. Reports its sequence, if it had just one.
    pub(super) fn recover(&mut self, failed: Vec<Ticket>, error: Error) -> Result<Vec<Event>> {
        let mut queued = Vec::new();
        while let Some(tickets) = self.in_flight.pop_front() {
            match self.executable.collect() {
                Err(error) if !is_overflow(&error) => return Err(error),
                _ => queued.extend(tickets),
            }
        }
        let mut events = Vec::new();
        if let [Ticket { id, .. }] = failed[..]
            && let Some(index) = self.find(id)
        {
            let reused = self.sequences[index].reused.unwrap_or(0);
            events.push(Event { id, output: Output::Failed(error), reused, last: true });
            self.cancel(id);
        }
        for ticket in &failed {
            if let Some(index) = self.find(ticket.id) {
                self.sequences[index].suspect_until = Some(ticket.end);
            }
        }
        for ticket in failed.iter().chain(&queued).rev() {
            let Some(index) = self.find(ticket.id) else { continue };
            self.sequences[index].withdraw(ticket.scored());
            // Its window and its state have moved on, so it starts again from what the cache has on offer.
            while self.running > index {
                self.preempt_youngest();
            }
        }
        Ok(events)
    }

    pub(super) fn has_suspects(&self) -> bool {
        self.sequences.iter().any(|sequence| sequence.suspect_until.is_some())
    }

    /// Gives the whole step to the oldest suspect. False if there is none, or it must wait for room.
    pub(super) fn plan_suspect(&mut self, plan: &mut Plan, may_admit: bool) -> bool {
        let Some(index) = self.sequences.iter().position(|sequence| sequence.suspect_until.is_some()) else {
            return false;
        };
        while may_admit && self.running <= index && self.admit() {}
        if index < self.running {
            plan.add(&mut self.sequences[index], &mut self.pools);
        }
        index < self.running
    }

    /// After any other failure nothing in the cache can be trusted.
    pub(super) fn reset(&mut self) {
        for _ in self.in_flight.drain(..) {
            // Nobody is left to want the result, or to be told of a second failure.
            let _ = self.executable.collect();
        }
        (self.sequences, self.running) = (Vec::new(), 0);
        self.pools = Pools::new(&self.limits, self.window);
    }
}
