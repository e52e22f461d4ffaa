//! Who holds which slot of recurrent state, and which prefixes have a snapshot.
//!
//! A state cannot be cut back to a shorter prefix, so a prompt can start only where a snapshot was taken. A
//! snapshot is a slot that is no longer written: whoever goes on from it does so into another slot.

use std::collections::VecDeque;
use std::sync::Arc;

/// A hold on a slot, which is free when only the pool is left holding it.
pub type Slot = Arc<u32>;

struct Snapshot {
    tokens: Vec<u32>,
    slot: Slot,
}

pub struct StatePool {
    slots: Vec<Slot>,
    /// The least recently used first.
    snapshots: VecDeque<Snapshot>,
}

impl StatePool {
    pub fn new(count: usize) -> Self {
        Self { slots: (0..count as u32).map(Arc::new).collect(), snapshots: VecDeque::new() }
    }

    /// Whether the model has recurrent state at all.
    pub fn is_used(&self) -> bool {
        !self.slots.is_empty()
    }

    /// The snapshot of the longest prefix of `tokens` whose length is `allowed`, and that length.
    pub fn resume(&mut self, tokens: &[u32], allowed: impl Fn(usize) -> bool) -> Option<(Slot, usize)> {
        let fits = |known: &Snapshot| tokens.starts_with(&known.tokens) && allowed(known.tokens.len());
        let fitting = self.snapshots.iter().enumerate().filter(|(_, known)| fits(known));
        let (index, _) = fitting.max_by_key(|(_, known)| known.tokens.len())?;
        let snapshot = self.snapshots.remove(index)?;
        let found = (snapshot.slot.clone(), snapshot.tokens.len());
        self.snapshots.push_back(snapshot);
        Some(found)
    }

    /// A slot to write: `current` if nobody shares it, or else a free one, for which a snapshot is given up.
    pub fn writable(&mut self, current: Option<&Slot>) -> Option<Slot> {
        let others = |slot: &Slot| Arc::strong_count(slot) - 1 - usize::from(current == Some(slot));
        if let Some(slot) = current.into_iter().chain(&self.slots).find(|slot| others(slot) == 0) {
            return Some(slot.clone());
        }
        // Giving up a snapshot that a sequence is about to read would free nothing.
        let oldest = self.snapshots.iter().position(|known| others(&known.slot) == 1)?;
        self.snapshots.remove(oldest).map(|known| known.slot)
    }

    /// Offers the state after `tokens`. It replaces those of its prefixes that are longer than `kept`, so
    /// that a long answer does not crowd out all other snapshots.
    pub fn publish(&mut self, tokens: &[u32], slot: Slot, kept: usize) {
        let is_replaced = |known: &[u32]| known == tokens || known.len() > kept && tokens.starts_with(known);
        self.snapshots.retain(|known| !is_replaced(&known.tokens));
        self.snapshots.push_back(Snapshot { tokens: tokens.to_vec(), slot });
    }

    /// Slots that are free, or would be without the snapshots.
    #[cfg(test)]
    pub fn available(&self) -> usize {
        let snapshots = |slot: &Slot| self.snapshots.iter().filter(|known| known.slot == *slot).count();
        self.slots.iter().filter(|&slot| Arc::strong_count(slot) == 1 + snapshots(slot)).count()
    }
}
