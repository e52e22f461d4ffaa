//! LongRoPE's two sets of factors. The fake back end checks that a span reads only pages of its own kind.

use super::{LIMITS, Rig, fake};

fn rig(depth: usize) -> Rig {
    Rig::with_program(LIMITS, fake::program(None, false, Some(130)), depth, true)
}

/// The position, the length and the kind of each span of each step since the last call.
fn take_spans(rig: &Rig) -> Vec<Vec<(usize, usize, bool)>> {
    let batches = rig.take_batches().into_iter();
    batches
        .map(|batch| batch.spans.iter().map(|it| (it.position, it.tokens.len(), it.long_rope)).collect())
        .collect()
}

#[test]
fn a_long_prompt_is_long_from_its_first_chunk_and_shares_steps_with_a_short_one() {
    let mut rig = rig(1);
    rig.generate(&[1; 10], 2);
    rig.generate(&[2; 131], 1);
    rig.drain();
    assert_eq!(take_spans(&rig), [[(0, 10, false), (0, 90, true)], [(10, 1, false), (90, 41, true)]]);
}

#[test]
fn a_sequence_that_grows_past_the_original_context_is_computed_again() {
    for depth in [1, 2] {
        let mut rig = rig(depth);
        rig.generate(&[1; 129], 4);
        rig.drain();
        let short = [(0, 100, false), (100, 29, false), (129, 1, false)];
        let long = [(0, 100, true), (100, 31, true), (131, 1, true)];
        assert_eq!(take_spans(&rig).concat(), [short, long].concat());
    }
}

#[test]
fn short_and_long_sequences_each_reuse_only_their_own_kind() {
    let mut rig = rig(2);
    assert_eq!([130, 131, 100, 200].map(|length| rig.start(&vec![1; length])), [0, 0, 64, 128]);
}
