//! Packing sequences' spans into one step, within the back end's limits.

use gruffle_core::{Batch, Limits, SampleParams, Slots, Want};

use super::cache::{Slot, StatePool};
use super::event::RequestId;
use super::pools::Pools;
use super::sequence::Sequence;

/// Where a span's result will lie in its step's outputs.
pub enum OutputRef {
    Nothing,
    /// A token that the device samples, at this index among the step's tokens.
    Token {
        index: usize,
    },
    /// A row of logits that the host samples from, because the device cannot: see
    /// [`Sampler::needs_logits`](super::Sampler::needs_logits). Draws with too many adjustments come here too.
    HostSample {
        row: usize,
        params: SampleParams,
    },
    /// Rows of logits that the request wants as they are.
    Logits {
        row: usize,
        count: usize,
    },
}

/// What the host must remember of a span until its step is collected.
pub struct Ticket {
    pub id: RequestId,
    pub end: usize,
    pub output: OutputRef,
    /// The slot with the recurrent state at `end`, if that is to be kept as a snapshot.
    pub snapshot: Option<Slot>,
}

impl Ticket {
    pub fn wants_logits(&self) -> bool {
        matches!(self.output, OutputRef::HostSample { .. } | OutputRef::Logits { .. })
    }

    /// How many positions the span scores.
    pub fn scored(&self) -> usize {
        if let OutputRef::Logits { count, .. } = self.output { count } else { 0 }
    }
}

/// Builds one step's batch, with a ticket for each span.
pub struct BatchBuilder {
    pub batch: Batch,
    pub tickets: Vec<Ticket>,
    /// The part of the step's limits that is still unspent.
    room: Limits,
    /// No position from this one on is computed.
    horizon: usize,
    /// The slots that the step reads. They are held here so that none of its spans is given one of them to write.
    read_states: Vec<Slot>,
    /// How many tokens the device samples in this step so far.
    sampled: usize,
    /// How many rows of logits the step returns so far.
    rows: usize,
}

impl BatchBuilder {
    pub fn new(limits: Limits, horizon: usize) -> Self {
        Self {
            batch: Batch::default(),
            tickets: Vec::new(),
            room: limits,
            horizon,
            read_states: Vec::new(),
            sampled: 0,
            rows: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.room.tokens > 0
    }

    /// Adds as much of a sequence's backlog as fits.
    pub fn add(&mut self, sequence: &mut Sequence, pools: &mut Pools) {
        let end = self.horizon.min(sequence.submitted + self.room.tokens).min(pools.furthest(sequence));
        let Some(positions) = sequence.next_positions(end, self.room.outputs) else { return };
        let Some(slots) = self.advance_state(sequence, &mut pools.states) else { return };
        assert!(pools.extend_window(sequence, positions.end), "the span ends where pages do");
        let mut span = sequence.take_span(positions, slots);
        self.room.tokens -= span.tokens.len();
        self.room.outputs -= span.outputs();
        let on_device = !sequence.goal.sampler.needs_logits();
        let output = match &span.want {
            Want::Nothing => OutputRef::Nothing,
            Want::Token(params) if on_device && params.adjustments.len() <= self.room.adjustments => {
                self.room.adjustments -= params.adjustments.len();
                sequence.sample_index = self.sampled;
                self.sampled += 1;
                OutputRef::Token { index: sequence.sample_index }
            }
            Want::Token(params) => {
                let output = OutputRef::HostSample { row: self.take_rows(1), params: params.clone() };
                span.want = Want::Logits(1);
                output
            }
            &Want::Logits(count) => OutputRef::Logits { row: self.take_rows(count), count },
        };
        self.tickets.push(Ticket { id: sequence.id, end: span.end(), output, snapshot: sequence.snapshot() });
        self.batch.spans.push(span);
    }

    /// Gives a sequence the slot that its next span writes. Returns `None` if all are held until a step is
    /// collected.
    fn advance_state(&mut self, sequence: &mut Sequence, states: &mut StatePool) -> Option<Slots> {
        if !states.is_used() {
            return Some(Slots::default());
        }
        let target = states.writable(sequence.state.as_ref())?;
        let slots = Slots { from: **sequence.state.as_ref().unwrap_or(&target), to: *target };
        self.read_states.extend(sequence.state.replace(target));
        Some(slots)
    }

    fn take_rows(&mut self, count: usize) -> usize {
        self.rows += count;
        self.rows - count
    }
}
