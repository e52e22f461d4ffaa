//! How many window pages and slots of state the scheduler asks for.

use gruffle_core::{Limits, Program};

/// Sets the limits that depend on the kinds of layer in a program.
pub fn size_pools(limits: Limits, program: &Program, reuse_prefixes: bool) -> Limits {
    let slots = if reuse_prefixes { limits.slots } else { limits.sequences };
    Limits {
        window_pages: program.window().map_or(0, |_| limits.pages),
        slots: if program.states().is_empty() { 0 } else { slots },
        ..limits
    }
}
