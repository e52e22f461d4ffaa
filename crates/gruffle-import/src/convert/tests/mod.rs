mod folder;
mod mixes;
mod output;
mod vocabulary;
mod weights;

use std::fmt::Debug;

use gruffle_core::formats::dequantize;
use gruffle_gguf::Tensor;

use super::Result;

fn widened(tensor: &Tensor) -> Vec<f32> {
    let mut weights = vec![0.0; tensor.rows() * tensor.columns()];
    dequantize(tensor.kind, &tensor.data, &mut weights);
    weights
}

#[track_caller]
fn assert_fails(result: Result<impl Debug>, cause: &str) {
    let error = result.expect_err(cause).to_string();
    assert!(error.contains(cause), "expected {cause:?} in: {error}");
}
