//! The tasks that one thread was dealt, and that no thread has taken yet.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A thread takes one part in so many of what is left: long runs at first, and single tasks at the end, when
/// the others would wait for it.
const PARTS: usize = 4;

/// The start and the end in one word, in a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
pub struct Share(AtomicU64);

/// The owner takes from the front and its helpers from the back, so they do not break its stream.
#[derive(Clone, Copy)]
pub enum End {
    Front,
    Back,
}

impl Share {
    pub const MAX_TASKS: usize = u32::MAX as usize;

    /// Whoever takes one of these tasks sees all that the dealer wrote before.
    pub fn deal(&self, tasks: Range<usize>) {
        self.0.store(pack(tasks), Release);
    }

    pub fn len(&self) -> usize {
        unpack(self.0.load(Relaxed)).len()
    }

    /// Takes at most `most`, which is read after the tasks because it is dealt with them.
    pub fn take(&self, from: End, most: &AtomicUsize) -> Option<Range<usize>> {
        let mut taken = 0..0;
        let leave = |word| {
            let Range { start, end } = unpack(word);
            let count = (end - start).div_ceil(PARTS).min(most.load(Relaxed));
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
