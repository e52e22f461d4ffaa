//! A share of a split program on the GPU, and passing its values to and from the host.
//!
//! A leg's first kernels read what it receives from the inbox, and each value that it sends is copied to the
//! outbox as soon as it is made. Both boxes are pinned memory, so a leg is one graph and one wait.

use std::ops::Range;
use std::slice;

use gruffle_core::split::{Runner, SplitStep, Transfers};
use gruffle_core::{Executable, Limits, Outputs, Program, Result, Rows, Value};

use crate::driver::Address;
use crate::executable::{Begun, GpuExecutable};
use crate::plan::{Plan, Stretch};
use crate::resources::{Allocate, Fill};

/// How many rows a step has of each kind.
#[derive(Clone, Copy, Debug)]
pub struct RowCounts {
    pub tokens: usize,
    pub outputs: usize,
}

impl RowCounts {
    pub fn of(self, rows: Rows) -> usize {
        if rows == Rows::Tokens { self.tokens } else { self.outputs }
    }

    fn numbers(self, program: &Program, value: Value) -> usize {
        self.of(program.rows(value)) * program.width(value)
    }

    /// The numbers that each of a leg's values takes in its box.
    pub fn places(self, program: &Program, values: &[Value]) -> impl Iterator<Item = (Value, Range<usize>)> {
        values.iter().scan(0, move |end, &value| {
            let start = *end;
            *end += self.numbers(program, value);
            Some((value, start..*end))
        })
    }
}

/// Pinned memory with room for what any leg receives, and for what any sends. Null if none does.
#[derive(Clone, Copy, Debug)]
pub struct Boxes {
    pub inbox: Address,
    pub outbox: Address,
}

impl Boxes {
    pub fn allocate(plan: &Plan, limits: &Limits, allocate: &mut Allocate) -> Result<Self> {
        let most = RowCounts { tokens: limits.tokens, outputs: limits.outputs };
        let mut room = |values: fn(&Stretch) -> &[Value]| {
            let places = plan.all_legs().flat_map(|leg| most.places(&plan.program, values(leg)));
            let numbers = places.map(|(_, place)| place.end).max();
            numbers.map_or(Ok(0), |numbers| allocate("activations", numbers * size_of::<f32>(), Fill::Pinned))
        };
        Ok(Self { inbox: room(|leg| &leg.receives)?, outbox: room(|leg| &leg.sends)? })
    }
}

/// # Safety
/// The place lies in the box, and the device does not touch it while the result lives.
unsafe fn numbers_in<'a>(mailbox: Address, place: Range<usize>) -> &'a mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut((mailbox as *mut f32).add(place.start), place.len()) }
}

pub struct GpuRunner {
    executable: GpuExecutable,
    begun: Option<Begun>,
}

impl GpuRunner {
    pub fn new(executable: GpuExecutable) -> Self {
        Self { executable, begun: None }
    }
}

impl Runner for GpuRunner {
    fn begin(&mut self, step: &SplitStep) -> Result<()> {
        if self.begun.take().is_some() {
            self.executable.wait()?;
        }

        self.begun = Some(self.executable.begin(step.batch(), step.mode())?);
        Ok(())
    }

    fn run(&mut self, step: &SplitStep, index: usize, mail: &mut Transfers) -> Result<()> {
        let (begun, course) = (self.begun.as_ref().expect("a step has begun"), step.mode());
        let (plan, boxes) = (self.executable.plan(), self.executable.boxes());
        for (value, place) in begun.padded.places(&plan.program, &plan.legs(course)[index].receives) {
            // SAFETY: the step is within the limits, and the last leg was waited for.
            let (rows, padding) =
                unsafe { numbers_in(boxes.inbox, place) }.split_at_mut(mail.receive(value).len());
            rows.copy_from_slice(mail.receive(value));
            padding.fill(0.0);
        }
        self.executable.launch(begun, index)?;
        self.executable.wait()?;
        let plan = self.executable.plan();
        for (value, place) in begun.padded.places(&plan.program, &plan.legs(course)[index].sends) {
            // SAFETY: as above.
            let rows = unsafe { numbers_in(boxes.outbox, place) };
            mail.send(value).extend_from_slice(&rows[..begun.rows.numbers(&plan.program, value)]);
        }
        Ok(())
    }

    fn finish(&mut self, step: &SplitStep) -> Result<Option<Outputs>> {
        self.executable.end(step.batch(), self.begun.take().expect("a step has begun"))?;
        let outputs = self.executable.collect()?;
        Ok(self.executable.plan().has_logits().then_some(outputs))
    }

    fn memory(&self) -> usize {
        self.executable.memory()
    }
}
