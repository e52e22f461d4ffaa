//! The keys and tensors of each synthetic model.

use gruffle_core::TensorType::{F16, F32, Q8_0};

use super::spec::{Fill, ModelSpec, ONES, TAPS};

type MakeSpec = fn() -> ModelSpec;

pub const SHAPES: &[(&str, MakeSpec)] = &[
    ("tiny", || llama(TINY)),
    ("llama3-1b", || {
        llama(Transformer { layers: 16, width: 2048, hidden: 8192, head_size: 64, ..LLAMA3_8B })
    }),
    ("llama3-8b", || llama(LLAMA3_8B)),
    ("llama3-70b", || llama(Transformer { layers: 80, width: 8192, hidden: 28672, heads: 64, ..LLAMA3_8B })),
    ("mistral-24b", || {
        llama(Transformer { layers: 40, width: 5120, hidden: 32768, vocabulary: 131_072, ..LLAMA3_8B })
    }),
    ("qwen3-4b", || qwen3(QWEN3_4B)),
    ("qwen3-30b-a3b", qwen3_moe),
    ("qwen35-9b", || qwen35(QWEN35_9B, 32, None)),
    ("qwen35-27b", || {
        qwen35(Transformer { layers: 64, width: 5120, hidden: 17408, heads: 24, ..QWEN35_9B }, 48, None)
    }),
    ("qwen35-35b-a3b", || {
        qwen35(Transformer { layers: 40, width: 2048, hidden: 512, kv_heads: 2, ..QWEN35_9B }, 32, Some(256))
    }),
    ("gemma3-12b", || gemma3(GEMMA3_12B)),
    ("gemma4-31b", || gemma4(GEMMA4_31B, 4, None)),
    ("gemma4-26b-a4b", || {
        gemma4(
            Transformer { layers: 30, width: 2816, hidden: 2112, heads: 16, kv_heads: 8, ..GEMMA4_31B },
            2,
            Some([128, 704]),
        )
    }),
    ("gpt-oss-20b", gpt_oss),
    ("mamba-2.8b", mamba),
    ("mamba2-2.7b", mamba2),
];

const TINY: Transformer =
    Transformer { layers: 2, width: 256, hidden: 512, heads: 4, kv_heads: 2, head_size: 64, vocabulary: 320 };
const LLAMA3_8B: Transformer = Transformer {
    layers: 32,
    width: 4096,
    hidden: 14336,
    heads: 32,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 128_256,
};

const QWEN3_4B: Transformer =
    Transformer { layers: 36, width: 2560, hidden: 9728, vocabulary: 151_936, ..LLAMA3_8B };
const QWEN35_9B: Transformer =
    Transformer { hidden: 12288, heads: 16, kv_heads: 4, head_size: 256, vocabulary: 248_320, ..LLAMA3_8B };
const GEMMA3_12B: Transformer = Transformer {
    layers: 48,
    width: 3840,
    hidden: 15360,
    heads: 16,
    kv_heads: 8,
    head_size: 256,
    vocabulary: 262_208,
};
const GEMMA4_31B: Transformer = Transformer {
    layers: 60,
    width: 5376,
    hidden: 21504,
    heads: 32,
    kv_heads: 16,
    head_size: 256,
    vocabulary: 262_144,
};

const SANDWICH_NORMS: [&str; 4] = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"];
const HEAD_NORMS: [&str; 2] = ["attn_q_norm", "attn_k_norm"];
/// With this decay rate and [`STEP_BIAS`], a recurrent state decays over about twenty tokens.
const RATE: Fill = Fill::Constant(-1.0);
const STEP_BIAS: Fill = Fill::Constant(-3.0);

#[derive(Clone, Copy)]
struct Transformer {
    layers: usize,
    width: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    vocabulary: usize,
}

impl Transformer {
    /// The keys and the tensors outside the layers. RoPE rotates `rotary_dims` elements of each head.
    fn spec(self, architecture: &'static str, rotary_dims: usize) -> ModelSpec {
        let tied = architecture.starts_with("gemma");
        let mut spec = ModelSpec::new(architecture, [self.layers, self.width, self.vocabulary], tied);
        spec.keys.push(("rope.freq_base", 500_000.0_f32.into()));
        spec.sizes(&[
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
            ("rope.dimension_count", rotary_dims),
        ]);
        spec
    }

    fn attention(self) -> [(&'static str, [usize; 2]); 4] {
        let width = self.width;
        let queries = self.heads * self.head_size;
        let keys = self.kv_heads * self.head_size;
        [
            ("attn_q", [width, queries]),
            ("attn_k", [width, keys]),
            ("attn_v", [width, keys]),
            ("attn_output", [queries, width]),
        ]
    }

    fn feed_forward(self) -> [(&'static str, [usize; 2]); 3] {
        let Self { width, hidden, .. } = self;
        [("ffn_gate", [width, hidden]), ("ffn_up", [width, hidden]), ("ffn_down", [hidden, width])]
    }
}

fn llama(shape: Transformer) -> ModelSpec {
    dense("llama", shape)
}

fn qwen3(shape: Transformer) -> ModelSpec {
    let mut spec = dense("qwen3", shape);
    (0..shape.layers).for_each(|layer| spec.norms(layer, &HEAD_NORMS, shape.head_size));
    spec
}

fn qwen3_moe() -> ModelSpec {
    let shape = Transformer { layers: 48, width: 2048, hidden: 768, kv_heads: 4, ..QWEN3_4B };
    let mut spec = shape.spec("qwen3moe", shape.head_size);
    let experts = 128;
    spec.expert_sizes(experts, 8, shape.hidden);
    for layer in 0..shape.layers {
        spec.matrices(layer, &shape.attention());
        spec.norms(layer, &HEAD_NORMS, shape.head_size);
        spec.norms(layer, &["attn_norm", "ffn_norm"], shape.width);
        spec.experts(layer, experts, &shape.feed_forward());
    }
    spec
}

/// As in the published files, only the experts take the chosen type, and the other matrices are Q8_0.
fn gpt_oss() -> ModelSpec {
    let shape = Transformer {
        layers: 24,
        width: 2880,
        hidden: 2880,
        heads: 64,
        kv_heads: 8,
        head_size: 64,
        vocabulary: 201_088,
    };
    let mut spec = shape.spec("gpt-oss", shape.head_size);
    let experts = 32;
    spec.expert_sizes(experts, 4, shape.hidden);
    spec.sizes(&[("attention.sliding_window", 128), ("rope.scaling.original_context_length", 4096)]);
    spec.keys.extend([("rope.scaling.type", "yarn".into()), ("rope.scaling.factor", 32.0_f32.into())]);
    for layer in 0..shape.layers {
        spec.matrices(layer, &shape.attention());
        spec.norms(layer, &["attn_norm", "post_attention_norm"], shape.width);
        spec.norms(layer, &["attn_sinks"], shape.heads);
        spec.experts(layer, experts, &shape.feed_forward());
    }
    let mut biases = Vec::new();
    for tensor in &mut spec.tensors {
        if matches!(tensor.fill, Fill::Mixed { .. }) && !tensor.name.contains("_exps") {
            tensor.fill = Fill::Random(Q8_0);
        }
        if tensor.name.starts_with("blk.") && tensor.shape.len() > 1 {
            biases.push((tensor.name.replace(".weight", ".bias"), tensor.shape[1..].to_vec()));
        }
    }
    biases.into_iter().for_each(|(name, shape)| spec.add(name, &shape, Fill::Random(F32)));
    spec
}

fn gemma3(shape: Transformer) -> ModelSpec {
    let mut spec = shape.spec("gemma3", shape.head_size);
    spec.sizes(&[("attention.sliding_window", 1024)]);
    spec.keys.push(("rope.freq_base_swa", 10_000.0_f32.into()));
    for layer in 0..shape.layers {
        spec.matrices(layer, &shape.attention());
        spec.matrices(layer, &shape.feed_forward());
        spec.norms(layer, &SANDWICH_NORMS, shape.width);
        spec.norms(layer, &HEAD_NORMS, shape.head_size);
    }
    spec
}

/// Each sixth layer is global, with heads of 512 whose keys are their values. `experts` has their number and size.
fn gemma4(local: Transformer, global_kv_heads: usize, experts: Option<[usize; 2]>) -> ModelSpec {
    let global = Transformer { head_size: 512, kv_heads: global_kv_heads, ..local };
    let width = local.width;
    let is_local = Vec::from_iter((1..=local.layers).map(|number| number % 6 != 0));
    let shapes = Vec::from_iter(is_local.iter().map(|&is_local| if is_local { local } else { global }));
    let mut spec = global.spec("gemma4", global.head_size);
    spec.sizes(&[
        ("attention.sliding_window", 1024),
        ("attention.key_length_swa", local.head_size),
        ("attention.value_length_swa", local.head_size),
        ("rope.dimension_count_swa", local.head_size),
    ]);
    spec.keys.extend([
        ("attention.head_count_kv", Vec::from_iter(shapes.iter().map(|shape| shape.kv_heads as i32)).into()),
        ("attention.sliding_window_pattern", is_local.clone().into()),
        ("rope.freq_base_swa", 10_000.0_f32.into()),
        ("final_logit_softcapping", 30.0_f32.into()),
    ]);
    spec.add("rope_freqs.weight".into(), &[global.head_size / 2], ONES);
    if let Some([count, hidden]) = experts {
        spec.expert_sizes(count, 8, hidden);
    }
    for (layer, shape) in shapes.into_iter().enumerate() {
        let [q, k, v, output] = shape.attention();
        spec.matrices(layer, &[q, k, output]);
        spec.matrices(layer, is_local[layer].then_some(v).as_slice());
        spec.matrices(layer, &shape.feed_forward());
        spec.norms(layer, &SANDWICH_NORMS, width);
        spec.norms(layer, &["attn_k_norm"], shape.head_size);
        // Gemma 4 does not scale its scores, so the queries' norm must.
        let small = Fill::Constant((shape.head_size as f32).sqrt().recip());
        spec.others(
            layer,
            &[
                ("attn_q_norm.weight", &[shape.head_size], small),
                ("layer_output_scale.weight", &[1], Fill::Constant(0.9)),
            ],
        );
        if let Some([count, hidden]) = experts {
            spec.experts(
                layer,
                count,
                &[("ffn_gate_up", [width, 2 * hidden]), ("ffn_down", [hidden, width])],
            );
            spec.norms(layer, &["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], width);
            spec.others(
                layer,
                &[
                    ("ffn_down_exps.scale", &[count], ONES),
                    ("ffn_gate_inp.scale", &[width], Fill::Constant(30.0)),
                ],
            );
        }
    }
    spec
}

fn dense(architecture: &'static str, shape: Transformer) -> ModelSpec {
    let mut spec = shape.spec(architecture, shape.head_size);
    for layer in 0..shape.layers {
        spec.matrices(layer, &shape.attention());
        spec.matrices(layer, &shape.feed_forward());
        spec.norms(layer, &["attn_norm", "ffn_norm"], shape.width);
    }
    spec
}

/// The DeltaNet layers have so many `heads` of values. Any experts have a shared one beside them.
fn qwen35(shape: Transformer, heads: usize, experts: Option<usize>) -> ModelSpec {
    let Transformer { width, hidden, .. } = shape;
    let interval = 4;
    let key_heads = 16;
    let state = 128;
    let inner = heads * state;
    let convolved = (2 * key_heads + heads) * state;
    let mut spec = shape.spec(if experts.is_some() { "qwen35moe" } else { "qwen35" }, 64);
    if let Some(count) = experts {
        spec.expert_sizes(count, 8, hidden);
        spec.sizes(&[("expert_shared_feed_forward_length", hidden)]);
    }
    spec.keys.push(("rope.dimension_sections", vec![11_i32, 11, 10, 0].into()));
    spec.state_sizes(inner, state, heads);
    spec.sizes(&[("ssm.group_count", key_heads), ("full_attention_interval", interval)]);
    for layer in 0..shape.layers {
        if (layer + 1) % interval == 0 {
            let [(name, [_, queries]), k, v, output] = shape.attention();
            spec.matrices(layer, &[(name, [width, 2 * queries]), k, v, output]);
            spec.norms(layer, &HEAD_NORMS, shape.head_size);
        } else {
            spec.matrices(
                layer,
                &[
                    ("attn_qkv", [width, convolved]),
                    ("attn_gate", [width, inner]),
                    ("ssm_alpha", [width, heads]),
                    ("ssm_beta", [width, heads]),
                    ("ssm_out", [inner, width]),
                ],
            );
            spec.others(
                layer,
                &[
                    ("ssm_conv1d.weight", &[TAPS, convolved], Fill::Random(F32)),
                    ("ssm_dt.bias", &[heads], STEP_BIAS),
                    ("ssm_a", &[heads], RATE),
                    ("ssm_norm.weight", &[state], ONES),
                ],
            );
        }
        spec.norms(layer, &["attn_norm", "post_attention_norm"], width);
        let Some(count) = experts else {
            spec.matrices(layer, &shape.feed_forward());
            continue;
        };
        spec.experts(layer, count, &shape.feed_forward());
        spec.matrices(
            layer,
            &[
                ("ffn_gate_shexp", [width, hidden]),
                ("ffn_up_shexp", [width, hidden]),
                ("ffn_down_shexp", [hidden, width]),
            ],
        );
        spec.others(layer, &[("ffn_gate_inp_shexp.weight", &[width], Fill::Random(F32))]);
    }
    spec
}

const MAMBA_WIDTH: usize = 2560;
const MAMBA_INNER: usize = 2 * MAMBA_WIDTH;

/// The keys and tensors that Mamba and Mamba-2 share. `projected` is the width of the input projection, and `convolved`
/// the part of it that goes through the convolution.
fn mamba_stack(
    architecture: &'static str,
    vocabulary: usize,
    [state, rank, projected, convolved]: [usize; 4],
) -> ModelSpec {
    let mut spec = ModelSpec::new(architecture, [64, MAMBA_WIDTH, vocabulary], true);
    spec.sizes(&[("feed_forward_length", 0), ("attention.head_count", 0)]);
    spec.state_sizes(MAMBA_INNER, state, rank);
    for layer in 0..spec.layers {
        spec.matrices(
            layer,
            &[("ssm_in", [MAMBA_WIDTH, projected]), ("ssm_out", [MAMBA_INNER, MAMBA_WIDTH])],
        );
        spec.others(
            layer,
            &[
                ("attn_norm.weight", &[MAMBA_WIDTH], ONES),
                ("ssm_conv1d.weight", &[TAPS, convolved], Fill::Random(F32)),
                ("ssm_conv1d.bias", &[convolved], Fill::Random(F32)),
            ],
        );
    }
    spec
}

fn mamba() -> ModelSpec {
    let inner = MAMBA_INNER;
    let state = 16;
    let rank = 160;
    let mut spec = mamba_stack("mamba", 50_280, [state, rank, 2 * inner, inner]);
    for layer in 0..spec.layers {
        spec.matrices(layer, &[("ssm_x", [inner, rank + 2 * state])]);
        spec.others(
            layer,
            &[
                ("ssm_dt.weight", &[rank, inner], Fill::Random(F16)),
                ("ssm_dt.bias", &[inner], STEP_BIAS),
                ("ssm_a", &[state, inner], RATE),
                ("ssm_d", &[inner], ONES),
            ],
        );
    }
    spec
}

fn mamba2() -> ModelSpec {
    let inner = MAMBA_INNER;
    let state = 128;
    let heads = 80;
    let convolved = inner + 2 * state;
    let mut spec = mamba_stack("mamba2", 50_288, [state, heads, inner + convolved + heads, convolved]);
    spec.sizes(&[("ssm.group_count", 1)]);
    for layer in 0..spec.layers {
        spec.others(
            layer,
            &[
                ("ssm_dt.bias", &[heads], STEP_BIAS),
                ("ssm_a", &[1, heads], RATE),
                ("ssm_d", &[1, heads], ONES),
                ("ssm_norm.weight", &[inner, 1], ONES),
            ],
        );
    }
    spec
}
