//! One program on several devices.
//!
//! A [`Placement`] gives each op a home, and so each device a [`Share`]. A step is then a relay: a device runs a
//! [`Leg`] of consecutive ops, and hands the values that others need on through host memory.

mod placement;
mod relay;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

pub use placement::{Placement, Spill, Streamed};
pub use relay::{Mail, Runner, Step};

use crate::{Backend, Limits, Program, Result, Value};

/// A device of a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Home {
    /// The CPU.
    Host,
    /// An index into [`Placement::gpu_layers`].
    Gpu(usize),
}

/// The two ways in which a step can deal with weights in host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Course {
    /// The host multiplies by them.
    Short,
    /// They are streamed through a GPU, which pays with enough tokens.
    Long,
}

impl Course {
    /// In the order of their numbers.
    pub const ALL: [Self; 2] = [Self::Short, Self::Long];
}

/// Ops that a device runs without a pause.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Leg {
    /// The numbers of their values.
    pub ops: Range<usize>,
    /// The values from other devices that it is the first to need on its own.
    pub receives: Vec<Value>,
    /// Those of its values that other devices need.
    pub sends: Vec<Value>,
}

impl Leg {
    /// All of a program.
    pub fn whole(program: &Program) -> Self {
        Self { ops: 0..program.ops().len(), ..Self::default() }
    }
}

/// What one device does of a program.
#[derive(Clone, Debug)]
pub struct Share {
    /// Its values have the numbers of the whole program's.
    pub program: Program,
    legs: [Vec<Leg>; 2],
}

impl Share {
    /// All of it, in one leg.
    pub fn whole(program: &Program) -> Self {
        Self { program: program.clone(), legs: [vec![Leg::whole(program)], vec![]] }
    }

    /// In their order. There is no long course if nothing is streamed.
    pub fn legs(&self, course: Course) -> &[Leg] {
        &self.legs[course as usize]
    }

    /// Those of both courses.
    pub fn all_legs(&self) -> impl Iterator<Item = &Leg> {
        self.legs.iter().flatten()
    }
}

/// The memory that a share takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes of weights.
    pub weights: usize,
    /// Of the KV cache and the recurrent states.
    pub cache: usize,
    /// Of activations and scratch memory.
    pub working: usize,
    /// Of what the driver takes, which is an estimate.
    pub driver: usize,
    /// Of host memory that a GPU needs besides, mostly for the weights that it streams.
    pub pinned: usize,
}

impl Usage {
    /// Bytes on the share's own device.
    pub fn total(&self) -> usize {
        [self.weights, self.cache, self.working, self.driver].into_iter().fold(0, usize::saturating_add)
    }
}

/// A back end that can run a part of a program.
pub trait Sharing: Backend {
    /// The most that [`Self::load_share`] would take. It takes none of it.
    fn usage(&self, share: &Share, limits: Limits) -> Result<Usage>;

    /// As [`Backend::load`].
    fn load_share(&self, share: &Share, limits: Limits) -> Result<Box<dyn Runner>>;
}

/// A leg, as the relay sees it.
#[derive(Clone, Debug)]
struct Hop {
    home: Home,
    leg: usize,
    /// The values that no later leg receives.
    spent: Vec<Value>,
}

/// A program, shared out.
#[derive(Clone, Debug)]
pub struct Split {
    program: Program,
    shares: BTreeMap<Home, Share>,
    hops: [Vec<Hop>; 2],
    long_from: usize,
}

impl Split {
    /// Shares the program out as the placement says.
    pub fn new(program: &Program, placement: &Placement) -> Self {
        let homes = Course::ALL.map(|course| placement.homes(program, course));
        let streams = homes[0] != homes[1];
        let routes = [route(program, &homes[0]), if streams { route(program, &homes[1]) } else { vec![] }];
        let share = |home: Home| {
            let own = |route: &Vec<(Home, Leg)>| {
                route.iter().filter(|(its, _)| *its == home).map(|(_, leg)| leg.clone()).collect()
            };
            let program = program.keeping(|value| homes.iter().any(|homes| homes[value.0] == home));
            (home, Share { program, legs: routes.each_ref().map(own) })
        };
        let used: HashSet<Home> = homes.iter().flatten().copied().collect();
        Self {
            program: program.clone(),
            shares: used.into_iter().map(share).collect(),
            hops: routes.each_ref().map(|route| hops(route)),
            long_from: if streams { placement.long_from } else { usize::MAX },
        }
    }

    /// The devices that have work, the host first.
    pub fn shares(&self) -> &BTreeMap<Home, Share> {
        &self.shares
    }
}

/// All legs of a course, in their order.
fn route(program: &Program, homes: &[Home]) -> Vec<(Home, Leg)> {
    let (mut legs, mut received) = (Vec::<(Home, Leg)>::new(), HashSet::new());
    for (value, op) in program.ops() {
        let home = homes[value.0];
        if legs.last().is_none_or(|(last, _)| *last != home) {
            legs.push((home, Leg { ops: value.0..value.0, ..Leg::default() }));
        }
        let current = legs.len() - 1;
        legs[current].1.ops.end += 1;
        for input in op.inputs() {
            if homes[input.0] != home && received.insert((home, input)) {
                legs[current].1.receives.push(input);
                let maker = legs.partition_point(|(_, leg)| leg.ops.end <= input.0);
                let sends = &mut legs[maker].1.sends;
                sends.extend((!sends.contains(&input)).then_some(input));
            }
        }
    }
    legs
}

fn hops(route: &[(Home, Leg)]) -> Vec<Hop> {
    let receivers = route.iter().enumerate();
    let last_receiver: HashMap<Value, usize> =
        receivers.flat_map(|(index, (_, leg))| leg.receives.iter().map(move |&x| (x, index))).collect();
    let hop = |(index, (home, leg)): (usize, &(Home, Leg))| Hop {
        home: *home,
        leg: route[..index].iter().filter(|(earlier, _)| earlier == home).count(),
        spent: leg.receives.iter().copied().filter(|x| last_receiver[x] == index).collect(),
    };
    route.iter().enumerate().map(hop).collect()
}
