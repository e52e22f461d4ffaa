//! Packing sequences' spans into one step, within the back end's limits.

use gruffle_core::{Batch, Limits, SampleParams, Slots, Want};

use super::RequestId;
use super::pools::Pools;
use super::sequence::Sequence;
use super::states::{Slot, StatePool};

/// Where a span's result will lie in its step's outputs.
pub enum Claim {
    Nothing,
    Token {
        slot: usize,
    },
    /// A draw that takes more than the device can do, which the host makes from a row of logits.
    HostDraw {
        row: usize,
        draw: SampleParams,
    },
    Logits {
        row: usize,
        count: usize,
    },
}

/// What the host must remember of a span until its step is collected.
pub struct Ticket {
    pub id: RequestId,
    pub end: usize,
    pub claim: Claim,
    /// The state at `end`, if it is to be kept.
    pub snapshot: Option<Slot>,
}

impl Ticket {
    pub fn wants_logits(&self) -> bool {
        matches!(self.claim, Claim::HostDraw { .. } | Claim::Logits { .. })
    }

    /// How many positions the span scores.
    pub fn scored(&self) -> usize {
        if let Claim::Logits { count, .. } = self.claim { count } else { 0 }
    }
}

/// A step in the making.
pub struct Plan {
    pub batch: Batch,
    pub tickets: Vec<Ticket>,
    /// What is left of the limits.
    room: Limits,
    /// No position from this one on is computed.
    horizon: usize,
    /// The states that the step starts from, held so that none of its spans is given one to write.
    sources: Vec<Slot>,
    slots: usize,
    rows: usize,
}

impl Plan {
    pub fn new(limits: Limits, horizon: usize) -> Self {
        Self {
            batch: Batch::default(),
            tickets: Vec::new(),
            room: limits,
            horizon,
            sources: Vec::new(),
            slots: 0,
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
        let claim = match &span.want {
            Want::Nothing => Claim::Nothing,
            Want::Token(draw) if on_device && draw.adjustments.len() <= self.room.adjustments => {
                self.room.adjustments -= draw.adjustments.len();
                sequence.slot = self.slots;
                self.slots += 1;
                Claim::Token { slot: sequence.slot }
            }
            Want::Token(draw) => {
                let claim = Claim::HostDraw { row: self.take_rows(1), draw: draw.clone() };
                span.want = Want::Logits(1);
                claim
            }
            &Want::Logits(count) => Claim::Logits { row: self.take_rows(count), count },
        };
        self.tickets.push(Ticket { id: sequence.id, end: span.end(), claim, snapshot: sequence.snapshot() });
        self.batch.spans.push(span);
    }

    /// Gives a sequence the slot that its next span writes. None if all are held until a step is collected.
    fn advance_state(&mut self, sequence: &mut Sequence, states: &mut StatePool) -> Option<Slots> {
        if !states.is_used() {
            return Some(Slots::default());
        }
        let target = states.writable(sequence.state.as_ref())?;
        let slots = Slots { from: **sequence.state.as_ref().unwrap_or(&target), to: *target };
        self.sources.extend(sequence.state.replace(target));
        Some(slots)
    }

    fn take_rows(&mut self, count: usize) -> usize {
        self.rows += count;
        self.rows - count
    }
}
