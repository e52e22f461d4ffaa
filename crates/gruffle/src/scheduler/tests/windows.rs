//! Pages of layers with a window. The fake back end checks each row that a span sees.

use gruffle_core::Limits;

use super::{LIMITS, Rig};
use crate::scheduler::cache::window_pages;

const WINDOW: usize = 256;
const LONG: Limits = Limits { sequences: 1, tokens: 256, context: 8192, pages: 512, ..LIMITS };

/// As many window pages as an engine gives these limits.
fn rig(limits: Limits, depth: usize, reuse: bool) -> Rig {
    let limits = Limits {
        window_pages: window_pages(&limits, WINDOW, limits.sequences * usize::from(reuse)),
        ..limits
    };
    Rig::with_window(limits, Some(WINDOW), depth, reuse)
}

fn text(runs: &[(u32, usize)]) -> Vec<u32> {
    runs.iter().flat_map(|&(token, length)| vec![token; length]).collect()
}

#[test]
fn a_small_pool_takes_the_same_steps_as_no_window() {
    for (sequences, reuse) in [(1, false), (1, true), (3, false), (3, true)] {
        let limits = Limits { sequences, ..LONG };
        let [with, without] = [rig(limits, 2, reuse), Rig::new(limits, 2, reuse)].map(|mut rig| {
            (1..5).for_each(|token| _ = rig.generate(&vec![token; 1001 * token as usize], 70));
            (rig.drain(), rig.take_shapes())
        });
        assert_eq!(with, without);
    }
}

#[test]
fn the_next_turn_starts_near_the_end_of_the_answer_or_if_that_was_edited_of_the_prompt() {
    for depth in [1, 2] {
        for (edited, expected) in [(false, 3456), (true, 1920)] {
            let (mut rig, mut chat) = (rig(LONG, depth, true), vec![3; 2000]);
            rig.generate(&chat, 1500);
            chat.extend(rig.drain());
            chat[2001] ^= u32::from(edited);
            chat.extend([4; 20]);
            assert_eq!(rig.start(&chat), expected);
        }
    }
}

#[test]
fn an_edit_starts_at_its_page_while_that_window_is_left_and_else_at_an_earlier_turn() {
    for (edit, expected) in [(3900, 3840), (2500, 960), (500, 0)] {
        let (mut rig, mut chat) = (rig(LONG, 2, true), vec![3; 4000]);
        rig.start(&chat[..1000]);
        rig.start(&chat);
        chat[edit] = 4;
        assert_eq!(rig.start(&chat), expected, "{edit}");
    }
}

#[test]
fn a_system_prompt_that_was_passed_long_ago_is_kept_once_two_prompts_part_after_it() {
    let mut rig = rig(LONG, 2, true);
    let starts = [2, 3, 4, 5, 6].map(|token| rig.start(&text(&[(1, 1000), (token, 3000)])));
    assert_eq!(starts, [0, 0, 960, 960, 960]);
}

#[test]
fn a_long_prompt_leaves_the_window_of_another_chat() {
    let mut rig = rig(LONG, 2, true);
    rig.start(&[1; 1000]);
    rig.start(&[2; 8000]);
    assert_eq!(rig.start(&[1; 1100]), 960);
}

#[test]
fn as_many_window_pages_as_others_lose_no_prefix() {
    let limits = Limits { context: 1280, pages: 20, window_pages: 20, ..LONG };
    let [with, without] = [Some(WINDOW), None].map(|window| {
        let mut rig = Rig::with_window(limits, window, 2, true);
        let prompts =
            (0..40).map(|turn| text(&[(turn % 5 / 2, 130 * (turn as usize % 7)), (2 + turn % 6, 300)]));
        prompts.map(|prompt| rig.start(&prompt)).collect::<Vec<_>>()
    });
    assert_eq!(with, without);
    assert!(with.iter().sum::<usize>() > 4000, "{with:?}");
}
