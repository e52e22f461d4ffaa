//! Models with well-known shapes and random weights, for benchmarks that need no file.

use std::collections::BTreeMap;

use gruffle_core::formats::{self, random_tensor};
use gruffle_core::{Tensor, TensorType};
use gruffle_gguf::{Metadata, Value};

use crate::{Error, Result};

/// Keeps activations finite and far from zero: hardware runs faster on zeros than on real data.
const WEIGHT_DEVIATION: f32 = 0.02;
/// The matrices of one type are cut from a pool of this size, round and round, so that any model is made in a
/// moment. It is beyond every processor's caches, so each weight is still read from memory.
const POOL_BYTES: usize = 1 << 30;

#[derive(Clone, Copy)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
}

const LLAMA3_8B: Shape = Shape {
    layers: 32,
    width: 4096,
    hidden: 14336,
    heads: 32,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 128_256,
};

const SHAPES: &[(&str, Shape)] = &[
    (
        "tiny",
        Shape { layers: 2, width: 256, hidden: 512, heads: 4, kv_heads: 2, head_size: 64, vocabulary: 320 },
    ),
    ("llama3-1b", Shape { layers: 16, width: 2048, hidden: 8192, head_size: 64, ..LLAMA3_8B }),
    ("llama3-8b", LLAMA3_8B),
    ("llama3-70b", Shape { layers: 80, width: 8192, hidden: 28672, heads: 64, ..LLAMA3_8B }),
];

/// Which type each matrix has.
#[derive(Clone, Copy)]
pub enum Types {
    /// One type, but for the output matrix, which has at least Q6_K.
    Plain(TensorType),
    /// Q4_K, with Q6_K in half of the value and down matrices too.
    Q4KMedium,
}

impl Types {
    fn of(self, role: &str, layer: usize, layers: usize) -> TensorType {
        let edge = layers / 8;
        let sensitive = layer < edge || layer >= 7 * layers / 8 || (layer - edge) % 3 == 2;
        match (self, role) {
            (Self::Plain(kind), _) if kind.block_bytes() >= kind.block_weights() => kind,
            (_, "output") => TensorType::Q6_K,
            (Self::Plain(kind), _) => kind,
            (Self::Q4KMedium, "attn_v" | "ffn_down") if sensitive => TensorType::Q6_K,
            (Self::Q4KMedium, _) => TensorType::Q4_K,
        }
    }
}

/// The model that a name such as `llama3-8b:q4_k_m` stands for.
pub fn build(name: &str) -> Result<(Metadata, Vec<Tensor>)> {
    let (shape_name, types_name) = name.split_once(':').unwrap_or((name, "q4_k_m"));
    let plain = formats::SUPPORTED.iter().map(|&kind| (kind.name(), Types::Plain(kind)));
    let shape = choose("shape", shape_name, SHAPES.to_vec())?;
    let types = choose("type", types_name, plain.chain([("Q4_K_M", Types::Q4KMedium)]).collect())?;
    let mut metadata = metadata(shape);
    metadata.insert("general.name", format!("{shape_name} {types_name} (random weights)"));
    Ok((metadata, tensors(shape, types)))
}

fn choose<T: Copy>(what: &str, wanted: &str, choices: Vec<(&str, T)>) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let known = choices.iter().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(", ");
        Error::Unsupported(format!("there is no synthetic {what} {wanted:?}; choose from {known}"))
    })
}

pub fn metadata(shape: Shape) -> Metadata {
    let mut metadata = byte_vocabulary(shape.vocabulary);
    metadata.insert("general.architecture", "llama");
    metadata.insert("llama.attention.layer_norm_rms_epsilon", 1e-5_f32);
    metadata.insert("llama.rope.freq_base", 500_000.0_f32);
    for (key, size) in [
        ("context_length", 131_072),
        ("block_count", shape.layers),
        ("embedding_length", shape.width),
        ("feed_forward_length", shape.hidden),
        ("attention.head_count", shape.heads),
        ("attention.head_count_kv", shape.kv_heads),
        ("attention.key_length", shape.head_size),
        ("attention.value_length", shape.head_size),
        ("rope.dimension_count", shape.head_size),
    ] {
        metadata.insert(format!("llama.{key}"), size as u32);
    }
    metadata
}

/// A SentencePiece vocabulary that spells text byte by byte, padded with words that no text is cut into.
fn byte_vocabulary(size: usize) -> Metadata {
    let [normal, unknown, control, byte] = [1, 2, 3, 6];
    let special =
        [("<unk>", unknown), ("<s>", control), ("</s>", control)].map(|(text, kind)| (text.into(), kind));
    let bytes = (0..=u8::MAX).map(|value| (format!("<0x{value:02X}>"), byte));
    let words = (0..).map(|number| (format!("\u{2581}w{number}"), normal));
    let (tokens, kinds): (Vec<String>, Vec<i32>) =
        special.into_iter().chain(bytes).chain(words).take(size).unzip();
    let mut metadata = Metadata::new();
    for (key, value) in [
        ("model", Value::from("llama")),
        ("tokens", tokens.into()),
        ("token_type", kinds.into()),
        ("scores", vec![0.0_f32; size].into()),
        ("bos_token_id", 1_u32.into()),
        ("eos_token_id", 2_u32.into()),
    ] {
        metadata.insert(format!("tokenizer.ggml.{key}"), value);
    }
    metadata
}

pub fn tensors(shape: Shape, types: Types) -> Vec<Tensor> {
    let mut tensors = cut_from_pools(&matrices(shape, types), POOL_BYTES);
    let norms = (0..shape.layers).flat_map(|layer| ["attn", "ffn"].map(|role| format!("blk.{layer}.{role}")));
    tensors.extend(norms.chain(["output".into()]).map(|name| {
        let ones = 1.0_f32.to_le_bytes().repeat(shape.width);
        Tensor::new(format!("{name}_norm.weight"), &[shape.width], TensorType::F32, ones)
    }));
    tensors
}

/// A pool holds at least its largest matrix, and no more than all of them.
fn cut_from_pools(matrices: &[Matrix], pool_bytes: usize) -> Vec<Tensor> {
    let blocks = |(_, [columns, rows], kind): &Matrix| columns * rows / kind.block_weights();
    let draw_pool = |kind: TensorType| {
        let sizes = matrices.iter().filter(|matrix| matrix.2 == kind).map(blocks);
        let count = sizes.clone().fold(pool_bytes / kind.block_bytes(), usize::max).min(sizes.sum());
        random_tensor("pool", &[kind.block_weights(), count], kind, WEIGHT_DEVIATION, kind.id().into()).data
    };
    let mut pools = BTreeMap::new();
    let cut = |matrix @ (name, shape, kind): &Matrix| {
        let (pool, end) = pools.entry(*kind).or_insert_with(|| (draw_pool(*kind), 0));
        let size = blocks(matrix) * kind.block_bytes();
        *end = if *end + size <= pool.len() { *end + size } else { size };
        Tensor::new(format!("{name}.weight"), shape, *kind, pool.slice(*end - size..*end))
    };
    matrices.iter().map(cut).collect()
}

type Matrix = (String, [usize; 2], TensorType);

fn matrices(shape: Shape, types: Types) -> Vec<Matrix> {
    let Shape { layers, width, hidden, vocabulary, .. } = shape;
    let (queries, keys) = (shape.heads * shape.head_size, shape.kv_heads * shape.head_size);
    let roles = [
        ("attn_q", [width, queries]),
        ("attn_k", [width, keys]),
        ("attn_v", [width, keys]),
        ("attn_output", [queries, width]),
        ("ffn_gate", [width, hidden]),
        ("ffn_up", [width, hidden]),
        ("ffn_down", [hidden, width]),
    ];
    let layer = |layer| {
        roles.map(|(role, shape)| (format!("blk.{layer}.{role}"), shape, types.of(role, layer, layers)))
    };
    let ends =
        ["token_embd", "output"].map(|role| (role.into(), [width, vocabulary], types.of(role, 0, layers)));
    ends.into_iter().chain((0..layers).flat_map(layer)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_8b_model_has_the_real_ones_weights_and_types() {
        let matrices = matrices(LLAMA3_8B, Types::Q4KMedium);
        let weights: usize = matrices.iter().map(|(_, [columns, rows], _)| columns * rows).sum();
        assert_eq!(weights + 65 * 4096, 8_030_261_248);
        assert_eq!(matrices.iter().filter(|(.., kind)| *kind == TensorType::Q6_K).count(), 1 + 32);
    }

    #[test]
    fn matrices_follow_one_another_round_their_pool() {
        let matrices = [2, 3, 1, 2, 1].map(|rows| (String::new(), [32, rows], TensorType::Q8_0));
        let offsets = |pool_rows: usize| {
            let tensors = cut_from_pools(&matrices, pool_rows * 34);
            let offset =
                |tensor: &Tensor| (tensor.data.as_ptr().addr() - tensors[0].data.as_ptr().addr()) / 34;
            tensors.iter().map(offset).collect::<Vec<_>>()
        };
        assert_eq!(
            [offsets(100), offsets(6), offsets(0)],
            [[0, 2, 5, 6, 8], [0, 2, 5, 0, 2], [0, 0, 0, 1, 0]]
        );
    }

    #[test]
    fn a_plain_type_leaves_the_output_at_least_six_bits() {
        use TensorType::*;
        let output = |kind| Types::Plain(kind).of("output", 0, 32);
        assert_eq!([Q2_K, Q5_1, Q8_0, F16].map(output), [Q6_K, Q6_K, Q8_0, F16]);
        assert_eq!(Types::Plain(Q3_K).of("ffn_down", 0, 32), Q3_K);
    }
}
