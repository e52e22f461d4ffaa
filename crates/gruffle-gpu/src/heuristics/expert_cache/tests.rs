//! The policy on made-up routings.

use std::collections::HashSet;

use gruffle_core::Experts;
use proptest::prelude::*;

use super::*;

const EXPERTS: usize = 32;
const COSTS: ExpertCosts = ExpertCosts { upload: 40.0, read: 20.0, multiply: 5.0, return_row: 0.1 };

/// Four mixtures in two pools, which are full.
fn directory(slots: usize) -> Directory {
    let experts = Experts { count: EXPERTS, chosen: 2 };
    let shape = |index: usize| MixtureShape { pool: index / 2, experts, expert_bytes: 10, costs: COSTS };
    let mut directory = Directory::new((0..4).map(shape).collect(), EXPERTS);
    directory.commit(&directory.first_admissions(&[slots; 2]));
    directory
}

fn held(directory: &Directory, mixture: usize) -> Vec<usize> {
    (0..EXPERTS).filter(|expert| directory.table()[mixture * EXPERTS + expert] > 0).collect()
}

/// Runs steps of one token, and returns how many experts were uploaded.
fn decode(directory: &mut Directory, steps: usize, route: impl Fn(usize, usize) -> [usize; 2]) -> usize {
    let step = |step| {
        for mixture in 0..4 {
            let mut counts = [0; EXPERTS];
            route(step, mixture).into_iter().for_each(|expert| counts[expert] += 1);
            directory.count(mixture, &counts);
        }
        let admissions = directory.replace(30);
        directory.commit(&admissions);
        admissions.len()
    };
    (0..steps).map(step).inspect(|&uploads| assert!(uploads <= 3)).sum()
}

#[test]
fn slots_follow_the_experts_in_use_whatever_their_layer() {
    let mut directory = directory(8);
    assert_eq!(held(&directory, 2), [0, 1, 2, 3]);
    let route = |step: usize, mixture| if mixture % 2 == 0 { [20, 21] } else { [10 + step % 5, 30] };
    assert_eq!(decode(&mut directory, 100, route), 16);
    assert_eq!([held(&directory, 0), held(&directory, 1)], [vec![20, 21], vec![10, 11, 12, 13, 14, 30]]);
    decode(&mut directory, 400, |_, _| [5, 6]);
    assert!((0..4).all(|mixture| held(&directory, mixture).starts_with(&[5, 6])));
}

#[test]
fn experts_that_take_turns_replace_none() {
    assert_eq!(decode(&mut directory(24), 300, |step, _| [2 * step % EXPERTS, (2 * step + 1) % EXPERTS]), 0);
}

#[test]
fn a_long_step_uploads_only_missing_experts_that_it_uses_and_leaves_the_least_used_to_the_cpu() {
    let mut directory = directory(16);
    let mut counts = [0; EXPERTS];
    counts[6..14].copy_from_slice(&[9, 9, 1, 40, 2, 30, 20, 1]);
    let (admissions, hits) = directory.admit_used(0, &counts);
    assert_eq!(Vec::from_iter(admissions.iter().map(|it| it.expert)), [9, 11, 12]);
    assert_eq!((hits.hits, hits.misses), (18, 94));
}

#[test]
fn a_longer_step_prefetches_none_then_a_third_then_all_of_the_missing_experts() {
    assert_eq!([32, 64, 4096].map(|tokens| directory(40).prefetch(2, tokens).len()), [0, 4, 12]);
}

#[test]
fn pools_hold_equal_shares_and_a_whole_mixture_if_they_can() {
    let demand =
        |bytes, experts| PoolDemand { matrix_bytes: vec![bytes, bytes], experts, largest_mixture: 10 };
    let demands = [demand(1, 100), demand(2, 20)];
    let slots = [0, 28, 100, 140, 9999].map(|bytes| pool_slots(&demands, bytes));
    assert_eq!(slots, [[0, 0], [10, 2], [30, 10], [50, 10], [100, 20]]);
}

proptest! {
    #[test]
    fn no_slot_is_lost_or_shared_and_a_running_mixture_keeps_its_own(
        slots in 0..64_usize,
        steps in prop::collection::vec((any::<bool>(), prop::array::uniform32(0..40_u32)), 1..12),
    ) {
        let mut directory = directory(slots);
        for (is_long, counts) in steps {
            for mixture in 0..4 {
                if !is_long {
                    directory.count(mixture, &counts);
                    continue;
                }
                let before = held(&directory, mixture);
                directory.admit_used(mixture, &counts);
                let after = held(&directory, mixture);
                prop_assert!(before.iter().all(|expert| after.contains(expert)));
                if mixture < 3 {
                    directory.prefetch(mixture + 1, 2000);
                    prop_assert_eq!(after, held(&directory, mixture));
                }
            }
            let admissions = directory.replace(50);
            directory.commit(&admissions);
            for pool in 0..2 {
                let rows = directory.table().chunks(EXPERTS).skip(2 * pool).take(2);
                let taken = Vec::from_iter(rows.flatten().copied().filter(|&slot| slot > 0));
                prop_assert_eq!(taken.len(), slots);
                prop_assert_eq!(HashSet::<u32>::from_iter(taken), HashSet::from_iter(1..=slots as u32));
            }
        }
    }
}
