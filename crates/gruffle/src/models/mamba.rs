//! Mamba with Falcon-Mamba, and Mamba-2: stacks of state-space layers, without attention.

use gruffle_core::{
    Activation, Program, ProgramBuilder, Scan, ScanInputs, ScanWeights, Tensor, TensorType, Value,
};

use super::weights::split;
use super::{Keys, Weights};
use crate::Result;

pub fn build_first(keys: &Keys, weights: &mut Weights) -> Result<Program> {
    build(keys, weights, first_mixer)
}

pub fn build_second(keys: &Keys, weights: &mut Weights) -> Result<Program> {
    build(keys, weights, second_mixer)
}

/// What both generations state.
#[derive(Clone, Copy)]
struct Sizes {
    width: usize,
    inner: usize,
    taps: usize,
    state_size: usize,
    epsilon: f32,
}

/// Takes a layer's tensor by its whole name within the layer, and its shape.
type Take<'a> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Tensor>;
/// A layer between its norm and its output projection.
type Mixer = fn(&mut ProgramBuilder, Value, &Keys, Sizes, Take) -> Result<Value>;

fn build(keys: &Keys, weights: &mut Weights, mixer: Mixer) -> Result<Program> {
    let sizes @ Sizes { width, inner, epsilon, .. } = Sizes {
        width: keys.size("embedding_length")?,
        inner: keys.size("ssm.inner_size")?,
        taps: keys.size("ssm.conv_kernel")?,
        state_size: keys.size("ssm.state_size")?,
        epsilon: keys.positive("attention.layer_norm_rms_epsilon")? as f32,
    };
    let embeddings = weights.take("token_embd", &[width, keys.vocabulary()?])?;

    let mut p = ProgramBuilder::default();
    let mut x = p.embed(embeddings);
    for layer in 0..keys.size("block_count")? {
        let mut take =
            |name: &str, shape: &[usize]| weights.named(&format!("blk.{layer}.{name}"), shape).cloned();
        let normed = p.rms_norm(x, &take("attn_norm.weight", &[width])?, epsilon);
        let mixed = mixer(&mut p, normed, keys, sizes, &mut take)?;
        let update = p.matmul(mixed, &take("ssm_out.weight", &[inner, width])?);
        x = p.add(x, update);
    }
    let x = p.select_outputs(x);
    let normed = p.rms_norm(x, weights.take("output_norm", &[width])?, epsilon);
    let output = weights.optional("output", &[width, embeddings.rows()])?;
    let logits = p.matmul(normed, output.unwrap_or(embeddings));
    Ok(p.finish(logits))
}

fn first_mixer(p: &mut ProgramBuilder, input: Value, keys: &Keys, sizes: Sizes, take: Take) -> Result<Value> {
    let Sizes { width, inner, taps, state_size, epsilon } = sizes;
    let rank = keys.size("ssm.time_step_rank")?;
    let [x, gate] =
        split(&take("ssm_in.weight", &[width, 2 * inner])?, [inner; 2])?.map(|part| p.matmul(input, &part));
    let x = p.conv(x, &take("ssm_conv1d.weight", &[taps, inner])?, &take("ssm_conv1d.bias", &[inner])?);

    let parts = [rank, state_size, state_size];
    let mut selectors =
        split(&take("ssm_x.weight", &[inner, parts.iter().sum()])?, parts)?.map(|part| p.matmul(x, &part));
    // Falcon-Mamba norms them, without gains.
    if keys.get("ssm.dt_b_c_rms")? == Some(true) {
        for (value, size) in selectors.iter_mut().zip(parts) {
            *value = p.rms_norm(*value, &ones(size), epsilon);
        }
    }
    let [dt, b, c] = selectors;
    let dt = p.matmul(dt, &take("ssm_dt.weight", &[rank, inner])?);

    let weights = ScanWeights {
        a: &take("ssm_a", &[state_size, inner])?,
        dt_bias: &take("ssm_dt.bias", &[inner])?,
        d: &take("ssm_d", &[inner])?,
    };
    let y = p.scan(
        ScanInputs { x, dt, b, c },
        weights,
        Scan { heads: inner, head_size: 1, state_size, groups: 1 },
    );
    Ok(p.glu(gate, y, Activation::Silu))
}

fn second_mixer(
    p: &mut ProgramBuilder,
    input: Value,
    keys: &Keys,
    sizes: Sizes,
    take: Take,
) -> Result<Value> {
    let Sizes { width, inner, taps, state_size, epsilon } = sizes;
    // Files keep the number of heads under Mamba-1's key for the rank.
    let heads = keys.divisor("ssm.time_step_rank", "inner_size", inner)?;
    let groups = keys.divisor("ssm.group_count", "time_step_rank", heads)?;
    let selector = groups * state_size;

    let parts = [inner, inner, selector, selector, heads];
    let [gate, x, b, c, dt] = split(&take("ssm_in.weight", &[width, parts.iter().sum()])?, parts)?
        .map(|part| p.matmul(input, &part));

    let (parts, channels) = ([inner, selector, selector], inner + 2 * selector);
    let kernels = split(&take("ssm_conv1d.weight", &[taps, channels])?, parts)?;
    let biases = split(&take("ssm_conv1d.bias", &[channels])?, parts)?;
    let [x, b, c] = std::array::from_fn(|part| p.conv([x, b, c][part], &kernels[part], &biases[part]));

    let weights = ScanWeights {
        a: &take("ssm_a", &[1, heads])?,
        dt_bias: &take("ssm_dt.bias", &[heads])?,
        d: &take("ssm_d", &[1, heads])?,
    };
    let y = p.scan(
        ScanInputs { x, dt, b, c },
        weights,
        Scan { heads, head_size: inner / heads, state_size, groups },
    );
    let gated = p.glu(gate, y, Activation::Silu);
    Ok(p.group_norm(gated, &take("ssm_norm.weight", &[inner / groups, groups])?, epsilon))
}

fn ones(size: usize) -> Tensor {
    Tensor::new(format!("ones.{size}"), &[size], TensorType::F32, 1_f32.to_le_bytes().repeat(size))
}
