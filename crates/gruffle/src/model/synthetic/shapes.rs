//! The keys and tensors of each synthetic model.

use gruffle_core::TensorType::{self, F16, F32};
use gruffle_gguf::Value;

type Draft = fn() -> Design;

pub const SHAPES: &[(&str, Draft)] = &[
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
/// With these, a state fades over about twenty tokens.
const RATE: Fill = Fill::Constant(-1.0);
const STEP_BIAS: Fill = Fill::Constant(-3.0);

/// A model without its numbers.
pub struct Design {
    pub architecture: &'static str,
    pub layers: usize,
    pub vocabulary: usize,
    pub keys: Vec<(&'static str, Value)>,
    pub parts: Vec<Part>,
}

pub struct Part {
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

impl Design {
    /// With `tied`, the embeddings give the logits too.
    fn new(architecture: &'static str, [layers, width, vocabulary]: [usize; 3], tied: bool) -> Self {
        let keys = vec![("attention.layer_norm_rms_epsilon", 1e-5_f32.into())];
        let mut design = Self { architecture, layers, vocabulary, keys, parts: Vec::new() };
        design.sizes(&[("context_length", 131_072), ("block_count", layers), ("embedding_length", width)]);
        let ends = if tied {
            &[("token_embd", "output")][..]
        } else {
            &[("token_embd", "token_embd"), ("output", "output")]
        };
        for &(name, role) in ends {
            design.add(format!("{name}.weight"), &[width, vocabulary], Fill::Mixed { role, layer: 0 });
        }
        design.add("output_norm.weight".into(), &[width], ONES);
        design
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
        self.parts.push(Part { name, shape: shape.to_vec(), fill });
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
    /// All but the layers. `turning` elements of each head turn with the position.
    fn design(self, architecture: &'static str, turning: usize) -> Design {
        let mut design = Design::new(architecture, [self.layers, self.width, self.vocabulary], false);
        design.keys.push(("rope.freq_base", 500_000.0_f32.into()));
        design.sizes(&[
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
            ("rope.dimension_count", turning),
        ]);
        design
    }

    fn attention(self) -> [(&'static str, [usize; 2]); 4] {
        let (width, queries, keys) =
            (self.width, self.heads * self.head_size, self.kv_heads * self.head_size);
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

fn llama(shape: Transformer) -> Design {
    dense("llama", shape)
}

fn qwen3(shape: Transformer) -> Design {
    let mut design = dense("qwen3", shape);
    (0..shape.layers).for_each(|layer| design.norms(layer, &HEAD_NORMS, shape.head_size));
    design
}

fn qwen3_moe() -> Design {
    let shape @ Transformer { width, .. } =
        Transformer { layers: 48, width: 2048, hidden: 768, kv_heads: 4, ..QWEN3_4B };
    let (mut design, experts) = (shape.design("qwen3moe", shape.head_size), 128);
    design.sizes(&[
        ("expert_count", experts),
        ("expert_used_count", 8),
        ("expert_feed_forward_length", shape.hidden),
    ]);
    for layer in 0..shape.layers {
        design.matrices(layer, &shape.attention());
        design.norms(layer, &HEAD_NORMS, shape.head_size);
        design.norms(layer, &["attn_norm", "ffn_norm"], width);
        design.others(layer, &[("ffn_gate_inp.weight", &[width, experts], Fill::Random(F32))]);
        for (role, [columns, rows]) in shape.feed_forward() {
            design.add(
                format!("blk.{layer}.{role}_exps.weight"),
                &[columns, rows, experts],
                Fill::Mixed { role, layer },
            );
        }
    }
    design
}

fn dense(architecture: &'static str, shape: Transformer) -> Design {
    let mut design = shape.design(architecture, shape.head_size);
    for layer in 0..shape.layers {
        design.matrices(layer, &shape.attention());
        design.matrices(layer, &shape.feed_forward());
        design.norms(layer, &["attn_norm", "ffn_norm"], shape.width);
    }
    design
}

fn qwen35() -> Design {
    let shape @ Transformer { width, .. } = Transformer {
        hidden: 12288,
        heads: 16,
        kv_heads: 4,
        head_size: 256,
        vocabulary: 248_320,
        ..LLAMA3_8B
    };
    let (interval, key_heads, heads, state) = (4, 16, 32, 128);
    let (inner, convolved) = (heads * state, (2 * key_heads + heads) * state);
    let mut design = shape.design("qwen35", 64);
    design.keys.push(("rope.dimension_sections", vec![11_i32, 11, 10, 0].into()));
    design.state_sizes(inner, state, heads);
    design.sizes(&[("ssm.group_count", key_heads), ("full_attention_interval", interval)]);
    for layer in 0..shape.layers {
        if (layer + 1) % interval == 0 {
            let [(name, [_, queries]), k, v, output] = shape.attention();
            design.matrices(layer, &[(name, [width, 2 * queries]), k, v, output]);
            design.norms(layer, &HEAD_NORMS, shape.head_size);
        } else {
            design.matrices(
                layer,
                &[
                    ("attn_qkv", [width, convolved]),
                    ("attn_gate", [width, inner]),
                    ("ssm_alpha", [width, heads]),
                    ("ssm_beta", [width, heads]),
                    ("ssm_out", [inner, width]),
                ],
            );
            design.others(
                layer,
                &[
                    ("ssm_conv1d.weight", &[TAPS, convolved], Fill::Random(F32)),
                    ("ssm_dt.bias", &[heads], STEP_BIAS),
                    ("ssm_a", &[heads], RATE),
                    ("ssm_norm.weight", &[state], ONES),
                ],
            );
        }
        design.matrices(layer, &shape.feed_forward());
        design.norms(layer, &["attn_norm", "post_attention_norm"], width);
    }
    design
}

const MAMBA_WIDTH: usize = 2560;
const MAMBA_INNER: usize = 2 * MAMBA_WIDTH;

/// What both generations have. `projected` is the width of the input projection, and `convolved` the part of it
/// that goes through the convolution.
fn mamba_stack(
    architecture: &'static str,
    vocabulary: usize,
    [state, rank, projected, convolved]: [usize; 4],
) -> Design {
    let mut design = Design::new(architecture, [64, MAMBA_WIDTH, vocabulary], true);
    design.sizes(&[("feed_forward_length", 0), ("attention.head_count", 0)]);
    design.state_sizes(MAMBA_INNER, state, rank);
    for layer in 0..design.layers {
        design.matrices(
            layer,
            &[("ssm_in", [MAMBA_WIDTH, projected]), ("ssm_out", [MAMBA_INNER, MAMBA_WIDTH])],
        );
        design.others(
            layer,
            &[
                ("attn_norm.weight", &[MAMBA_WIDTH], ONES),
                ("ssm_conv1d.weight", &[TAPS, convolved], Fill::Random(F32)),
                ("ssm_conv1d.bias", &[convolved], Fill::Random(F32)),
            ],
        );
    }
    design
}

fn mamba() -> Design {
    let (inner, state, rank) = (MAMBA_INNER, 16, 160);
    let mut design = mamba_stack("mamba", 50_280, [state, rank, 2 * inner, inner]);
    for layer in 0..design.layers {
        design.matrices(layer, &[("ssm_x", [inner, rank + 2 * state])]);
        design.others(
            layer,
            &[
                ("ssm_dt.weight", &[rank, inner], Fill::Random(F16)),
                ("ssm_dt.bias", &[inner], STEP_BIAS),
                ("ssm_a", &[state, inner], RATE),
                ("ssm_d", &[inner], ONES),
            ],
        );
    }
    design
}

fn mamba2() -> Design {
    let (inner, state, heads) = (MAMBA_INNER, 128, 80);
    let convolved = inner + 2 * state;
    let mut design = mamba_stack("mamba2", 50_288, [state, heads, inner + convolved + heads, convolved]);
    design.sizes(&[("ssm.group_count", 1)]);
    for layer in 0..design.layers {
        design.others(
            layer,
            &[
                ("ssm_dt.bias", &[heads], STEP_BIAS),
                ("ssm_a", &[1, heads], RATE),
                ("ssm_d", &[1, heads], ONES),
                ("ssm_norm.weight", &[inner, 1], ONES),
            ],
        );
    }
    design
}
