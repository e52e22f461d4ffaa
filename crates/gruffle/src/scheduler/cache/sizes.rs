//! How many window pages and slots of state the scheduler asks for.

use gruffle_core::{Limits, PAGE_TOKENS, Program};

use super::windows::reach;

/// The memory that snapshots may take, beyond the states of running sequences.
const SNAPSHOT_BYTES: usize = 2 << 30;

/// Sets the limits that depend on the kinds of layer in a program, with room for the landmarks of so many `chats`.
pub fn size_pools(limits: Limits, program: &Program, chats: usize) -> Limits {
    let state_bytes = program.states().iter().sum::<usize>() * size_of::<f32>();
    Limits {
        window_pages: program.window().map_or(0, |window| window_pages(&limits, window, chats)),
        slots: if state_bytes == 0 { 0 } else { slots(limits.sequences, state_bytes, chats) },
        ..limits
    }
}

/// The number of window pages with which no sequence waits for its window, and each chat can leave one cached. One
/// more window is for a shared system prompt.
pub fn window_pages(limits: &Limits, window: usize, chats: usize) -> usize {
    let reach = reach(window).min(limits.pages);
    let running = limits.sequences * (reach + 1) + limits.tokens.div_ceil(PAGE_TOKENS);
    let kept = if chats > 0 { (chats + 1) * reach } else { 0 };
    limits.pages.min(running + kept)
}

/// The number of slots for running sequences and for snapshots. Snapshots also fill the slots of sequences that are
/// not running.
pub fn slots(sequences: usize, state_bytes: usize, chats: usize) -> usize {
    // A chat leaves snapshots of its prompt and its answer, and one more lets a snapshot be replaced.
    let needed = |chats: usize| 2 * chats + 1;
    // Two more are for a system prompt, and for the start of a round of tool calls.
    sequences + if chats > 0 { (SNAPSHOT_BYTES / state_bytes).clamp(needed(1), needed(chats) + 2) } else { 0 }
}
