//! Counts the bytes that an emulated device has handed out.

use std::sync::atomic::{AtomicUsize, Ordering};

use gruffle_gpu::driver::Memory;

/// The bytes that are allocated of each kind of memory, and the most that ever were.
#[derive(Debug, Default)]
pub struct Ledger {
    current: [AtomicUsize; 2],
    peak: [AtomicUsize; 2],
}

impl Ledger {
    /// The bytes that are allocated now.
    pub fn current(&self, memory: Memory) -> usize {
        self.current[memory as usize].load(Ordering::Relaxed)
    }

    /// The most bytes that were allocated at any one time.
    pub fn peak(&self, memory: Memory) -> usize {
        self.peak[memory as usize].load(Ordering::Relaxed)
    }

    pub(crate) fn allocate(&self, memory: Memory, bytes: usize) {
        let before = self.current[memory as usize].fetch_add(bytes, Ordering::Relaxed);
        self.peak[memory as usize].fetch_max(before + bytes, Ordering::Relaxed);
    }

    pub(crate) fn free(&self, memory: Memory, bytes: usize) {
        self.current[memory as usize].fetch_sub(bytes, Ordering::Relaxed);
    }
}
