//! Snapshots of recurrent state. The fake back end checks that each span starts from its own sequence's state.

use gruffle_core::Limits;

use super::{LIMITS, Rig};

/// As many slots as an engine gives one sequence.
fn rig(depth: usize, reuse: bool) -> Rig {
    Rig::new(Limits { sequences: 1, slots: 4, tokens: 320, context: 640, ..LIMITS }, depth, reuse)
}

/// Where the computation of a prompt starts.
fn start(rig: &mut Rig, prompt: &[u32]) -> usize {
    rig.take_batches();
    rig.generate(prompt, 1);
    rig.drain();
    rig.take_shapes()[0][0].0
}

#[test]
fn a_prompt_pauses_at_its_last_full_page_only_if_prefixes_are_reused() {
    for (reuse, shapes) in [(true, vec![[(0, 128)], [(128, 22)]]), (false, vec![[(0, 150)]])] {
        let mut rig = rig(2, reuse);
        rig.generate(&[1; 150], 1);
        rig.drain();
        assert_eq!(rig.take_shapes(), shapes);
    }
}

#[test]
fn the_next_turn_starts_near_the_end_of_the_answer_or_if_that_was_edited_of_the_prompt() {
    for depth in [1, 2] {
        for (edited, expected) in [(false, 448), (true, 128)] {
            let (mut rig, mut chat) = (rig(depth, true), vec![3; 150]);
            rig.generate(&chat, 310);
            chat.extend(rig.drain());
            chat[400] ^= u32::from(edited);
            chat.extend([4; 20]);
            assert_eq!(start(&mut rig, &chat), expected);
        }
    }
}

#[test]
fn a_state_is_never_cut_back_to_a_shorter_prefix() {
    let edited = [vec![1; 127], vec![2], vec![1; 22]].concat();
    for (prompt, expected) in [(vec![1; 150], 128), (vec![1; 300], 128), (vec![1; 128], 0), (edited, 0)] {
        let mut rig = rig(2, true);
        start(&mut rig, &[1; 150]);
        assert_eq!(start(&mut rig, &prompt), expected);
    }
}

#[test]
fn the_snapshot_that_was_used_longest_ago_is_given_up() {
    let mut rig = rig(1, true);
    let starts = [1, 2, 3, 1, 4, 1, 2].map(|token| start(&mut rig, &[token; 70]));
    assert_eq!(starts, [0, 0, 0, 64, 0, 64, 0]);
}
