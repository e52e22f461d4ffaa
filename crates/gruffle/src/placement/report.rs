//! A memory plan in words and figures, for logs and for `gruffle inspect`.

use std::fmt;

use gruffle_core::split::{DeviceId, ExpertCache, Offload, Placement, Usage};
use gruffle_core::{CacheTypes, PAGE_TOKENS};
use serde::Serialize;
use tracing::{debug, info, warn};

use super::plan::MemoryPlan;

/// A size, which is shown in MiB or GiB.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.div_ceil(1 << 20) {
            mebibytes @ ..1024 => f.pad(&format!("{mebibytes} MiB")),
            mebibytes => f.pad(&format!("{:.2} GiB", mebibytes as f64 / 1024.0)),
        }
    }
}

/// One device's part of a [`MemoryPlan`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DevicePlan {
    /// The device's name, such as `cuda:0` or `cpu`.
    pub device: String,
    /// How many layers run their attention or scan on this device.
    pub layers: usize,
    /// The weights, as the device holds them.
    pub weight_bytes: usize,
    /// The KV cache and the recurrent states.
    pub cache_bytes: usize,
    /// A step's activations and scratch memory.
    pub working_bytes: usize,
    /// An estimate of what a GPU's driver takes. On the CPU, it is the memory that is pinned for the GPUs.
    pub driver_bytes: usize,
    /// The sum of the four sizes above.
    pub total_bytes: usize,
    /// The memory that the plan was allowed to take on this device.
    pub room_bytes: usize,
}

impl MemoryPlan {
    /// The part of each device that has work, the CPU's last.
    pub fn devices(&self) -> Vec<DevicePlan> {
        self.device_ids().map(|id| self.part(id)).collect()
    }

    /// A sentence for each split, offload, streaming and cache of experts in the plan. It is empty if one device has all of the
    /// model.
    pub fn remarks(&self) -> Vec<String> {
        let Some(Placement { offload, streamed, stream_from, expert_cache, .. }) = &self.placement else {
            return Vec::from_iter(self.refusal.clone());
        };
        let Offload { embeddings, experts, matrices, layers } = *offload;
        let gpus = self.device_ids().filter(|&id| id != DeviceId::Host).map(|id| self.part(id));
        let dealt = Vec::from_iter(gpus.map(|gpu| format!("{} on {}", gpu.layers, gpu.device)));
        let kept = [
            embeddings.then(|| "the embeddings".into()),
            (experts > matrices).then(|| format!("the experts of the first {experts} layers")),
            (matrices > layers).then(|| format!("the matrices of the first {matrices} layers")),
            (layers > 0).then(|| format!("all of the first {layers} layers")),
        ];
        let kept: Vec<String> = kept.into_iter().flatten().collect();
        let some = if *streamed < experts.max(matrices) {
            format!(" of the first {streamed} layers")
        } else {
            String::new()
        };
        let remarks = [
            (dealt.len() > 1).then(|| format!("the layers are split: {}", dealt.join(", "))),
            (!kept.is_empty()).then(|| {
                let weights = Bytes(self.part(DeviceId::Host).weight_bytes);
                format!("host memory holds {} ({weights})", kept.join(" and "))
            }),
            (*streamed > 0).then(|| {
                format!(
                    "steps of {stream_from} tokens or more stream the host's weights{some} through the GPU"
                )
            }),
            expert_cache.map(|ExpertCache { layers, bytes, .. }| {
                let [cache, all] = [bytes, self.part(DeviceId::Host).weight_bytes].map(Bytes);
                let some = if layers < self.program.layers() {
                    format!(" of the first {layers} layers")
                } else {
                    String::new()
                };
                format!(
                    "host memory holds the experts{some} ({all}), and the GPU caches the most used ({cache})"
                )
            }),
        ];
        remarks.into_iter().flatten().collect()
    }

    /// Describes the sizes that a plan may lower to fit: the sequences, the KV cache and the step.
    pub fn sizes(&self) -> String {
        let limits = self.limits;
        let plural = if limits.sequences == 1 { "" } else { "s" };
        format!(
            "{} sequence{plural} in a cache of {} tokens, and steps of up to {}",
            limits.sequences,
            limits.pages * PAGE_TOKENS,
            limits.tokens
        )
    }

    pub(crate) fn log(&self) {
        match &self.refusal {
            Some(why) => warn!("using the CPU, which is far slower: {why}"),
            None => self.remarks().iter().for_each(|remark| info!("{remark}")),
        }
        for id in self.device_ids() {
            let DevicePlan { device, total_bytes, .. } = self.part(id);
            debug!("{device} needs up to {} MiB: {}", total_bytes.div_ceil(1 << 20), self.breakdown(id));
        }
        if self.swaps() {
            let (needed, available) = (Bytes(self.host_bytes()), Bytes(self.machine.host.available));
            let remedies = self.remedies(self.largest_in_host_memory()).join(", or ");
            warn!(
                "the model may need {needed} of host memory, and only {available} are free: try {remedies}"
            );
        }
    }

    pub(super) fn breakdown(&self, id: DeviceId) -> String {
        let DevicePlan { weight_bytes, cache_bytes, total_bytes, .. } = self.part(id);
        let [weights, cache, rest] =
            [weight_bytes, cache_bytes, total_bytes - weight_bytes - cache_bytes].map(Bytes);
        format!(
            "{weights} of weights, {cache} of cache for a context of {} tokens, and {rest} more",
            self.limits.context
        )
    }

    /// The flags that would shrink the larger parts of what a device needs.
    pub(super) fn remedies(&self, id: DeviceId) -> Vec<&'static str> {
        let DevicePlan { cache_bytes, working_bytes, total_bytes, .. } = self.part(id);
        let counts = |bytes: usize| bytes > total_bytes / 20;
        let has_f16 = self.program.caches().iter().any(|layer| layer.types != CacheTypes::Q8_0);
        let remedies = [
            (counts(cache_bytes) && !self.program.caches().is_empty(), "a shorter context (-c)"),
            (counts(cache_bytes) && has_f16, "a smaller cache (-ctk q8_0 -ctv q8_0)"),
            (counts(cache_bytes) && self.limits.sequences > 1, "fewer sequences (-np)"),
            (counts(working_bytes), "shorter steps (-ub)"),
            (true, "a smaller file"),
        ];
        remedies.into_iter().filter_map(|(helps, remedy)| helps.then_some(remedy)).collect()
    }

    fn part(&self, id: DeviceId) -> DevicePlan {
        let mut usage: Usage = self.usages.get(&id).copied().unwrap_or_default();
        let (layers, room_bytes) = match (id, &self.placement) {
            (DeviceId::Gpu(gpu), Some(placement)) => (placement.gpu_layers[gpu], self.machine.gpus[gpu].room),
            (_, placement) => {
                usage.driver = self.pinned_bytes();
                let layers =
                    placement.as_ref().map_or(self.program.layers(), |placement| placement.offload.layers);
                (layers, self.machine.host.available)
            }
        };
        DevicePlan {
            device: self.device_of(id).to_string(),
            layers,
            weight_bytes: usage.weights,
            cache_bytes: usage.cache,
            working_bytes: usage.working,
            driver_bytes: usage.driver,
            total_bytes: usage.total(),
            room_bytes,
        }
    }
}
