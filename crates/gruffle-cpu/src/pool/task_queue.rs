//! One thread's lock-free work-stealing queue, which is a range of task numbers.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Guided scheduling: a thread takes one part in so many of what is left. That gives long runs at first, and single
/// tasks at the end, when the others would wait for it.
const PARTS: usize = 4;

/// A range of tasks packed into one atomic word, in a cache line of its own to avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
pub struct TaskQueue(AtomicU64);

/// An end of a queue. The owner takes from the front and thieves from the back, so they do not break its stream of
/// reads.
#[derive(Clone, Copy)]
pub enum End {
    Front,
    Back,
}

impl TaskQueue {
    pub const MAX_TASKS: usize = u32::MAX as usize;

    /// Fills the queue. A thread that takes one of these tasks sees all that the dealer wrote before.
    pub fn deal(&self, tasks: Range<usize>) {
        self.0.store(pack(tasks), Release);
    }

    pub fn len(&self) -> usize {
        unpack(self.0.load(Relaxed)).len()
    }

    /// Takes a run of at most `max_run` tasks. That limit is read after the queue, because it is published with the
    /// tasks.
    pub fn take(&self, from: End, max_run: &AtomicUsize) -> Option<Range<usize>> {
        let mut taken = 0..0;
        let leave = |word| {
            let Range { start, end } = unpack(word);
            let count = (end - start).div_ceil(PARTS).min(max_run.load(Relaxed));
            let left;
            (taken, left) = match from {
                End::Front => (start..start + count, start + count..end),
                End::Back => (end - count..end, start..end - count),
            };
            (count > 0).then(|| pack(left))
        };
        self.0.fetch_update(AcqRel, Acquire, leave).ok().map(|_| taken)
    }
}

fn pack(tasks: Range<usize>) -> u64 {
    (tasks.end as u64) << u32::BITS | tasks.start as u64
}

fn unpack(word: u64) -> Range<usize> {
    word as u32 as usize..(word >> u32::BITS) as usize
}
