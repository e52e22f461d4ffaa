//! Which device has each op.

use super::expert_cache::ExpertCache;
use crate::program::{Op, Program, Rows, Value};

/// A device of a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DeviceId {
    /// The CPU.
    Host,
    /// The GPU with this index into [`Placement::gpu_layers`].
    Gpu(usize),
}

/// Where a step multiplies by the weights that are offloaded to host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffloadMode {
    /// The CPU multiplies by them, which is fastest for few tokens.
    OnHost,
    /// They are streamed over the bus to a GPU, which pays once a step has enough tokens.
    Streamed,
}

impl OffloadMode {
    /// Both modes, in the order of their discriminants.
    pub const ALL: [Self; 2] = [Self::OnHost, Self::Streamed];
}

/// What is offloaded to host memory. Each count is of the model's first layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// Whether the embedding tables are offloaded.
    pub embeddings: bool,
    /// How many layers have their experts offloaded.
    pub experts: usize,
    /// How many layers have all their matrices offloaded. Their caches and states stay on the GPU, and so do
    /// attention and scans.
    pub matrices: usize,
    /// How many layers run on the CPU altogether.
    pub layers: usize,
}

/// How a program is divided between the GPUs and the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// What stays in host memory.
    pub offload: Offload,
    /// How many layers each GPU has. They follow the CPU's layers, in the order of the GPUs.
    pub gpu_layers: Vec<usize>,
    /// The GPU that computes the logits if none has a layer. Otherwise the last that has one does.
    pub logits_gpu: usize,
    /// How many of the first layers stream their offloaded matrices in [`OffloadMode::Streamed`].
    pub streamed: usize,
    /// Steps with at least this many tokens run in [`OffloadMode::Streamed`].
    pub stream_from: usize,
    /// The cache of experts, for which one GPU must have all layers and nothing may be offloaded.
    pub expert_cache: Option<ExpertCache>,
}

/// The size of the matmuls that are streamed, from which a plan finds when streaming pays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamedWork {
    /// The bytes of the streamed matrices, which cross the bus once a step.
    pub bytes: usize,
    /// How many of the streamed weights each token is multiplied by.
    pub products: usize,
}

impl Placement {
    /// Assigns each op to a device.
    pub fn devices(&self, program: &Program, mode: OffloadMode) -> Vec<DeviceId> {
        let gpus =
            self.gpu_layers.iter().enumerate().flat_map(|(gpu, &count)| vec![DeviceId::Gpu(gpu); count]);
        let of_layer: Vec<_> = vec![DeviceId::Host; self.offload.layers].into_iter().chain(gpus).collect();
        assert_eq!(of_layer.len(), program.layers(), "{self:?}");
        let last =
            DeviceId::Gpu(self.gpu_layers.iter().rposition(|&count| count > 0).unwrap_or(self.logits_gpu));

        let mut devices = Vec::new();
        let mut offloaded = Vec::new();
        let mut of_cache = Vec::new();
        for (value, op) in program.ops() {
            let layer = program.layer_of(value);
            let is_offloaded = layer.is_some_and(|layer| self.offloads(op, layer, &offloaded));
            // The few output rows never pay for streaming.
            let is_streamed = mode == OffloadMode::Streamed
                && layer.is_some_and(|layer| layer < self.streamed)
                && program.rows(value) == Rows::Tokens;
            let device = match (op, layer) {
                (Op::Embed { .. }, _) if self.offload.embeddings => DeviceId::Host,
                (Op::SharedAttention { cache, .. }, _) => of_cache[cache.0],
                _ if is_offloaded && !is_streamed => DeviceId::Host,
                (_, Some(layer)) => of_layer[layer],
                _ if program.precedes_layers(value) => of_layer[0],
                _ => last,
            };
            if matches!(op, Op::Attention { cache, .. } | Op::LatentAttention { cache, .. } | Op::StoreKv { cache, .. } if cache.0 == of_cache.len())
            {
                of_cache.push(device);
            }
            offloaded.push(is_offloaded);
            devices.push(device);
        }
        devices
    }

    /// Whether an op is offloaded. Cheap ops follow their inputs, so that a whole feed-forward block is one segment
    /// on the host.
    fn offloads(&self, op: Op, layer: usize, offloaded: &[bool]) -> bool {
        match op {
            Op::ExpertMatmul { .. } => layer < self.offload.experts.max(self.offload.matrices),
            Op::Matmul { .. } | Op::HeadMatmul { .. } => layer < self.offload.matrices,
            Op::ExpertScale { x, .. } | Op::Combine { x, .. } => offloaded[x.0],
            Op::Bias { .. } | Op::Scale { .. } | Op::Glu { .. } | Op::Columns { .. } | Op::Route { .. } => {
                op.inputs().iter().all(|input| offloaded[input.0])
            }
            _ => false,
        }
    }

    /// The work that streaming moves from the CPU to the GPUs.
    pub fn streamed_work(&self, program: &Program) -> StreamedWork {
        let [on_host, streamed] = OffloadMode::ALL.map(|mode| self.devices(program, mode));
        let mut all = StreamedWork::default();
        for (_, op) in program.ops().filter(|(Value(index), _)| on_host[*index] != streamed[*index]) {
            let (tensor, chosen, count) = match op {
                Op::Matmul { weight, .. } | Op::HeadMatmul { weight, .. } => (program.weight(weight), 1, 1),
                Op::ExpertMatmul { weight, experts, .. } => {
                    (program.weight(weight), experts.chosen, experts.count)
                }
                _ => continue,
            };
            all.bytes += tensor.data.len();
            all.products += tensor.rows() / count * chosen * tensor.columns();
        }
        all
    }
}
