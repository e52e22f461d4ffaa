//! Multi-head latent attention (MLA), in its absorbed form.
//!
//! The cache holds one low-rank latent for each token, from which a matrix for each head would make that head's key,
//! and another its value. The first is applied to the query instead, and the second to the attention's result.

use gruffle_core::{Attention, CacheId, LatentHeads, Pairing, Rope, Tensor, TensorType, Value};
use half::f16;

use super::net::Net;
use super::weights::{floats, split_interleaved};
use crate::error::Result;

/// The epsilon of the norms of the two low-rank projections, which transformers fixes.
const LOW_RANK_EPSILON: f32 = 1e-6;

/// What all layers of latent attention have in common.
pub struct Latent {
    pub shape: Attention,
    rope: Rope,
    /// The elements of a head's query that RoPE leaves alone.
    nope_size: usize,
    value_size: usize,
}

impl Net<'_> {
    pub fn read_latent(&mut self) -> Result<Latent> {
        let keys = self.keys;
        // Newer files give the plain keys to the absorbed sizes.
        let size = |key: &str| keys.optional_size(&format!("{key}_mla"))?.map_or_else(|| keys.size(key), Ok);
        let (key_size, value_size) = (size("attention.key_length")?, size("attention.value_length")?);
        let rope_size = keys.size("rope.dimension_count")?;
        if rope_size >= key_size {
            return Err(keys.wrong(
                "rope.dimension_count",
                rope_size,
                &format!("below the size of a key, {key_size}"),
            ));
        }
        let mut rope = self.read_rope_of(rope_size, Pairing::Adjacent.into())?;
        let mut scale = (key_size as f64).sqrt().recip();
        // DeepSeek's YaRN puts its magnitude on the whole of both query and key, and none on the sines and cosines.
        if let Some(multiplier) = keys.positive_if_set("rope.scaling.yarn_log_multiplier")?
            && keys.get("rope.scaling.type")? == Some("yarn")
        {
            scale *= (1.0 + multiplier * keys.positive("rope.scaling.factor")?.max(1.0).ln()).powi(2);
            rope.magnitude = keys.optional_positive("rope.scaling.attn_factor")?.unwrap_or(1.0) as f32;
        }
        let shape = Attention {
            scale: self.score_scale(scale as f32)?,
            score_mod: self.score_mod()?,
            ..Attention::latent(
                keys.size("attention.head_count")?,
                keys.size("attention.kv_lora_rank")?,
                rope_size,
            )
        };
        Ok(Latent { shape, rope, nope_size: key_size - rope_size, value_size })
    }

    /// The keys that the cache holds.
    pub fn latent_keys(&mut self, x: Value, Latent { shape, rope, .. }: &Latent) -> Result<LatentHeads> {
        let [latent, key_rope] = self.fused_linear(x, "attn_kv_a_mqa", [shape.head_size, rope.head_size])?;
        let latent = self.norm_with(latent, "attn_kv_a_norm", LOW_RANK_EPSILON)?;
        Ok(LatentHeads { latent, rope: self.rope(key_rope, rope) })
    }

    /// The whole block, with its output projection.
    pub fn latent_block(&mut self, x: Value, layer: &Latent, cache: CacheId) -> Result<Value> {
        let Latent { shape, ref rope, nope_size, .. } = *layer;
        let k = self.latent_keys(x, layer)?;
        let (input, name) = match self.keys.count("attention.q_lora_rank")? {
            0 => (x, "attn_q"),
            rank => {
                let low = self.linear(x, "attn_q_a", rank)?;
                (self.norm_with(low, "attn_q_a_norm", LOW_RANK_EPSILON)?, "attn_q_b")
            }
        };
        let cut = |whole: &Tensor| Ok(split_interleaved(whole, [nope_size, rope.head_size]));
        let [nope, query_rope] =
            self.split_linear(input, name, shape.heads * (nope_size + rope.head_size), cut)?;

        let [of_keys, of_values] = self.up_projections(layer)?;
        let q = LatentHeads {
            latent: self.head_linear(nope, of_keys, shape.heads),
            rope: self.rope(query_rope, rope),
        };
        let attended = self.latent_attention_in(q, k, cache);
        let values = self.head_linear(attended, of_values, shape.heads);
        self.project(values, "attn_output")
    }

    /// Each head's matrix from a query into the latent space, and from there to a value, with any factors on them.
    fn up_projections(&mut self, layer: &Latent) -> Result<[(Tensor, Option<f32>); 2]> {
        let Latent { shape: Attention { heads, head_size: rank, .. }, nope_size, value_size, .. } = *layer;
        if self.has("attn_k_b") {
            // Some files have the older matrix too. An adapter of it must not be passed over with it.
            self.weights.skip(&self.full_name("attn_kv_b.weight"));
            let mut matrix = |name, shape: [usize; 3]| -> Result<_> {
                Ok((self.weight(name, &shape)?.clone(), self.factor(name)?))
            };
            return Ok([
                matrix("attn_k_b", [nope_size, rank, heads])?,
                matrix("attn_v_b", [rank, value_size, heads])?,
            ]);
        }
        // Older files hold both as the checkpoint does, in one matrix that makes keys and values.
        let both = self.weight("attn_kv_b", &[rank, heads * (nope_size + value_size)])?;
        let [of_keys, of_values] = split_interleaved(both, [nope_size, value_size]);
        let factor = self.factor("attn_kv_b")?;
        Ok([(transpose_each(&of_keys, heads), factor), (of_values, factor)])
    }

    fn head_linear(&mut self, x: Value, (matrix, factor): (Tensor, Option<f32>), heads: usize) -> Value {
        let product = self.head_matmul(x, &matrix, heads);
        factor.map_or(product, |factor| self.scale(product, factor))
    }
}

/// Transposes each of so many matrices that lie one after another. Blocks run along rows, so the result is F16.
fn transpose_each(tensor: &Tensor, matrices: usize) -> Tensor {
    let (columns, rows) = (tensor.columns(), tensor.rows() / matrices);
    let mut transposed = Vec::with_capacity(tensor.rows() * columns);
    for matrix in floats(tensor).chunks(rows * columns) {
        for column in 0..columns {
            transposed
                .extend(matrix[column..].iter().step_by(columns).map(|&x| f16::from_f32(x).to_le_bytes()));
        }
    }
    let name = format!("{} transposed", tensor.name);
    Tensor::new(name, &[rows, columns, matrices], TensorType::F16, transposed.into_flattened())
}
