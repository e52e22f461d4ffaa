//! Decides what each step computes.
//!
//! A step spends a token budget on tokens that are known but not yet computed, generating sequences first.
//! That one rule covers prompts, their chunks, generation, and recomputing after a pre-emption.
//!
//! Where the back end queues two steps, the next is submitted before the last is collected, with its input
//! named as "the token that the last step draws". A sequence that turns out to have ended is cancelled, and
//! the surplus token finds no owner. Steps run in order, so its pages can be handed on at once.
//!
//! Layers with a window have pages of their own, and recurrent layers a slot of state for each running sequence.
//! The usual pages count any model's positions, but take memory only in attention layers without a window.

mod pages;
mod plan;
mod pools;
mod recovery;
mod sequence;
mod sizes;
mod states;
#[cfg(test)]
mod tests;
mod windows;

use std::collections::VecDeque;
use std::mem;

use gruffle_core::{Error, Executable, Limits, Outputs, Program, Result};

use crate::Logprobs;
use pages::Salt;
use plan::{Claim, Plan, Ticket};
use pools::Pools;
use recovery::is_overflow;
pub(crate) use sequence::Goal;
use sequence::Sequence;
pub(crate) use sizes::size_pools;

/// Names a request within its engine. Later requests have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

/// What a step gave for one sequence.
pub(crate) struct Event {
    pub id: RequestId,
    pub output: Output,
    /// Tokens of the prompt that were found in the cache.
    pub reused: usize,
    /// Whether the goal is met, and the sequence gone.
    pub last: bool,
}

pub(crate) enum Output {
    Token(u32, Option<Logprobs>),
    /// The grammar allows no token.
    DeadEnd,
    /// The rows of the next positions to be scored.
    Logits(Vec<f32>),
    /// The sequence's numbers overflowed.
    Failed(Error),
}

/// How busy an engine is.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Occupancy {
    pub running: usize,
    pub waiting: usize,
    /// The most that run at once.
    pub sequences: usize,
    /// Pages of the KV cache that sequences hold.
    pub held_pages: usize,
    pub pages: usize,
}

pub(crate) struct Scheduler {
    executable: Box<dyn Executable>,
    limits: Limits,
    /// Logits in a row.
    vocabulary: usize,
    reuse_prefixes: bool,
    window: Option<usize>,
    original_context: usize,
    pools: Pools,
    /// Oldest first. The first `running` hold pages, and the rest wait.
    sequences: Vec<Sequence>,
    running: usize,
    in_flight: VecDeque<Vec<Ticket>>,
    next_id: u64,
}

impl Scheduler {
    pub fn new(
        executable: Box<dyn Executable>,
        limits: Limits,
        program: &Program,
        reuse_prefixes: bool,
    ) -> Self {
        Self {
            executable,
            limits,
            vocabulary: program.width(program.result()),
            reuse_prefixes,
            window: program.window(),
            original_context: program.original_context().unwrap_or(usize::MAX),
            pools: Pools::new(&limits, program.window()),
            sequences: Vec::new(),
            running: 0,
            in_flight: VecDeque::new(),
            next_id: 0,
        }
    }

    /// Bytes that the model takes on its device.
    pub fn memory(&self) -> usize {
        self.executable.memory()
    }

    pub fn occupancy(&self) -> Occupancy {
        let (running, Limits { sequences, pages, .. }) = (self.running, self.limits);
        let (waiting, held_pages) = (self.sequences.len() - running, pages - self.pools.pages.available());
        Occupancy { running, waiting, sequences, held_pages, pages }
    }

    /// Queues a sequence, which has at least one token and whose inputs will fit the context. It shares
    /// cached prefixes with sequences of the same salt, and without a salt with none.
    pub fn add(&mut self, tokens: Vec<u32>, goal: Goal, salt: Option<Salt>) -> RequestId {
        let salt = salt.filter(|_| self.reuse_prefixes);
        self.next_id += 1;
        self.sequences.push(Sequence::new(
            RequestId(self.next_id),
            tokens,
            goal,
            salt,
            self.original_context,
        ));
        RequestId(self.next_id)
    }

    /// Forgets a sequence, if it is still there. No later step reports on it.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(index) = self.find(id) {
            self.pools.release(&mut self.sequences.remove(index));
            self.running -= usize::from(index < self.running);
        }
    }

    /// Keeps the device's queue full and collects its oldest step. An error drops every sequence.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        self.step_below(usize::MAX).map(Option::unwrap_or_default)
    }

    /// Computes the sequences' first `depth` positions and no more. No position among them may want output.
    /// Here an overflow is an error too.
    pub fn prefill(&mut self, depth: usize) -> Result<()> {
        while let Some(events) = self.step_below(depth)? {
            if let Some(Event { output, .. }) = events.into_iter().next() {
                let Output::Failed(error) = output else { panic!("a prompt ends within the prefill") };
                self.reset();
                return Err(error);
            }
        }
        Ok(())
    }

    /// None if there was nothing to do.
    fn step_below(&mut self, horizon: usize) -> Result<Option<Vec<Event>>> {
        self.fill_queue(horizon).and_then(|()| self.collect()).inspect_err(|_| self.reset())
    }

    fn fill_queue(&mut self, horizon: usize) -> Result<()> {
        // A span can name a token of the step just before it, and of no earlier one.
        let depth = if self.has_suspects() { 1 } else { self.executable.queue_depth().min(2) };
        while self.in_flight.len() < depth && !self.in_flight.iter().flatten().any(Ticket::wants_logits) {
            let plan = self.plan(horizon);
            if plan.tickets.is_empty() {
                break;
            }
            self.executable.submit(&plan.batch)?;
            self.in_flight.push_back(plan.tickets);
        }
        Ok(())
    }

    fn plan(&mut self, horizon: usize) -> Plan {
        let all_fit = self.grow_tables();
        let mut plan = Plan::new(self.limits, horizon);
        if self.plan_suspect(&mut plan, all_fit) {
            return plan;
        }
        let (generating, prompting): (Vec<_>, Vec<_>) =
            self.sequences[..self.running].iter_mut().partition(|sequence| sequence.backlog() == 1);
        generating.into_iter().chain(prompting).for_each(|sequence| plan.add(sequence, &mut self.pools));
        // A sequence that was just pre-empted may have a step in flight, and must not start again before it ends.
        while all_fit && plan.has_room() && self.admit() {
            plan.add(&mut self.sequences[self.running - 1], &mut self.pools);
        }
        plan
    }

    /// Gives each running sequence the pages for its inputs. False if the youngest had to give up theirs.
    fn grow_tables(&mut self) -> bool {
        self.sequences[..self.running].iter_mut().for_each(|sequence| self.pools.slide(sequence));
        let (mut index, before) = (0, self.running);
        while let Some(sequence) = self.sequences[..self.running].get_mut(index) {
            if sequence.must_restart() {
                self.restart(index);
            } else if self.pools.grow(sequence) {
                index += 1;
            } else {
                self.preempt_youngest();
            }
        }
        self.running == before
    }

    /// Starts a running sequence again, with LongRoPE's long factors. The pages that it shared no longer serve it,
    /// so younger sequences may have to make room, and at worst it waits itself.
    fn restart(&mut self, index: usize) {
        self.pools.release(&mut self.sequences[index]);
        while index < self.running && !self.pools.open(&mut self.sequences[index]) {
            self.preempt_youngest();
        }
    }

    fn preempt_youngest(&mut self) {
        self.running -= 1;
        self.pools.release(&mut self.sequences[self.running]);
    }

    /// Starts the oldest waiting sequence, if there are pages for all that it knows.
    fn admit(&mut self) -> bool {
        let next = self.sequences.get_mut(self.running).filter(|_| self.running < self.limits.sequences);
        let admitted = next.is_some_and(|sequence| self.pools.open(sequence));
        self.running += usize::from(admitted);
        admitted
    }

    fn collect(&mut self) -> Result<Option<Vec<Event>>> {
        let Some(tickets) = self.in_flight.pop_front() else { return Ok(None) };
        let mut outputs = match self.executable.collect() {
            Err(error) if is_overflow(&error) => return self.recover(tickets, error).map(Some),
            outputs => outputs?,
        };
        Ok(Some(tickets.into_iter().filter_map(|ticket| self.redeem(ticket, &mut outputs)).collect()))
    }

    fn redeem(&mut self, ticket: Ticket, outputs: &mut Outputs) -> Option<Event> {
        let Ticket { id, end, claim, snapshot } = ticket;
        let index = self.find(id)?;
        let sequence = &mut self.sequences[index];
        self.pools.publish(sequence, end, snapshot);
        sequence.suspect_until.take_if(|until| *until <= end);
        let rows = |first: usize, count: usize| first * self.vocabulary..(first + count) * self.vocabulary;
        let output = match claim {
            Claim::Nothing => return None,
            Claim::Token { slot } => Output::Token(outputs.tokens[slot], None),
            Claim::HostDraw { row, draw } => {
                let (logits, last) = (&mut outputs.logits[rows(row, 1)], sequence.tokens[end - 1]);
                let drawn = sequence.goal.sampler.sample(&draw, logits, last);
                drawn.map_or(Output::DeadEnd, |(token, logprobs)| Output::Token(token, logprobs))
            }
            // A step's logits can be a hundred megabytes, so a sole owner takes them without a copy.
            Claim::Logits { row, count } if rows(row, count) == (0..outputs.logits.len()) => {
                Output::Logits(mem::take(&mut outputs.logits))
            }
            Claim::Logits { row, count } => Output::Logits(outputs.logits[rows(row, count)].to_vec()),
        };
        if let Output::Token(token, _) = output {
            sequence.tokens.push(token);
        }
        let last = sequence.is_complete() || matches!(output, Output::DeadEnd);
        let event = Event { id, output, reused: sequence.reused.unwrap_or(0), last };
        if event.last {
            self.cancel(id);
        }
        Some(event)
    }

    fn find(&self, id: RequestId) -> Option<usize> {
        self.sequences.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }
}

/// The device must be done with the surplus step before its memory goes.
impl Drop for Scheduler {
    fn drop(&mut self) {
        self.reset();
    }
}
