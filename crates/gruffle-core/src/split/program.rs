//! Cutting a program into partitions and segments.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::partition::{Partition, Segment};
use super::placement::{DeviceId, OffloadMode, Placement};
use crate::program::{Program, Value};

/// A program that has been cut into a partition for each device.
#[derive(Clone, Debug)]
pub struct SplitProgram {
    pub(super) whole: Program,
    partitions: BTreeMap<DeviceId, Partition>,
    /// For each [`OffloadMode`], the segments of all devices in the order in which they run.
    pub(super) orders: [Vec<SegmentRef>; 2],
    /// Steps with at least this many tokens stream the offloaded weights.
    pub(super) stream_from: usize,
}

/// Names a segment of some partition.
#[derive(Clone, Debug)]
pub(super) struct SegmentRef {
    pub device: DeviceId,
    /// The segment's index among its device's.
    pub index: usize,
    /// The values that this segment is the last to receive.
    pub spent: Vec<Value>,
}

impl SplitProgram {
    /// Cuts a program as the placement says.
    pub fn new(program: &Program, placement: &Placement) -> Self {
        let devices = OffloadMode::ALL.map(|mode| placement.devices(program, mode));
        let streams = devices[0] != devices[1];
        let cuts = [cut(program, &devices[0]), if streams { cut(program, &devices[1]) } else { vec![] }];
        let partition = |device: DeviceId| {
            let own = |all: &Vec<(DeviceId, Segment)>| {
                all.iter().filter(|(owner, _)| *owner == device).map(|(_, segment)| segment.clone()).collect()
            };
            let program = program.keeping(|value| devices.iter().any(|of_op| of_op[value.0] == device));
            let expert_cache = placement.expert_cache;
            (device, Partition { program, segments: cuts.each_ref().map(own), expert_cache })
        };
        let used: HashSet<DeviceId> = devices.iter().flatten().copied().collect();
        Self {
            whole: program.clone(),
            partitions: used.into_iter().map(partition).collect(),
            orders: cuts.each_ref().map(|segments| order(segments)),
            stream_from: if streams { placement.stream_from } else { usize::MAX },
        }
    }

    /// The partitions of the devices that have work, the host's first.
    pub fn partitions(&self) -> &BTreeMap<DeviceId, Partition> {
        &self.partitions
    }
}

/// Cuts a program wherever the device changes from one op to the next, and finds the values that cross.
fn cut(program: &Program, devices: &[DeviceId]) -> Vec<(DeviceId, Segment)> {
    let mut segments: Vec<(DeviceId, Segment)> = Vec::new();
    let mut received = HashSet::new();
    for (value, op) in program.ops() {
        let device = devices[value.0];
        if segments.last().is_none_or(|(last, _)| *last != device) {
            segments.push((device, Segment { ops: value.0..value.0, ..Segment::default() }));
        }
        let current = segments.len() - 1;
        segments[current].1.ops.end += 1;
        for input in op.inputs() {
            if devices[input.0] != device && received.insert((device, input)) {
                segments[current].1.receives.push(input);
                let producer = segments.partition_point(|(_, segment)| segment.ops.end <= input.0);
                let sends = &mut segments[producer].1.sends;
                if !sends.contains(&input) {
                    sends.push(input);
                }
            }
        }
    }
    segments
}

fn order(segments: &[(DeviceId, Segment)]) -> Vec<SegmentRef> {
    let mut last_receiver = HashMap::new();
    for (position, (_, segment)) in segments.iter().enumerate() {
        last_receiver.extend(segment.receives.iter().map(|&value| (value, position)));
    }
    let refer = |(position, (device, segment)): (usize, &(DeviceId, Segment))| SegmentRef {
        device: *device,
        index: segments[..position].iter().filter(|(earlier, _)| earlier == device).count(),
        spent: segment.receives.iter().copied().filter(|value| last_receiver[value] == position).collect(),
    };
    segments.iter().enumerate().map(refer).collect()
}
