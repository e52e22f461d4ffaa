//! The keys and tensors of each synthetic model.

use gruffle_core::TensorType::{self, F16, F32};
use gruffle_gguf::Value;

type MakeSpec = fn() -> ModelSpec;

pub const SHAPES: &[(&str, MakeSpec)] = &[
    ("tiny", || llama(TINY)),
    ("llama3-1b", || {
        llama(Transformer { layers: 16, width: 2048, hidden: 8192, head_size: 64, ..LLAMA3_8B })
    }),
    ("llama3-8b", || llama(LLAMA3_8B)),
    ("llama3-70b", || llama(Transformer { layers: 80, width: 8192, hidden: 28672, heads: 64, ..LLAMA3_8B })),
    ("qwen3-4b", || qwen3(QWEN3_4B)),
    ("qwen3-30b-a3b", qwen3_moe),
    ("qwen35-9b", qwen35),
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

const TAPS: usize = 4;
const HEAD_NORMS: [&str; 2] = ["attn_q_norm", "attn_k_norm"];
const ONES: Fill = Fill::Constant(1.0);
/// With this decay rate and [`STEP_BIAS`], a recurrent state decays over about twenty tokens.
const RATE: Fill = Fill::Constant(-1.0);
const STEP_BIAS: Fill = Fill::Constant(-3.0);

/// A model's keys and the shapes of its tensors, without any weights.
pub struct ModelSpec {
    pub architecture: &'static str,
    pub layers: usize,
    pub vocabulary: usize,
    pub keys: Vec<(&'static str, Value)>,
    pub tensors: Vec<TensorSpec>,
}

pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
    pub fill: Fill,
}

#[derive(Clone, Copy)]
pub enum Fill {
    /// Random, in the type that the chosen mix gives a matrix of this role.
    Mixed {
        role: &'static str,
        layer: usize,
    },
    Random(TensorType),
    Constant(f32),
}

impl ModelSpec {
    /// With `tied`, the embeddings give the logits too.
    fn new(architecture: &'static str, [layers, width, vocabulary]: [usize; 3], tied: bool) -> Self {
        let keys = vec![("attention.layer_norm_rms_epsilon", 1e-5_f32.into())];
        let mut spec = Self { architecture, layers, vocabulary, keys, tensors: Vec::new() };
        spec.sizes(&[("context_length", 131_072), ("block_count", layers), ("embedding_length", width)]);
        let ends = if tied {
            &[("token_embd", "output")][..]
        } else {
            &[("token_embd", "token_embd"), ("output", "output")]
        };
        for &(name, role) in ends {
            spec.add(format!("{name}.weight"), &[width, vocabulary], Fill::Mixed { role, layer: 0 });
        }
        spec.add("output_norm.weight".into(), &[width], ONES);
        spec
    }

    fn sizes(&mut self, sizes: &[(&'static str, usize)]) {
        self.keys.extend(sizes.iter().map(|&(key, size)| (key, (size as u32).into())));
    }

    fn state_sizes(&mut self, inner: usize, state: usize, rank: usize) {
        self.sizes(&[
            ("ssm.conv_kernel", TAPS),
            ("ssm.inner_size", inner),
            ("ssm.state_size", state),
            ("ssm.time_step_rank", rank),
        ]);
    }

    fn add(&mut self, name: String, shape: &[usize], fill: Fill) {
        self.tensors.push(TensorSpec { name, shape: shape.to_vec(), fill });
    }

    fn matrices(&mut self, layer: usize, matrices: &[(&'static str, [usize; 2])]) {
        for &(role, shape) in matrices {
            self.add(format!("blk.{layer}.{role}.weight"), &shape, Fill::Mixed { role, layer });
        }
    }

    fn norms(&mut self, layer: usize, names: &[&str], size: usize) {
        names.iter().for_each(|name| self.add(format!("blk.{layer}.{name}.weight"), &[size], ONES));
    }

    fn others(&mut self, layer: usize, tensors: &[(&str, &[usize], Fill)]) {
        for &(name, shape, fill) in tensors {
            self.add(format!("blk.{layer}.{name}"), shape, fill);
        }
    }
}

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
        let mut spec = ModelSpec::new(architecture, [self.layers, self.width, self.vocabulary], false);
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
    let shape @ Transformer { width, .. } =
        Transformer { layers: 48, width: 2048, hidden: 768, kv_heads: 4, ..QWEN3_4B };
    let mut spec = shape.spec("qwen3moe", shape.head_size);
    let experts = 128;
    spec.sizes(&[
        ("expert_count", experts),
        ("expert_used_count", 8),
        ("expert_feed_forward_length", shape.hidden),
    ]);
    for layer in 0..shape.layers {
        spec.matrices(layer, &shape.attention());
        spec.norms(layer, &HEAD_NORMS, shape.head_size);
        spec.norms(layer, &["attn_norm", "ffn_norm"], width);
        spec.others(layer, &[("ffn_gate_inp.weight", &[width, experts], Fill::Random(F32))]);
        for (role, [columns, rows]) in shape.feed_forward() {
            spec.add(
                format!("blk.{layer}.{role}_exps.weight"),
                &[columns, rows, experts],
                Fill::Mixed { role, layer },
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

fn qwen35() -> ModelSpec {
    let shape @ Transformer { width, .. } = Transformer {
        hidden: 12288,
        heads: 16,
        kv_heads: 4,
        head_size: 256,
        vocabulary: 248_320,
        ..LLAMA3_8B
    };
    let interval = 4;
    let key_heads = 16;
    let heads = 32;
    let state = 128;
    let inner = heads * state;
    let convolved = (2 * key_heads + heads) * state;
    let mut spec = shape.spec("qwen35", 64);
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
        spec.matrices(layer, &shape.feed_forward());
        spec.norms(layer, &["attn_norm", "post_attention_norm"], width);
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
