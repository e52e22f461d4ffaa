//! The stages of each leg of a share.

use std::collections::BTreeMap;
use std::ops::Range;

use gruffle_core::Value;
use gruffle_core::split::{OffloadMode, Partition, Segment};

use super::{Stage, merge};

/// A leg, with the stages that it runs.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub stages: Range<usize>,
    pub receives: Vec<Value>,
    pub sends: Vec<Value>,
}

/// Lines up stages, each of which comes with the op that it ends in. Projections are joined within legs alone.
pub fn cut(share: &Partition, owned: Vec<(Value, Stage)>, fusion: bool) -> (Vec<Stage>, [Vec<Stretch>; 2]) {
    let mut stages_before: BTreeMap<usize, usize> =
        share.all_segments().flat_map(|leg| [(leg.ops.start, 0), (leg.ops.end, 0)]).collect();
    let (mut stages, mut owned) = (Vec::new(), owned.into_iter().peekable());
    for (&bound, count) in &mut stages_before {
        let next = || owned.next_if(|(value, _)| value.0 < bound).map(|(_, stage)| stage);
        let run = Vec::from_iter(std::iter::from_fn(next));
        stages.extend(if fusion { merge::projections(&share.program, run) } else { run });
        *count = stages.len();
    }
    let stretch = |Segment { ops, receives, sends }: &Segment| Stretch {
        stages: stages_before[&ops.start]..stages_before[&ops.end],
        receives: receives.clone(),
        sends: sends.clone(),
    };
    (stages, OffloadMode::ALL.map(|course| share.segments(course).iter().map(stretch).collect()))
}
