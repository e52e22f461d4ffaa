//! All that a running sequence holds on the device: pages of full attention, pages of sliding windows, and a slot
//! of recurrent state.

use std::mem;

use gruffle_core::{Limits, PAGE_TOKENS};

use super::cache::{PagePool, Prefix, Slot, StatePool, WindowPool, reach};
use super::sequence::Sequence;

pub struct Pools {
    pub pages: PagePool,
    pub windows: Option<WindowPool>,
    pub states: StatePool,
}

impl Pools {
    pub fn new(limits: &Limits, window: Option<usize>) -> Self {
        let longest = limits.context.div_ceil(PAGE_TOKENS);
        let in_window = window.map_or(0, |window| longest.min(reach(window) + 1));
        assert!(
            limits.pages >= longest && limits.window_pages >= in_window,
            "the oldest sequence must always fit"
        );
        assert!(limits.slots == 0 || limits.slots >= limits.sequences, "each running sequence needs a slot");
        Self {
            pages: PagePool::new(limits.pages),
            windows: window.map(|window| WindowPool::new(limits.window_pages, window)),
            states: StatePool::new(limits.slots),
        }
    }

    /// Starts a sequence after the longest cached prefix that every kind of layer holds. Returns false if there is
    /// no room.
    pub fn open(&mut self, sequence: &mut Sequence) -> bool {
        let Self { pages, windows, states } = self;
        sequence.long_rope = sequence.is_long();
        let root = sequence.root();
        let cached = root.as_ref().map_or(Vec::new(), |root| pages.cached(root, sequence.reusable()));
        let has_window = |count: usize| windows.as_ref().is_none_or(|pool| pool.can_follow(&cached[..count]));
        let (state, count) = if states.is_used() {
            states.resume(&cached, has_window).map_or((None, 0), |(slot, count)| (Some(slot), count))
        } else {
            (None, (1..=cached.len()).rfind(|&count| has_window(count)).unwrap_or(0))
        };
        let shared = &cached[..count];
        let reused = count * PAGE_TOKENS;
        if windows.as_ref().is_some_and(|pool| !pool.has_room_after(shared)) {
            return false;
        }
        let Some(table) =
            pages.open(&root.unwrap_or_default(), &sequence.tokens[..reused], sequence.inputs())
        else {
            return false;
        };
        if let Some(pool) = windows {
            // The first landmark is where this prompt parts from a cached one, as after a shared system prompt,
            // since a third is likely to part there too.
            sequence.window = pool.open(shared, vec![cached.len(), sequence.last_prompt_page()]);
        }
        sequence.table = table;
        sequence.state = state;
        sequence.submitted = reused;
        sequence.reused.get_or_insert(reused);
        if sequence.salt.is_some() && self.states.is_used() {
            sequence.plan_snapshots();
        }
        assert!(self.grow(sequence), "both pools had room");
        true
    }

    /// Takes back the pages that have left a sequence's window.
    pub fn slide(&mut self, sequence: &mut Sequence) {
        if let Some(pool) = &mut self.windows {
            pool.slide(&mut sequence.window, sequence.submitted, sequence.salt.is_some());
        }
    }

    /// Gives a sequence pages for all its inputs, and window pages for the next one. Returns false if either pool
    /// runs out.
    pub fn grow(&mut self, sequence: &mut Sequence) -> bool {
        let inputs = sequence.inputs();
        let evicted = |prefix: Prefix| {
            self.windows.iter_mut().for_each(|pool| pool.forget(prefix));
            self.states.forget(prefix);
        };
        self.pages.grow(&mut sequence.table, inputs, evicted)
            && self.extend_window(sequence, inputs.min(sequence.submitted + 1))
    }

    /// The furthest position at which a sequence's next span can end, given the window pages that are left.
    pub fn furthest(&self, sequence: &Sequence) -> usize {
        self.windows.as_ref().map_or(usize::MAX, |pool| pool.furthest(&sequence.window))
    }

    /// Gives a sequence window pages up to `end`. Returns false if that is beyond the [furthest](Self::furthest).
    pub fn extend_window(&mut self, sequence: &mut Sequence, end: usize) -> bool {
        self.windows.as_mut().is_none_or(|pool| pool.grow(&mut sequence.window, end))
    }

    /// Enters a collected span in the prefix cache, with the recurrent state at its end if that is kept.
    pub fn publish(&mut self, sequence: &mut Sequence, end: usize, snapshot: Option<Slot>) {
        let Some(root) = sequence.root() else { return };
        self.pages.publish(&mut sequence.table, &root, &sequence.tokens[..end]);
        if let Some(pool) = &mut self.windows {
            pool.publish(&mut sequence.window, sequence.table.prefixes());
        }
        // A sequence that was pre-empted while its step ran has no prefixes left.
        if let Some((slot, kept)) = snapshot.zip(sequence.first_snapshot)
            && let Some(prefixes) = sequence.table.prefixes().get(..end / PAGE_TOKENS)
        {
            self.states.publish(prefixes, slot, kept / PAGE_TOKENS);
        }
    }

    /// Takes back all that a sequence holds.
    pub fn release(&mut self, sequence: &mut Sequence) {
        if let Some(pool) = &mut self.windows {
            pool.release(mem::take(&mut sequence.window), sequence.table.prefixes());
        }
        self.pages.release(mem::take(&mut sequence.table));
        sequence.state = None;
    }
}
