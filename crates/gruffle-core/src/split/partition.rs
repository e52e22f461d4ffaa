//! The part of a program that one device runs.

use std::ops::Range;

use super::expert_cache::ExpertCache;
use super::placement::OffloadMode;
use crate::program::{Program, Value};

/// Consecutive ops that a device runs without waiting for another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The indices of the segment's ops.
    pub ops: Range<usize>,
    /// The values from other devices that the segment needs, and that no earlier one on its device has received.
    pub receives: Vec<Value>,
    /// The segment's results that other devices need.
    pub sends: Vec<Value>,
}

impl Segment {
    /// The segment that holds all of a program.
    pub fn whole(program: &Program) -> Self {
        Self { ops: 0..program.ops().len(), ..Self::default() }
    }
}

/// One device's part of a program.
#[derive(Clone, Debug)]
pub struct Partition {
    /// The program with other devices' ops blanked out, so that values keep their indices.
    pub program: Program,
    /// The device's segments for each [`OffloadMode`].
    pub(super) segments: [Vec<Segment>; 2],
    /// The cache that stands in for some experts. Only a GPU that has the whole program can have one.
    pub expert_cache: Option<ExpertCache>,
}

impl Partition {
    /// The partition that holds all of a program, in one segment.
    pub fn whole(program: &Program) -> Self {
        Self {
            program: program.clone(),
            segments: [vec![Segment::whole(program)], vec![]],
            expert_cache: None,
        }
    }

    /// The partition that holds all of a program, with a cache for its experts.
    pub fn cached(program: &Program, cache: ExpertCache) -> Self {
        Self { expert_cache: Some(cache), ..Self::whole(program) }
    }

    /// The segments of one mode, in order. [`OffloadMode::Streamed`] has none if the placement streams nothing.
    pub fn segments(&self, mode: OffloadMode) -> &[Segment] {
        &self.segments[mode as usize]
    }

    /// The segments of both modes.
    pub fn all_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().flatten()
    }
}
