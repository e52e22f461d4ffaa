//! The scheduler's loop: build a batch, submit it, and commit its results to the sequences.

use std::collections::{BTreeMap, VecDeque};

use gruffle_core::{Executable, ExpertHits, Limits, Program, Result};

use super::batching::{BatchBuilder, Ticket};
use super::cache::Salt;
use super::commit::Collected;
use super::encoder::ImageEncoder;
use super::event::{Event, Occupancy, Output, Reaction, RequestId};
use super::late::complete_draws;
use super::pools::Pools;
use super::prompts::{Pace, add_prompts};
use super::queue::Queue;
use super::recovery::{is_overflow, isolate, next_suspect, roll_back};
use super::sequence::{Goal, Sequence};
use super::speculation::Speculator;

/// Drives one executable for many sequences.
pub struct Scheduler {
    executable: Box<dyn Executable>,
    pub(super) limits: Limits,
    /// The number of logits in a row.
    vocabulary: usize,
    reuse_prefixes: bool,
    is_invariant: bool,
    window: Option<usize>,
    /// The most positions that LongRoPE's short factors serve. Without LongRoPE there is no limit.
    original_context: usize,
    pub pace: Pace,
    pub(super) queue: Queue,
    /// The tickets of each step that has been submitted and not yet collected, the oldest first.
    pub(super) in_flight: VecDeque<Vec<Ticket>>,
    /// The step behind those, if the device has started it and it waits for its late draws.
    pub(super) started: Option<BatchBuilder>,
    speculator: Option<Speculator>,
    pub encoder: Option<ImageEncoder>,
    last_id: u64,
    /// How many turns sequences have waited so that steps end with a tile, which decides who waits next.
    turns_waited: usize,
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
            is_invariant: program.is_invariant(),
            window: program.window(),
            original_context: program.original_context().unwrap_or(usize::MAX),
            pace: Pace::NONE,
            queue: Queue::new(Pools::new(&limits, program.window()), limits.sequences),
            in_flight: VecDeque::new(),
            started: None,
            speculator: None,
            encoder: None,
            last_id: 0,
            turns_waited: 0,
        }
    }

    /// Turns speculative decoding on. The limits say how long a draft may be.
    pub fn speculate(&mut self, speculator: Speculator) {
        self.speculator = Some(speculator);
    }

    /// Has the speculator take every draft that its drafters offer.
    #[cfg(test)]
    pub fn make_eager(&mut self) {
        self.speculator = self.speculator.take().map(Speculator::into_eager);
    }

    pub fn speculates(&self) -> bool {
        self.speculator.is_some()
    }

    /// The bytes that the model takes on its devices.
    pub fn memory(&self) -> usize {
        self.executable.memory() + self.encoder.as_ref().map_or(0, ImageEncoder::memory)
    }

    pub fn expert_hits(&self) -> Option<ExpertHits> {
        self.executable.expert_hits()
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy {
            running: self.queue.running,
            waiting: self.queue.sequences.len() - self.queue.running,
            sequences: self.limits.sequences,
            held_pages: self.limits.pages - self.queue.pools.pages.available(),
            pages: self.limits.pages,
        }
    }

    /// Queues a sequence, which has at least one token and whose inputs will fit the context. It shares cached
    /// prefixes with sequences of the same salt, and without a salt with none.
    pub fn add(&mut self, tokens: Vec<u32>, goal: Goal, salt: Option<Salt>) -> RequestId {
        let salt = salt.filter(|_| self.reuse_prefixes);
        self.last_id += 1;
        let id = RequestId(self.last_id);
        let mut sequence = Sequence::new(id, tokens, goal, salt, self.original_context);
        if self.is_invariant {
            sequence.device_draws = sequence.goal.sampler.draws_within_share(sequence.tokens.len());
        }
        self.queue.push(sequence);
        id
    }

    /// Forgets a sequence, if it is still there. No later step reports on it.
    pub fn cancel(&mut self, id: RequestId) {
        self.queue.remove(id);
    }

    /// Keeps the device's queue full and collects its oldest step. An error drops every sequence.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        self.events_below(usize::MAX).map(Option::unwrap_or_default)
    }

    /// Runs a [`step`](Self::step), and has `listen` react to each event before the next is made.
    pub fn step_with(&mut self, mut listen: impl FnMut(Event) -> Reaction) -> Result<()> {
        self.step_below(usize::MAX, &mut listen).map(drop)
    }

    /// Computes the sequences' first `depth` positions and no more. No position among them may want output.
    /// An overflow is an error here, and drops every sequence.
    pub fn prefill(&mut self, depth: usize) -> Result<()> {
        while let Some(events) = self.events_below(depth)? {
            if let Some(Event { output, .. }) = events.into_iter().next() {
                let Output::Failed(error) = output else { panic!("a prompt ends within the prefill") };
                self.reset();
                return Err(error);
            }
        }
        Ok(())
    }

    /// Runs a step below a horizon, and returns its events, or `None` if there was nothing to do.
    fn events_below(&mut self, horizon: usize) -> Result<Option<Vec<Event>>> {
        let mut events = Vec::new();
        let stepped = self.step_below(horizon, &mut |event| {
            events.push(event);
            Reaction::Continue
        })?;
        Ok(stepped.then_some(events))
    }

    /// Runs a step that computes no position from `horizon` on. Returns false if there was nothing to do.
    fn step_below(&mut self, horizon: usize, listen: &mut dyn FnMut(Event) -> Reaction) -> Result<bool> {
        self.submit_ahead(horizon, listen).and_then(|()| self.collect(listen)).inspect_err(|_| self.reset())
    }

    fn submit_ahead(&mut self, horizon: usize, listen: &mut dyn FnMut(Event) -> Reaction) -> Result<()> {
        loop {
            if let Some(mut step) = self.started.take_if(|_| self.in_flight.is_empty()) {
                complete_draws(&mut step, &mut self.queue.sequences);
                self.submit(step)?;
            }
            if !self.may_build(horizon) {
                return Ok(());
            }
            if let Some(failure) =
                self.encoder.as_mut().and_then(|it| it.supply(&mut self.queue, self.limits.tokens))
            {
                listen(failure);
            }
            let mut step = self.build_batch(horizon);
            let is_late = step.tickets.iter().any(|ticket| ticket.is_late);
            let started = if is_late { self.executable.start_forward(&step.batch) } else { Ok(()) };
            if let Some(speculator) = &mut self.speculator {
                speculator.collect(&mut *self.executable, step.tickets.iter_mut().map(|it| &mut it.draft));
            }
            started?;
            if step.tickets.is_empty() {
                return Ok(());
            }
            if is_late { self.started = Some(step) } else { self.submit(step)? }
        }
    }

    fn submit(&mut self, step: BatchBuilder) -> Result<()> {
        self.executable.submit(&step.batch)?;
        self.in_flight.push_back(step.tickets);
        Ok(())
    }

    /// Whether the next step can be built now. A span can name a token of the step just before it and of no earlier
    /// one, so only one step is queued ahead.
    fn may_build(&mut self, horizon: usize) -> bool {
        let Some(tickets) = self.in_flight.front() else { return true };
        let has_room =
            self.in_flight.len() + usize::from(self.started.is_some()) < self.executable.queue_depth().min(2);
        let running = &self.queue.sequences[..self.queue.running];
        let speculator = self.speculator.as_mut().filter(|_| horizon == usize::MAX);
        has_room
            && !tickets.iter().any(|ticket| ticket.wants_logits() || !ticket.draft.tokens.is_empty())
            && next_suspect(&self.queue).is_none()
            && !speculator.is_some_and(|speculator| speculator.expects_drafts(running, &self.limits))
    }

    fn build_batch(&mut self, horizon: usize) -> BatchBuilder {
        let queue = &mut self.queue;
        // A sequence that was just pre-empted may have a step in flight, and must not start again before it ends.
        let may_admit = queue.grow_tables();
        let mut builder = BatchBuilder::new(self.limits, horizon);
        let line = match next_suspect(queue) {
            Some(suspect) if isolate(suspect, queue, &mut builder, may_admit) => return builder,
            None if may_admit => queue.line_up(),
            _ => Vec::new(),
        };
        let running = &mut queue.sequences[..queue.running];
        let mut drafts = match &mut self.speculator {
            Some(speculator) if horizon == usize::MAX && self.in_flight.is_empty() => {
                speculator.propose(running, &mut queue.pools, &self.limits, &mut *self.executable)
            }
            _ => BTreeMap::new(),
        };
        let prompts = Vec::from_iter(running.iter().filter(|it| it.backlog() > 1).map(|it| it.id));
        let ready = running.iter().filter(|it| it.backlog() == 1).count();
        let has_no_prompts =
            prompts.is_empty() && (line.is_empty() || running.len() == self.limits.sequences);
        let is_plain_decode = has_no_prompts && drafts.is_empty() && horizon == usize::MAX;
        let batch = if is_plain_decode { self.executable.decode_batch(ready) } else { ready };
        self.turns_waited += ready - batch;
        let has_turn = |index: usize| (index + self.turns_waited) % ready < batch;
        let decoding = running.iter_mut().filter(|sequence| sequence.backlog() == 1).enumerate();
        for (_, sequence) in decoding.filter(|&(index, _)| has_turn(index)) {
            let draft = drafts.remove(&sequence.id).unwrap_or_default();
            builder.add_with_draft(sequence, draft, &mut queue.pools);
        }
        add_prompts(queue, &mut builder, self.pace, prompts, line);
        builder
    }

    fn collect(&mut self, listen: &mut dyn FnMut(Event) -> Reaction) -> Result<bool> {
        let Some(tickets) = self.in_flight.pop_front() else { return Ok(false) };
        self.queue.sequences.iter_mut().for_each(|sequence| sequence.output_row = None);
        match self.executable.collect() {
            Ok(outputs) => {
                let mut step = Collected { outputs, vocabulary: self.vocabulary };
                for ticket @ Ticket { id, .. } in tickets {
                    let Some(index) = self.queue.find(id) else { continue };
                    if step.commit(ticket, &mut self.queue.sequences[index], &mut self.queue.pools, listen) {
                        self.queue.remove(id);
                    }
                }
            }
            Err(error) if is_overflow(&error) => {
                let behind = self.discard_in_flight()?;
                if let Some(failure) = roll_back(&mut self.queue, &tickets, &behind, error) {
                    listen(failure);
                }
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Waits for the steps that were queued behind an overflow, drops their results, and returns their tickets.
    fn discard_in_flight(&mut self) -> Result<Vec<Ticket>> {
        let mut discarded = Vec::new();
        self.started.take().map_or(Ok(()), |step| self.submit(step))?;
        while let Some(tickets) = self.in_flight.pop_front() {
            match self.executable.collect() {
                Err(error) if !is_overflow(&error) => return Err(error),
                _ => discarded.extend(tickets),
            }
        }
        Ok(discarded)
    }

    /// Drops every sequence and the prefix cache, since nothing in it can be trusted after a fault of the device.
    fn reset(&mut self) {
        // Nobody is left to want a result, or to be told of a second failure.
        let _ = self.started.take().map(|step| self.submit(step));
        for _ in self.in_flight.drain(..) {
            let _ = self.executable.collect();
        }
        self.queue = Queue::new(Pools::new(&self.limits, self.window), self.limits.sequences);
    }
}

/// Waits for any step in flight, since the device must be done with it before its memory is freed.
impl Drop for Scheduler {
    fn drop(&mut self) {
        self.reset();
    }
}
