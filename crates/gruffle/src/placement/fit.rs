//! The search for the fastest placement that fits the GPUs.

use std::collections::BTreeMap;

use gruffle_core::split::{
    DeviceId, Offload, Partition, PartitionBackend, Placement, SplitProgram, StreamedWork, Usage,
};
use gruffle_core::{Limits, Program};

use super::beside::Beside;
use super::drafting::with_drafts;
use super::limits::{limits_for, with_fewer_sequences, with_shorter_steps};
use super::machine::Machine;
use super::offloads::allowed_offloads;
use super::plan::MemoryPlan;
use super::report::Bytes;
use super::shares::{LayerBytes, tensor_shares};
use crate::error::{Error, Result};
use crate::options::{Device, Options};

/// The weights that a CPU thread multiplies by in a second, in steps that are nearly long enough to stream. It is a
/// constant and not measured at load, since then one seed could give different texts.
const THREAD_PRODUCTS: f64 = 30e9;

/// A binary search for the first index below `count` from which on `holds` is true. Returns `count` if there is
/// none.
pub fn first(count: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(low)
}

/// One search for a placement, with the candidates that it tries.
#[derive(Clone)]
pub struct Fit<'a> {
    pub machine: &'a Machine,
    pub program: &'a Program,
    pub options: &'a Options,
    offloads: Vec<Offload>,
    pub shares: Option<Vec<f64>>,
    pub streams: bool,
    layer_bytes: LayerBytes,
    /// The limits from the defaults down to the fewest sequences.
    pub fewer: Vec<Limits>,
    /// The leanest of `fewer`, with ever shorter steps.
    pub shorter: Vec<Limits>,
}

impl<'a> Fit<'a> {
    pub fn new(
        machine: &'a Machine,
        program: &'a Program,
        options: &'a Options,
        trained: usize,
    ) -> Result<Self> {
        let limits = |all: &[Options]| {
            all.iter()
                .map(|options| Ok(with_drafts(limits_for(options, program, trained, Device::Auto)?, options)))
                .collect::<Result<_>>()
        };
        let overrides = &options.overrides;
        let fewer = with_fewer_sequences(options, trained);
        let mut offloads = allowed_offloads(overrides, program);
        // A split cannot run a drafting head.
        offloads.truncate(if program.head().is_some() { 1 } else { usize::MAX });
        Ok(Self {
            machine,
            program,
            options,
            offloads,
            shares: tensor_shares(overrides, machine.gpus.len())?,
            // Streaming would have a step's size decide which device multiplies, and in unified memory only doubles weights.
            streams: !overrides.no_streaming
                && !options.deterministic
                && !machine.gpus.iter().any(|gpu| gpu.is_unified),
            layer_bytes: LayerBytes::of(program),
            shorter: limits(&with_shorter_steps(&fewer[fewer.len() - 1]))?,
            fewer: limits(&fewer)?,
        })
    }

    pub fn plan(&self) -> Result<MemoryPlan> {
        let plan = match self.without_overflow()? {
            Some(plan) if self.offloads[0].experts == 0 => plan,
            asked_for => match self.with_expert_cache()?.or(asked_for) {
                Some(plan) => plan,
                None => self.with_overflow()?,
            },
        };
        // The room that streaming takes on the GPUs can hold weights that the host has none for.
        match plan.swaps() && plan.overflows && self.streams {
            true => Self { streams: false, ..self.clone() }.plan(),
            false => Ok(plan),
        }
    }

    /// Looks for a plan that has just what the options ask for, with all of any cache of experts that they name.
    pub fn as_asked(&self) -> Result<Option<MemoryPlan>> {
        match self.asks_for_a_cache() {
            true => Ok(self.with_expert_cache()?.filter(|plan| !plan.overflows)),
            false => self.without_overflow(),
        }
    }

    /// Looks for a plan that offloads only what the options ask for. Defaults that only serve throughput give way
    /// for that, but the context never does.
    fn without_overflow(&self) -> Result<Option<MemoryPlan>> {
        for &limits in self.fewer.iter().chain(&self.shorter[1..]) {
            if let Some(placement) = self.place(self.offloads[0], limits)? {
                return self.complete(placement, limits).map(Some);
            }
        }
        Ok(None)
    }

    /// Finds the smallest offload that fits. Long steps are what makes streaming pay, so they give way only to keep
    /// attention on the GPUs.
    fn with_overflow(&self) -> Result<MemoryPlan> {
        let shortest = self.shorter.len() - 1;
        let on_cpu = self.offloads.partition_point(|offload| offload.layers == 0);
        let steps = &self.shorter[if self.streams { 0 } else { shortest }..];
        let attempts = steps.iter().map(|&limits| (limits, &self.offloads[1..on_cpu]));
        for (limits, offloads) in attempts.chain([(self.shorter[shortest], &self.offloads[on_cpu..])]) {
            let least = first(offloads.len(), |index| Ok(self.place(offloads[index], limits)?.is_some()))?;
            if let Some(&offload) = offloads.get(least)
                && let Some(placement) = self.place(offload, limits)?
            {
                return self.complete(placement, limits);
            }
        }
        Err(self.refusal(self.shorter[shortest])?)
    }

    /// Deals out the layers: as the tensor split says, by room if several GPUs were named, or else to as few GPUs
    /// as will hold them. Returns `None` if they do not fit.
    fn place(&self, offload: Offload, limits: Limits) -> Result<Option<Placement>> {
        let gpus = self.machine.gpus.len();
        if self.shares.is_some() || self.options.devices.len() > 1 || gpus == 1 {
            let placement = self.in_proportion(offload, limits);
            if self.too_full(&placement, limits, 0..gpus)?.is_none() {
                return Ok(Some(placement));
            }
            if self.shares.is_some() || gpus == 1 {
                return Ok(None);
            }
        }
        let mut counts = Vec::new();
        let mut left = self.program.layers() - offload.layers;
        for gpu in 0..gpus - 1 {
            let with = |count: usize| {
                let mut counts = [&counts[..], &[count, left - count]].concat();
                counts.resize(gpus, 0);
                self.placement(offload, counts, limits)
            };
            let count = first(left, |fewer| Ok(self.too_full(&with(fewer + 1), limits, [gpu])?.is_some()))?;
            counts.push(count);
            left -= count;
        }
        counts.push(left);
        let placement = self.placement(offload, counts, limits);
        Ok(self.too_full(&placement, limits, 0..gpus)?.is_none().then_some(placement))
    }

    fn in_proportion(&self, offload: Offload, limits: Limits) -> Placement {
        // A GPU without room must not leave the sum at zero.
        let rooms = || self.machine.gpus.iter().map(|budget| budget.room.max(1) as f64).collect();
        let shares = self.shares.clone().unwrap_or_else(rooms);
        self.placement(offload, self.layer_bytes.deal(&shares, self.program, offload, limits), limits)
    }

    /// Completes a placement, which streams its offloaded weights if a step can be long enough for that to pay.
    fn placement(&self, offload: Offload, gpu_layers: Vec<usize>, limits: Limits) -> Placement {
        let has_share = |gpu: &usize| self.shares.as_ref().is_none_or(|shares| shares[*gpu] > 0.0);
        let roomiest =
            (0..gpu_layers.len()).rev().filter(has_share).max_by_key(|&gpu| self.machine.gpus[gpu].room);
        let all = Placement {
            offload,
            gpu_layers,
            logits_gpu: roomiest.unwrap_or(0),
            streamed: self.program.layers(),
            stream_from: 0,
            expert_cache: None,
        };
        let StreamedWork { bytes, products } = all.streamed_work(self.program);
        if bytes == 0 || !self.streams {
            return Placement { streamed: 0, ..all };
        }
        let token_seconds = products as f64 / (THREAD_PRODUCTS * self.machine.cpu.threads() as f64);
        // The first layers are offloaded first, so the first GPU with layers does the streaming.
        let bus_rate =
            self.machine.gpus[all.gpu_layers.iter().position(|&count| count > 0).unwrap_or(0)].bus.rate();
        let stream_from = ((bytes as f64 / bus_rate / token_seconds).ceil() as usize).max(2);
        if stream_from <= limits.tokens {
            Placement { stream_from, ..all }
        } else {
            Placement { streamed: 0, ..all }
        }
    }

    /// Plans the programs beside the model, on the first GPU that has a part of it.
    fn beside(&self, split: &SplitProgram, limits: Limits) -> Result<Beside> {
        let first_gpu = split.partitions().keys().copied().find(|&id| id != DeviceId::Host);
        Beside::new(self.options, limits, first_gpu.unwrap_or(DeviceId::Host))
    }

    /// What a device's partition takes, with any programs beside it.
    fn usage(&self, id: DeviceId, split: &SplitProgram, limits: Limits) -> Result<Usage> {
        let mut usage = self.usage_of(id, &split.partitions()[&id], limits)?;
        let beside = self.beside(split, limits)?;
        for (program, limits) in beside.programs().filter(|_| beside.device == id) {
            usage += self.usage_of(id, &Partition::whole(program), limits)?;
            // They share the driver's context.
            if let DeviceId::Gpu(gpu) = id {
                usage.driver -= gruffle_gpu::driver_bytes(&self.machine.gpus[gpu].target);
            }
        }
        Ok(usage)
    }

    fn usage_of(&self, id: DeviceId, partition: &Partition, limits: Limits) -> Result<Usage> {
        Ok(match id {
            DeviceId::Host => self.machine.cpu.usage(partition, limits)?,
            DeviceId::Gpu(gpu) => {
                gruffle_gpu::usage(partition, &limits, self.options.fusion, &self.machine.gpus[gpu].target)?
            }
        })
    }

    /// Finds the first of these GPUs that lacks the room for its partition.
    fn too_full(
        &self,
        placement: &Placement,
        limits: Limits,
        gpus: impl IntoIterator<Item = usize>,
    ) -> Result<Option<usize>> {
        let split = SplitProgram::new(self.program, placement);
        for gpu in gpus.into_iter().filter(|&gpu| split.partitions().contains_key(&DeviceId::Gpu(gpu))) {
            if self.usage(DeviceId::Gpu(gpu), &split, limits)?.total() > self.machine.gpus[gpu].room {
                return Ok(Some(gpu));
            }
        }
        Ok(None)
    }

    /// Turns a placement into a plan. A streamed matrix is in host memory twice, so only as many layers stream as
    /// keep the host from swapping.
    fn complete(&self, placement: Placement, limits: Limits) -> Result<MemoryPlan> {
        let plan = self.measure(placement.clone(), limits)?;
        if !plan.swaps() {
            return Ok(plan);
        }
        let streaming = |streamed| self.measure(Placement { streamed, ..placement.clone() }, limits);
        streaming(first(placement.streamed, |fewer| Ok(streaming(fewer + 1)?.swaps()))?)
    }

    pub fn measure(&self, placement: Placement, limits: Limits) -> Result<MemoryPlan> {
        let split = SplitProgram::new(self.program, &placement);
        let usages = split.partitions().keys().map(|&id| Ok((id, self.usage(id, &split, limits)?)));
        let experts = placement
            .expert_cache
            .map(|cache| Ok((DeviceId::Host, self.machine.cpu.experts_usage(self.program, limits, cache)?)));
        Ok(MemoryPlan {
            program: self.program.clone(),
            limits,
            beside: self.beside(&split, limits)?,
            usages: usages.chain(experts).collect::<Result<BTreeMap<_, _>>>()?,
            overflows: placement.offload != self.offloads[0],
            placement: Some(placement),
            machine: self.machine.clone(),
            refusal: None,
        })
    }

    /// The error for a GPU that is too small even with the largest offload.
    fn refusal(&self, limits: Limits) -> Result<Error> {
        let placement = self.in_proportion(self.offloads[self.offloads.len() - 1], limits);
        let gpu = self.too_full(&placement, limits, 0..self.machine.gpus.len())?.expect("nothing fits");
        let plan = self.measure(placement, limits)?;
        let needed = Bytes(plan.usages[&DeviceId::Gpu(gpu)].total());
        let detail = plan.breakdown(DeviceId::Gpu(gpu));
        let budget = &self.machine.gpus[gpu];
        let overrides = &self.options.overrides;
        let overrides = [
            overrides.gpu_layers.map(|_| "it without -ngl"),
            overrides.tensor_split.as_ref().map(|_| "it without --tensor-split"),
            overrides.gpu_memory.map(|_| "a higher --gpu-memory"),
        ];
        let remedies = overrides.into_iter().flatten().chain(plan.remedies(DeviceId::Gpu(gpu)));
        let remedies = Vec::from_iter(remedies.chain(self.options.demand_a_gpu().then_some("--device cpu")));
        Ok(Error::OutOfMemory(format!(
            "the model needs at least {needed} on {} ({detail}), where there is room for {}: try {}",
            budget.device,
            Bytes(budget.room),
            remedies.join(", or ")
        )))
    }
}
