//! Snapshots of recurrent state. The fake back end checks that each span starts from its own sequence's state.

use gruffle_core::Limits;

use super::{LIMITS, Rig};
use crate::scheduler::cache::slots;

/// The fewest slots that an engine gives one sequence.
fn rig(depth: usize, reuse: bool) -> Rig {
    Rig::new(Limits { sequences: 1, slots: 4, tokens: 320, context: 640, ..LIMITS }, depth, reuse)
}

#[test]
fn a_prompt_pauses_near_its_end_only_if_prefixes_are_reused() {
    for (reuse, shapes) in [(true, vec![[(0, 128)], [(128, 42)]]), (false, vec![[(0, 170)]])] {
        let mut rig = rig(2, reuse);
        rig.generate(&[1; 170], 1);
        rig.drain();
        assert_eq!(rig.take_shapes(), shapes);
    }
}

#[test]
fn the_next_turn_starts_near_the_end_of_the_answer_or_if_that_was_edited_of_the_prompt() {
    for depth in [1, 2] {
        for (edit, expected) in [(470, 448), (440, 384), (300, 128)] {
            let (mut rig, mut chat) = (rig(depth, true), vec![3; 170]);
            rig.generate(&chat, 310);
            chat.extend(rig.drain());
            chat[edit] ^= 1;
            chat.extend([4; 20]);
            assert_eq!(rig.start(&chat), expected);
        }
    }
}

#[test]
fn a_state_is_never_cut_back_to_a_shorter_prefix() {
    let edited = [vec![1; 127], vec![2], vec![1; 22]].concat();
    for (prompt, expected) in [(vec![1; 170], 128), (vec![1; 300], 128), (vec![1; 128], 0), (edited, 0)] {
        let mut rig = rig(2, true);
        rig.start(&[1; 170]);
        assert_eq!(rig.start(&prompt), expected);
    }
}

#[test]
fn only_large_states_get_fewer_snapshots() {
    // That of Mamba-2 2.7B, and a convolution's.
    let [large, small] = [172 << 20, 1 << 20];
    assert_eq!([1, 8, 64].map(|sequences| slots(sequences, large, sequences)), [6, 19, 75]);
    assert_eq!([1, 8, 64].map(|sequences| slots(sequences, small, sequences)), [6, 27, 195]);
    assert_eq!([slots(64, 1 << 40, 64), slots(64, small, 0)], [67, 64]);
}

#[test]
fn snapshots_take_the_slots_of_sequences_that_are_not_running() {
    for depth in [1, 2] {
        let mut rig = Rig::new(Limits { sequences: 4, slots: 4, ..LIMITS }, depth, true);
        assert_eq!([1, 2, 3, 1, 2, 3].map(|token| rig.start(&[token; 100])), [0, 0, 0, 64, 64, 64]);
    }
}

#[test]
fn a_snapshot_that_the_step_reads_is_not_given_up_in_vain() {
    let mut rig = Rig::new(Limits { sequences: 2, slots: 2, ..LIMITS }, 1, true);
    rig.start(&[1; 100]);
    rig.generate(&[1; 100], 1);
    rig.generate(&[2; 10], 1);
    rig.drain();
    assert_eq!(rig.start(&[1; 100]), 64);
}

#[test]
fn the_snapshot_that_was_used_longest_ago_is_given_up() {
    let mut rig = rig(1, true);
    let starts = [1, 2, 3, 1, 4, 1, 2].map(|token| rig.start(&[token; 100]));
    assert_eq!(starts, [0, 0, 0, 64, 0, 64, 0]);
}

#[test]
fn a_prompt_that_was_cancelled_goes_on_where_it_stopped() {
    let mut rig = rig(1, true);
    let id = rig.generate(&[1; 600], 1);
    rig.scheduler.step().unwrap();
    rig.scheduler.cancel(id);
    assert_eq!(rig.start(&[1; 600]), 320);
}
