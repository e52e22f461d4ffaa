//! The cases, with a file for each family of ops.

pub mod attention;
pub mod elementwise;
pub mod experts;
mod layer;
mod matmul;
mod mixer;
mod mixture;
mod prologue;
pub mod recurrent;
mod sample;

use crate::case::{Case, Cases};

/// The names that [`Case::op`] takes. A `layer` is several ops that a back end may fuse.
pub const OPS: &[&str] = &[
    "embed",
    "rms_norm",
    "matmul",
    "add",
    "bias",
    "scale",
    "soft_cap",
    "glu",
    "gelu_gate",
    "relu_gate",
    "sigmoid_gate",
    "multiply",
    "clamped_gate",
    "columns",
    "rope",
    "attention",
    "sliding_window",
    "attention_sinks",
    "shared_attention",
    "group_norm",
    "conv",
    "linear_conv",
    "scan",
    "delta",
    "route",
    "expert_matmul",
    "expert_bias",
    "expert_scale",
    "combine",
    "sample",
    "layer",
];

/// Lists every case. A case's data is made only when it runs.
pub fn cases() -> Vec<Case> {
    let mut cases = Cases(Vec::new());
    for add in [
        elementwise::cases,
        matmul::cases,
        attention::cases,
        recurrent::cases,
        mixer::cases,
        experts::cases,
        sample::cases,
        prologue::cases,
        mixture::cases,
        layer::cases,
    ] {
        add(&mut cases);
    }
    cases.0
}
