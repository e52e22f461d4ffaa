//! The scratch memory that attention layers share, and their launches.

use std::f32::consts::LOG2_E;

use gruffle_core::{Attention, Limits, PAGE_TOKENS, Result, ScoreMod};

use super::matmul::FusedActivations;
use crate::driver::{Address, Allocator, Fill, Purpose};
use crate::heuristics::attention::{AttentionShape, padded_head, sliced, store_run_heads};
use crate::kernel::Launch;
use crate::kernel::attention::{
    AttentionKernel, AttentionParams, DecodeAttention, HeadSource, KvLayout, LatentAttention, LatentLayout,
    LatentSource, MAX_DECODE_WARPS, PrefillAttention, QkvStorage, SPLIT_KV_PARTIAL_BYTES, STORE_THREADS,
    ScoreModType, ScoreSettings, StoreHeads, StoreLatents,
};
use crate::target::Target;

/// The bytes of a layer's KV cache: see `kernels/attention/cache.cuh`.
pub fn kv_cache_bytes(layer: &Attention, limits: &Limits) -> usize {
    let position_bytes = match LatentLayout::of(layer) {
        Some(latent) => latent.position_bytes,
        None => layer.kv_heads * KvLayout::of(layer).position_bytes(),
    };
    limits.pages_of(layer) * PAGE_TOKENS * position_bytes
}

/// Where one layer finds its KV cache and its part of the step's description.
#[derive(Clone, Copy, Debug)]
pub struct AttentionLayer {
    pub shape: Attention,
    pub cache: Address,
    pub step: Address,
    /// The location of each of the step's tokens in this kind of cache.
    pub locations: Address,
}

/// A step's work for the two attention kernels.
#[derive(Clone, Copy, Debug)]
pub struct AttentionWork {
    /// The address of the list of prefill tasks.
    pub prefill_list: Address,
    pub prefill_tasks: usize,
    /// The address of the list of decode tasks, if there may be any. A graph does not fix their number.
    pub decode_list: Option<Address>,
    /// The step's decode spans, with those that pad a graph.
    pub decode_spans: usize,
}

/// Room for queries, for split-KV's partial results, and for a result that goes straight into a matmul.
#[derive(Clone, Copy, Debug)]
pub struct AttentionWorkspace {
    target: Target,
    pub fused_out: FusedActivations,
    queries: Address,
    split_kv_partials: Address,
    split_kv_arrivals: Address,
}

impl AttentionWorkspace {
    pub fn allocate(
        layers: &[Attention],
        tokens: usize,
        target: &Target,
        allocator: &mut dyn Allocator,
    ) -> Result<Self> {
        const SPLIT_KV: Purpose = Purpose::Workspace("partial attention");
        let largest = |size: &dyn Fn(&Attention) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let partials =
            |layer: &Attention| AttentionShape::of(layer).max_splits(target) * sliced(layer).kv_heads;
        let partial_bytes = largest(&|layer| {
            partials(layer) * AttentionShape::of(layer).decode_rows() * padded_head(&sliced(layer)) / 4
                * SPLIT_KV_PARTIAL_BYTES
        });
        let arrival_bytes = largest(&partials) * MAX_DECODE_WARPS * size_of::<u32>();
        let out_width =
            largest(&|layer| if layer.latent_rope.is_some() { 0 } else { layer.heads * layer.head_size });
        let query_width = largest(&|layer| layer.heads * padded_head(layer));
        Ok(Self {
            target: *target,
            fused_out: FusedActivations::for_attention(target, tokens, out_width, allocator)?,
            queries: allocator.scratch::<u16>(Purpose::Workspace("queries"), tokens * query_width)?,
            split_kv_partials: allocator.allocate(SPLIT_KV, partial_bytes, Fill::Nan)?,
            split_kv_arrivals: allocator.allocate(SPLIT_KV, arrival_bytes, Fill::Zeros)?,
        })
    }

    /// Where a layer's queries, keys and values are stored.
    pub fn qkv(&self, layer: &AttentionLayer) -> QkvStorage {
        let Attention { heads, kv_heads, .. } = sliced(&layer.shape);
        QkvStorage {
            step: layer.step,
            locations: layer.locations,
            queries: self.queries,
            cache: layer.cache,
            heads: heads as i32,
            kv_heads: kv_heads as i32,
        }
    }

    /// Stores the queries, the keys and values, or both. `extras` has the tokens'
    /// coordinates, if a RoPE goes by several axes.
    pub fn store(
        &self,
        layer: &AttentionLayer,
        queries: Option<HeadSource>,
        keys_and_values: Option<[HeadSource; 2]>,
        extras: Option<Address>,
        tokens: usize,
    ) -> Launch {
        let Attention { heads, kv_heads, .. } = layer.shape;
        let run_heads = store_run_heads(tokens * heads, &self.target);
        let query_runs = if queries.is_some() { heads.div_ceil(run_heads) } else { 0 };
        let kv_runs = if keys_and_values.is_some() { kv_heads.div_ceil(run_heads) } else { 0 };
        let [keys, values] = keys_and_values.unwrap_or_default();
        Launch::new(
            AttentionKernel::StoreHeads { layout: KvLayout::of(&layer.shape), has_axes: extras.is_some() },
            (tokens * (query_runs + 2 * kv_runs)).div_ceil(STORE_THREADS / self.target.lanes),
            StoreHeads {
                qkv: self.qkv(layer),
                extras: extras.unwrap_or_default(),
                queries: queries.unwrap_or_default(),
                keys,
                values,
                query_runs: query_runs as i32,
                kv_runs: kv_runs as i32,
                run_heads: run_heads as i32,
                tokens: tokens as i32,
                checks_range: queries.is_some().into(),
            },
        )
    }

    /// Stores the keys of latent attention, and any queries.
    pub fn store_latents(
        &self,
        layer: &AttentionLayer,
        queries: Option<LatentSource>,
        keys: LatentSource,
        tokens: usize,
    ) -> Launch {
        let query_heads = if queries.is_some() { layer.shape.heads } else { 0 };
        let queries = queries.unwrap_or_default();
        Launch::new(
            AttentionKernel::StoreLatents(LatentLayout::of(&layer.shape).expect("the layer is latent")),
            (tokens * (query_heads + 1)).div_ceil(STORE_THREADS / self.target.lanes),
            StoreLatents {
                qkv: self.qkv(layer),
                queries,
                keys,
                query_heads: query_heads as i32,
                tokens: tokens as i32,
            },
        )
    }

    /// Attends, into rows of f32 at `out`, or else into [`Self::fused_out`] as a GEMM reads it. `sinks` may be null.
    pub fn attend(
        &self,
        layer: &AttentionLayer,
        work: AttentionWork,
        sinks: Address,
        out: Option<Address>,
        tokens: usize,
    ) -> Vec<Launch> {
        let Attention { scale, types, head_size, .. } = layer.shape;
        let shape = AttentionShape::of(&layer.shape);
        let (layout, scores) = (KvLayout::of(&layer.shape), ScoreModType::of(&layer.shape));
        // A Hadamard transform of queries and keys shrinks their products.
        let scale = scale * types.hadamard_size(head_size) as f32;
        let params = |tasks| AttentionParams {
            qkv: self.qkv(layer),
            tasks,
            f16_out: self.fused_out.f16(tokens).filter(|_| out.is_none()).unwrap_or_default(),
            f32_out: out.unwrap_or(self.fused_out.f32_rows()),
            sinks,
            // The softmax works in powers of two.
            scale: scale * LOG2_E,
            gqa_group: shape.gqa_group as i32,
            window: shape.window as i32,
            slices: (shape.kv_heads / layer.shape.kv_heads) as i32,
            score_mod: score_settings(layer.shape.score_mod, scale),
        };
        if let (Some(latent), Some(list)) = (LatentLayout::of(&layer.shape), work.decode_list) {
            let arguments = || LatentAttention { params: params(list), partials: self.split_kv_partials };
            return vec![
                Launch::new(AttentionKernel::Latent(latent, scores), self.target.sm_count, arguments()),
                Launch::new(AttentionKernel::MergeLatents(latent), self.target.sm_count, arguments()),
            ];
        }
        let prefill = PrefillAttention { params: params(work.prefill_list) };
        let kernel = AttentionKernel::Prefill { layout, scores, looks_ahead: shape.lookahead > 0 };
        let mut launches = vec![Launch::new(kernel, work.prefill_tasks * shape.kv_heads, prefill)];
        if let Some(list) = work.decode_list {
            let decode = DecodeAttention {
                params: params(list),
                partials: self.split_kv_partials,
                arrivals: self.split_kv_arrivals,
            };
            let blocks = shape.decode_blocks(work.decode_spans, &self.target);
            launches.push(Launch::new(AttentionKernel::Decode(layout, scores), blocks, decode));
        }
        launches
    }
}

/// The kernels change a score before they multiply it by `scale`.
fn score_settings(score_mod: Option<ScoreMod>, scale: f32) -> ScoreSettings {
    let none = ScoreSettings::default();
    match score_mod {
        None => none,
        Some(ScoreMod::SoftCap(cap)) => ScoreSettings { cap: cap / scale, inverse_cap: scale / cap, ..none },
        Some(ScoreMod::Temperature { growth, period }) => {
            ScoreSettings { growth, period: period as i32, ..none }
        }
    }
}
