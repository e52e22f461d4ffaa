//! The kernels of `kernels/attention/`: FlashAttention for prefill and for decode, and the store into the KV cache.

use std::fmt;

use gruffle_core::{Attention, CacheType, CacheTypes, ScoreMod};

use super::matmul::Activations;
use super::spec::Spec;
use super::step::{Rope, TokenLocation};
use crate::driver::Address;
use crate::heuristics::attention::{AttentionTask, padded_head, slices};
use crate::target::Target;
use crate::target::constants::{CREW, HEAD_PADDING, HEAD_SLICE, Q8_GROUP};
use crate::target::twin::{records, twins};

/// The bytes that split-KV keeps for four elements of a row's partial result.
pub const SPLIT_KV_PARTIAL_BYTES: usize = 16;
/// The most warps in a block of the decode kernel.
pub const MAX_DECODE_WARPS: usize = 4;
/// The threads in a block of [`AttentionKernel::StoreHeads`].
pub const STORE_THREADS: usize = 128;

records! {
    /// Where a layer's queries and its KV cache are.
    struct QkvStorage { step: Address, locations: Address, queries: Address, cache: Address, heads: i32, kv_heads: i32 }
    /// Queries, keys or values as rows of f32, with the norm and RoPE to apply to each head.
    struct HeadSource { x: Address, norm_weights: Address, rope: Rope, epsilon: f32, neox: i32 }
    /// What the prefill and decode kernels both take.
    struct AttentionParams {
        qkv: QkvStorage, tasks: Address, f16_out: Activations, f32_out: Address, sinks: Address, scale: f32,
        gqa_group: i32, window: i32, slices: i32, score_mod: ScoreSettings,
    }
    struct ScoreSettings { cap: f32, inverse_cap: f32, growth: f32, period: i32 }
    struct LatentSource { latent: HeadSource, rope: HeadSource }
}

twins! {
    /// The matmul epilogue that does the work of [`StoreHeads`].
    struct ToAttention { qkv: QkvStorage, rope: Rope, key_start: i32, value_start: i32 }
    struct StoreHeads {
        qkv: QkvStorage, extras: Address, queries: HeadSource, keys: HeadSource, values: HeadSource,
        query_runs: i32, kv_runs: i32, run_heads: i32, tokens: i32, checks_range: i64,
    }
    /// The twin of both prefill kernels.
    struct PrefillAttention { params: AttentionParams }
    struct DecodeAttention { params: AttentionParams, partials: Address, arrivals: Address }
    struct StoreLatents {
        qkv: QkvStorage, queries: LatentSource, keys: LatentSource, query_heads: i32, tokens: i32,
    }
    /// The twin of `LatentAttention` and of `MergeLatents`.
    struct LatentAttention { params: AttentionParams, partials: Address }
}

/// The kind of a layer's [`ScoreMod`]. The variants are spelled as in C++.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScoreModType {
    None,
    SoftCap,
    Temperature,
}

impl ScoreModType {
    pub fn of(layer: &Attention) -> Self {
        match layer.score_mod {
            None => Self::None,
            Some(ScoreMod::SoftCap(_)) => Self::SoftCap,
            Some(ScoreMod::Temperature { .. }) => Self::Temperature,
        }
    }
}

/// What the kernels of latent attention are specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LatentLayout {
    latent_size: usize,
    rope_size: usize,
    pub position_bytes: usize,
}

impl LatentLayout {
    pub fn of(layer: &Attention) -> Option<Self> {
        let position_bytes = padded_head(layer) * size_of::<u16>();
        Some(Self { latent_size: layer.head_size, rope_size: layer.latent_rope?, position_bytes })
    }
}

/// Writes the type in C++.
impl fmt::Display for LatentLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LatentLayout<{}, {}>", self.latent_size, self.rope_size)
    }
}

/// What the attention kernels are specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvLayout {
    head_size: usize,
    types: CacheTypes,
}

impl KvLayout {
    pub fn of(&Attention { head_size, types, .. }: &Attention) -> Self {
        Self { head_size, types }
    }

    /// The bytes of one KV head's key and value at one position.
    pub fn position_bytes(self) -> usize {
        self.types.bytes(self.head_size.next_multiple_of(HEAD_PADDING))
    }

    /// The shared memory for the f16 keys of 16 positions and one slice of their values.
    fn decode_stage_bytes(self) -> usize {
        let slices = slices(self.head_size);
        (slices + 1) * 16 * (self.head_size / slices).next_multiple_of(HEAD_PADDING) * size_of::<u16>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    StoreHeads { layout: KvLayout, has_axes: bool },
    Prefill { layout: KvLayout, scores: ScoreModType, looks_ahead: bool },
    Decode(KvLayout, ScoreModType),
    StoreLatents(LatentLayout),
    Latent(LatentLayout, ScoreModType),
    MergeLatents(LatentLayout),
}

impl AttentionKernel {
    pub fn spec(self, target: &Target) -> Spec {
        match self {
            Self::StoreHeads { layout, has_axes } => {
                Spec::new(format!("StoreHeads<{layout}, {has_axes}>"), &["attention/store"])
                    .block(STORE_THREADS / CREW)
                    .registers(layout.head_size.clamp(96, 255))
                    .expect("sizeof(Q8Block)", CacheType::Q8_0.bytes(8 * Q8_GROUP))
                    .expect(
                        format_args!("{layout}::HADAMARD_SIZE"),
                        layout.types.hadamard_size(layout.head_size),
                    )
            }
            // The queries of a sliced head leave no room to dequantize a Q8_0 cache in.
            Self::Prefill { layout, scores, looks_ahead }
                if target.has.wgmma
                    && (layout.head_size <= HEAD_SLICE || layout.types == CacheTypes::F16) =>
            {
                Spec::new(
                    format!("WgmmaPrefillAttention<{layout}, ScoreMod::{scores:?}, {looks_ahead}>"),
                    &["attention/wgmma_prefill"],
                )
                .block(12)
                .registers(168)
                .shared_bytes(target.shared_bytes)
            }
            Self::Prefill { layout, scores, looks_ahead } => Spec::new(
                format!("PrefillAttention<{layout}, ScoreMod::{scores:?}, {looks_ahead}>"),
                &["attention/prefill"],
            )
            .registers(255)
            .shared_bytes(target.shared_bytes),
            Self::Decode(layout, scores) => Self::decode_spec(layout, scores, target)
                .expect(format_args!("{layout}::position_bytes()"), layout.position_bytes())
                .expect("sizeof(StoredPartial)", SPLIT_KV_PARTIAL_BYTES)
                .expect_record::<AttentionTask>("AttentionTask")
                .expect_record::<TokenLocation>("TokenLocation"),
            Self::StoreLatents(layout) => {
                Spec::new(format!("StoreLatents<{layout}>"), &["attention/latent/store"])
                    .block(STORE_THREADS / CREW)
                    .registers(96)
            }
            Self::Latent(layout, scores) => Spec::new(
                format!("LatentAttention<{layout}, ScoreMod::{scores:?}>"),
                &["attention/latent/attend"],
            )
            .registers(255)
            .shared_bytes(if target.has.wgmma { target.shared_bytes_each(2) } else { target.shared_bytes })
            .expect(format_args!("{layout}::POSITION_BYTES"), layout.position_bytes)
            .expect_record::<AttentionTask>("AttentionTask"),
            Self::MergeLatents(layout) => {
                Spec::new(format!("MergeLatents<{layout}>"), &["attention/latent/merge"])
                    .registers(96)
                    .expect("sizeof(StoredPartial)", SPLIT_KV_PARTIAL_BYTES)
            }
        }
    }

    fn decode_spec(layout: KvLayout, scores: ScoreModType, target: &Target) -> Spec {
        if target.has.tma {
            let headers = &["attention/decode", "attention/tma_kv_loader"];
            return Spec::new(
                format!("DecodeAttention<{layout}, ScoreMod::{scores:?}, TmaKvLoader>"),
                headers,
            )
            .block(MAX_DECODE_WARPS)
            .registers(if layout.head_size <= 128 { 152 } else { 255 })
            .shared_bytes(target.shared_bytes_each(2));
        }
        // Each crew needs at least one pipeline stage of its own.
        let fits = |crews: &usize| crews * layout.decode_stage_bytes() < target.shared_bytes;
        let headers = &["attention/decode", "attention/copy_kv_loader"];
        let spec =
            Spec::new(format!("DecodeAttention<{layout}, ScoreMod::{scores:?}, CopyKvLoader>"), headers)
                .block([MAX_DECODE_WARPS, 2].into_iter().find(fits).unwrap_or(1))
                .registers(255)
                .shared_bytes(target.shared_bytes);
        match layout.types {
            CacheTypes::F16 => spec.expect("Kernel::Stage::BYTES", layout.decode_stage_bytes()),
            _ => spec,
        }
    }
}

/// Writes the type in C++.
impl fmt::Display for KvLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { head_size, types: CacheTypes { keys, values } } = self;
        write!(f, "KvLayout<{head_size}, KvType::{keys:?}, KvType::{values:?}>")
    }
}
