//! The search for the fastest placement that fits the GPUs.

use std::collections::BTreeMap;

use gruffle_core::split::{Home, Placement, Share, Sharing, Spill, Split, Streamed, Usage};
use gruffle_core::{Limits, Program};

use super::report::REMEDIES;
use super::{Bytes, Machine, MemoryPlan};
use crate::{Device, Error, Options, Result};

/// The weights that a CPU thread multiplies by in a second, in steps that are nearly long enough to stream. It is
/// not measured at load, since then one seed could give different texts.
const THREAD_PRODUCTS: f64 = 30e9;

/// The first index below `count` from which on `holds` does, or else `count`.
pub fn first(count: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(low)
}

pub struct Fit<'a> {
    machine: &'a Machine,
    program: &'a Program,
    options: &'a Options,
    spills: Vec<Spill>,
    shares: Option<Vec<f64>>,
}

impl<'a> Fit<'a> {
    pub fn new(machine: &'a Machine, program: &'a Program, options: &'a Options) -> Result<Self> {
        let (spills, shares) = (options.wishes.spills(program), options.wishes.shares(machine.cards.len())?);
        Ok(Self { machine, program, options, spills, shares })
    }

    /// Defaults that only serve throughput give way before any weight leaves the GPUs. The context never does.
    pub fn plan(&self, trained: usize) -> Result<MemoryPlan> {
        let limits = |options: &Options| options.limits_for(self.program, trained, Device::Auto);
        let fewer = self.options.with_fewer_sequences(trained);
        let shorter = fewer[fewer.len() - 1].with_shorter_steps();
        for options in fewer.iter().chain(&shorter[1..]) {
            let limits = limits(options)?;
            if let Some(placement) = self.place(self.spills[0], limits)? {
                return self.complete(placement, limits);
            }
        }
        // Long steps are what makes streaming pay, so they give way only to keep attention on the GPUs.
        let streamable = self.spills.partition_point(|spill| spill.layers == 0);
        let shortest = &shorter[shorter.len() - 1];
        let attempts = shorter.iter().map(|options| (options, &self.spills[1..streamable]));
        for (options, spills) in attempts.chain([(shortest, &self.spills[streamable..])]) {
            let limits = limits(options)?;
            let least = first(spills.len(), |index| Ok(self.place(spills[index], limits)?.is_some()))?;
            if let Some(placement) = spills.get(least).map_or(Ok(None), |&spill| self.place(spill, limits))? {
                return self.complete(placement, limits);
            }
        }
        Err(self.refusal(limits(shortest)?)?)
    }

    /// Deals out the layers: as the tensor split says, by room if several GPUs were named, or else to as few as do.
    fn place(&self, spill: Spill, limits: Limits) -> Result<Option<Placement>> {
        let gpus = self.machine.cards.len();
        if self.shares.is_some() || self.options.devices.len() > 1 || gpus == 1 {
            let placement = self.in_proportion(spill, limits);
            if self.too_full(&placement, limits, 0..gpus)?.is_none() {
                return Ok(Some(placement));
            }
            if self.shares.is_some() || gpus == 1 {
                return Ok(None);
            }
        }
        let (mut counts, mut left) = (Vec::new(), self.program.layers() - spill.layers);
        for gpu in 0..gpus - 1 {
            let with = |count: usize| {
                let mut counts = [&counts[..], &[count, left - count]].concat();
                counts.resize(gpus, 0);
                self.placement(spill, counts, limits)
            };
            let count = first(left, |fewer| Ok(self.too_full(&with(fewer + 1), limits, [gpu])?.is_some()))?;
            counts.push(count);
            left -= count;
        }
        counts.push(left);
        let placement = self.placement(spill, counts, limits);
        Ok(self.too_full(&placement, limits, 0..gpus)?.is_none().then_some(placement))
    }

    fn in_proportion(&self, spill: Spill, limits: Limits) -> Placement {
        // A GPU without room must not leave the sum at zero.
        let rooms = || self.machine.cards.iter().map(|card| card.room.max(1) as f64).collect();
        let shares = self.shares.clone().unwrap_or_else(rooms);
        let layers = (self.program.layers() - spill.layers) as f64;
        let before =
            |gpu| (layers * (shares[..gpu].iter().sum::<f64>() / shares.iter().sum::<f64>())).round();
        self.placement(
            spill,
            (0..shares.len()).map(|gpu| (before(gpu + 1) - before(gpu)) as usize).collect(),
            limits,
        )
    }

    /// It streams if a step can be long enough for that to pay.
    fn placement(&self, spill: Spill, gpu_layers: Vec<usize>, limits: Limits) -> Placement {
        let all = Placement { spill, gpu_layers, streamed: self.program.layers(), long_from: 0 };
        let Streamed { bytes, products } = all.streamed(self.program);
        let token_seconds = products as f64 / (THREAD_PRODUCTS * self.machine.cpu.threads() as f64);
        // The first layers spill first.
        let bus_rate =
            self.machine.cards[all.gpu_layers.iter().position(|&count| count > 0).unwrap_or(0)].bus_rate;
        let long_from = ((bytes as f64 / bus_rate / token_seconds).ceil() as usize).max(2);
        let pays = bytes > 0 && long_from <= limits.tokens && !self.options.wishes.no_streaming;
        if pays { Placement { long_from, ..all } } else { Placement { streamed: 0, ..all } }
    }

    fn usage(&self, home: Home, share: &Share, limits: Limits) -> Result<Usage> {
        Ok(match home {
            Home::Host => self.machine.cpu.usage(share, limits)?,
            Home::Gpu(gpu) => {
                gruffle_gpu::usage(share, &limits, self.options.fusion, &self.machine.cards[gpu].target)?
            }
        })
    }

    /// The first of these GPUs that lacks the room for its share.
    fn too_full(
        &self,
        placement: &Placement,
        limits: Limits,
        gpus: impl IntoIterator<Item = usize>,
    ) -> Result<Option<usize>> {
        let split = Split::new(self.program, placement);
        for gpu in gpus {
            let Some(share) = split.shares().get(&Home::Gpu(gpu)) else { continue };
            if self.usage(Home::Gpu(gpu), share, limits)?.total() > self.machine.cards[gpu].room {
                return Ok(Some(gpu));
            }
        }
        Ok(None)
    }

    /// A streamed matrix is in host memory twice, so only as many layers stream as leave the host from swapping.
    fn complete(&self, placement: Placement, limits: Limits) -> Result<MemoryPlan> {
        let plan = self.measure(placement.clone(), limits)?;
        if !plan.swaps() {
            return Ok(plan);
        }
        let streaming = |streamed| self.measure(Placement { streamed, ..placement.clone() }, limits);
        streaming(first(placement.streamed, |fewer| Ok(streaming(fewer + 1)?.swaps()))?)
    }

    fn measure(&self, placement: Placement, limits: Limits) -> Result<MemoryPlan> {
        let split = Split::new(self.program, &placement);
        let usages = split.shares().iter().map(|(&home, share)| Ok((home, self.usage(home, share, limits)?)));
        Ok(MemoryPlan {
            program: self.program.clone(),
            limits,
            usages: usages.collect::<Result<BTreeMap<_, _>>>()?,
            overflows: placement.spill != self.spills[0],
            placement: Some(placement),
            machine: self.machine.clone(),
        })
    }

    /// Tells of a GPU that is too small even with the most in host memory.
    fn refusal(&self, limits: Limits) -> Result<Error> {
        let placement = self.in_proportion(self.spills[self.spills.len() - 1], limits);
        let gpu = self.too_full(&placement, limits, 0..self.machine.cards.len())?.expect("nothing fits");
        let (plan, card, wishes) =
            (self.measure(placement, limits)?, &self.machine.cards[gpu], &self.options.wishes);
        let (needed, detail) = (Bytes(plan.usages[&Home::Gpu(gpu)].total()), plan.breakdown(Home::Gpu(gpu)));
        let overrides = [
            wishes.gpu_layers.map(|_| "drop -ngl"),
            wishes.tensor_split.as_ref().map(|_| "drop --tensor-split"),
            wishes.gpu_memory.map(|_| "raise --gpu-memory"),
        ];
        let advice: String = overrides.into_iter().flatten().flat_map(|advice| [advice, ", "]).collect();
        Ok(Error::OutOfMemory(format!(
            "the model needs at least {needed} on {} ({detail}), where there is room for {}: {advice}use \
             --device cpu, or {REMEDIES}",
            card.device,
            Bytes(card.room)
        )))
    }
}
