//! Runs one block, in an order that is as unkind as its barriers allow.
//!
//! A warp runs alone until it ends or meets a barrier, and in it a lane runs alone until it needs the others. Which
//! comes first is drawn anew each time. So a missing barrier reads garbage, or overwrites what is still needed.

use std::ops::Range;

use fastrand::Rng;

use crate::fiber::{Fault, Fiber, Stop};
use crate::instructions::{self, Instruction, Lanes, MAX_LANES};
use crate::memory::is_within;

/// The lanes in NVIDIA's warps, whose instructions wait for all lanes. AMD's 64 run under a mask, and so may diverge.
const CONVERGENT_LANES: usize = 32;

/// Why a block did not end.
pub enum Failure {
    Thread { thread: usize, fault: *const Fault },
    Warp { warp: usize, what: String },
}

struct Warp<'a, 'f> {
    index: usize,
    fibers: &'a mut [Fiber<'f>],
    /// What each lane waits at. One that may run, or has ended, waits at nothing.
    waiting: [Option<Instruction>; MAX_LANES],
    registers: [Option<&'a mut instructions::Registers>; MAX_LANES],
    /// A bit for each lane that may run.
    ready: u64,
}

/// Runs a block to its end. `shared` is all of the block's shared memory.
pub fn run(
    fibers: &mut [Fiber],
    lanes: usize,
    shared: &[Range<usize>],
    rng: &mut Rng,
) -> Result<(), Failure> {
    let mut warps: Vec<_> = fibers.chunks_mut(lanes).enumerate().map(Warp::new).collect();
    while !warps.is_empty() {
        rng.shuffle(&mut warps);
        warps.iter_mut().try_for_each(|warp| warp.run_to_barrier(shared, rng))?;
        // A barrier does not wait for threads that have ended.
        warps.retain(|warp| warp.ready != 0);
        let votes = warps.iter().map(|warp| instructions::count_votes(&warp.registers)).sum();
        warps.iter_mut().for_each(|warp| instructions::give_count(votes, &mut warp.registers));
    }
    Ok(())
}

impl<'a, 'f> Warp<'a, 'f> {
    fn new((index, fibers): (usize, &'a mut [Fiber<'f>])) -> Self {
        let ready = u64::MAX >> (MAX_LANES - fibers.len());
        Self { index, fibers, waiting: [None; MAX_LANES], registers: [const { None }; MAX_LANES], ready }
    }

    /// Runs the warp until it ends or meets a barrier. Afterwards the lanes that are `ready` are those at the barrier.
    fn run_to_barrier(&mut self, shared: &[Range<usize>], rng: &mut Rng) -> Result<(), Failure> {
        let (warp, lanes) = (self.index, self.fibers.len());
        let failure = |what| Failure::Warp { warp, what };
        loop {
            self.run_ready_lanes(rng.bool())?;
            let waiting = &self.waiting[..lanes];
            let Some(&next) = waiting.iter().flatten().min() else { return Ok(()) };
            let mut taking_part = [const { None }; MAX_LANES];
            for (lane, at) in waiting.iter().enumerate() {
                match *at {
                    Some(at) if at == next => self.ready |= 1 << lane,
                    Some(other) if lanes == CONVERGENT_LANES => {
                        return Err(failure(format!(
                            "deadlock: lane {lane} waits at {other:?}, and others at {next:?}"
                        )));
                    }
                    _ => continue,
                }
                if next != Instruction::SyncBlock {
                    taking_part[lane] = self.registers[lane].take();
                }
            }
            if next == Instruction::SyncBlock {
                return Ok(());
            }
            check_rows(next, &taking_part, shared).map_err(failure)?;
            // SAFETY: the rows were just checked.
            unsafe { instructions::execute(next, &mut taking_part[..lanes]) }.map_err(failure)?;
        }
    }

    fn run_ready_lanes(&mut self, upwards: bool) -> Result<(), Failure> {
        while self.ready != 0 {
            let lane = if upwards { self.ready.trailing_zeros() } else { self.ready.ilog2() } as usize;
            self.ready ^= 1 << lane;
            self.registers[lane] = None;
            (self.waiting[lane], self.registers[lane]) = match self.fibers[lane].resume() {
                None => (None, None),
                // SAFETY: they lie on the fiber's stack, and are let go of before it runs again.
                Some(Stop::At(instruction, registers)) => (Some(instruction), unsafe { registers.as_mut() }),
                Some(Stop::Faulted(fault)) => {
                    return Err(Failure::Thread { thread: self.index * self.fibers.len() + lane, fault });
                }
            };
        }
        Ok(())
    }
}

fn check_rows(instruction: Instruction, lanes: &Lanes, shared: &[Range<usize>]) -> Result<(), String> {
    const ROW_BYTES: usize = 16;
    if !matches!(instruction, Instruction::LoadMatrices | Instruction::LoadMatricesTransposed) {
        return Ok(());
    }
    // Turing wants a good address from the lanes that give no row, too.
    let is_good = |address: usize| {
        address.is_multiple_of(ROW_BYTES) && shared.iter().any(|range| is_within(range, address, ROW_BYTES))
    };
    match lanes.iter().position(|lane| lane.as_ref().is_some_and(|lane| !is_good(lane.wide as usize))) {
        Some(lane) => {
            Err(format!("lane {lane} gives ldmatrix a row that is misaligned or not in shared memory"))
        }
        None => Ok(()),
    }
}
