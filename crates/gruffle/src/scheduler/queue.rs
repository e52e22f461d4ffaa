//! Which sequences run and which wait: first come, first served, with pre-emption of the youngest by recomputation.

use super::event::RequestId;
use super::pools::Pools;
use super::sequence::Sequence;

pub struct Queue {
    /// The open sequences, the oldest first.
    pub sequences: Vec<Sequence>,
    /// How many of the first sequences hold pages. The rest wait.
    pub running: usize,
    pub pools: Pools,
    max_running: usize,
}

impl Queue {
    pub fn new(pools: Pools, max_running: usize) -> Self {
        Self { sequences: Vec::new(), running: 0, pools, max_running }
    }

    /// A sequence's index, unless it has ended.
    pub fn find(&self, id: RequestId) -> Option<usize> {
        self.sequences.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    /// Forgets a sequence, if it is still there, and takes back what it holds.
    pub fn remove(&mut self, id: RequestId) {
        if let Some(index) = self.find(id) {
            self.pools.release(&mut self.sequences.remove(index));
            self.running -= usize::from(index < self.running);
        }
    }

    /// Starts the oldest waiting sequence. Returns false if there is none, or no room for all its known tokens.
    pub fn admit(&mut self) -> bool {
        let next = self.sequences.get_mut(self.running).filter(|_| self.running < self.max_running);
        let admitted = next.is_some_and(|sequence| self.pools.open(sequence));
        self.running += usize::from(admitted);
        admitted
    }

    /// Gives each running sequence the pages for its inputs. Returns false if that pre-empted any.
    pub fn grow_tables(&mut self) -> bool {
        self.sequences[..self.running].iter_mut().for_each(|sequence| self.pools.slide(sequence));
        let running_before = self.running;
        let mut index = 0;
        while let Some(sequence) = self.sequences[..self.running].get_mut(index) {
            if sequence.must_restart() {
                self.restart(index);
            } else if self.pools.grow(sequence) {
                index += 1;
            } else {
                self.preempt_youngest();
            }
        }
        self.running == running_before
    }

    /// Has the youngest running sequence give up its pages and wait, to be computed again later.
    pub fn preempt_youngest(&mut self) {
        self.running -= 1;
        self.pools.release(&mut self.sequences[self.running]);
    }

    /// Starts a running sequence again, with LongRoPE's long factors. The pages that it shared no longer serve it,
    /// so younger sequences may have to make room, and at worst it waits itself.
    fn restart(&mut self, index: usize) {
        self.pools.release(&mut self.sequences[index]);
        while index < self.running && !self.pools.open(&mut self.sequences[index]) {
            self.preempt_youngest();
        }
    }
}
