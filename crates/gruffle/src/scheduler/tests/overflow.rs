//! What it costs to find the sequence that overflows. `properties` checks that only that one fails.

use super::{LIMITS, Rig};

#[test]
fn each_suspect_repeats_its_last_page_alone_and_then_steps_are_shared_again() {
    let mut rig = Rig::new(LIMITS, 1, true);
    rig.generate(&[1; 70], 5);
    rig.generate(&[2; 10], 5);
    rig.scheduler.step().unwrap();
    rig.generate(&[3; 20], 5);
    rig.log.lock().unwrap().overflows = vec![vec![3; 15]];
    rig.take_batches();
    assert_eq!(rig.drain().len(), 8);
    let (shapes, failed) = (rig.take_shapes(), vec![(70, 1), (10, 1), (0, 20)]);
    assert_eq!(shapes[..5], [failed, vec![(64, 7)], vec![(0, 11)], vec![(0, 20)], vec![(71, 1), (11, 1)]]);
}

#[test]
fn a_step_that_was_queued_behind_an_overflow_is_computed_again() {
    let mut rig = Rig::new(LIMITS, 2, true);
    rig.log.lock().unwrap().overflows = vec![vec![1; 5]];
    rig.generate(&[1; 100], 1);
    rig.generate(&[2; 10], 2);
    assert_eq!(rig.drain().len(), 2);
    assert_eq!(rig.take_shapes(), [[(0, 100)], [(0, 10)], [(0, 10)], [(10, 1)]]);
}

#[test]
fn an_overflow_leaves_the_cache_as_it_was() {
    let mut rig = Rig::new(LIMITS, 2, true);
    rig.log.lock().unwrap().overflows = vec![vec![2; 80]];
    let starts = [(1, 90), (2, 90), (1, 90), (2, 70)].map(|(token, length)| rig.start(&vec![token; length]));
    assert_eq!(starts, [0, 0, 64, 0]);
}

#[test]
fn an_overflow_fails_a_prefill() {
    let mut rig = Rig::new(LIMITS, 2, true);
    rig.log.lock().unwrap().overflows = vec![vec![2; 5]];
    (1..3).for_each(|token| _ = rig.generate(&[token; 71], 1));
    assert!(rig.scheduler.prefill(70).is_err() && rig.scheduler.queue.sequences.is_empty());
}
