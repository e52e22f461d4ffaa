use gruffle_core::TensorType::{F32, Q4_0, Q8_0};
use gruffle_core::{Attention, Pairing, ProgramBuilder, Rope, Tensor, TensorType};
use insta::assert_snapshot;

use super::*;

const WIDTH: usize = 64;

fn square(name: &str, kind: TensorType) -> Tensor {
    Tensor::new(name, &[WIDTH, WIDTH], kind, vec![0; kind.bytes(&[WIDTH, WIDTH]).unwrap()])
}

fn norm(b: &mut ProgramBuilder, x: Value) -> Value {
    b.rms_norm(x, &Tensor::new("gain", &[WIDTH], F32, vec![0; 4 * WIDTH]), 1e-5)
}

fn gated(b: &mut ProgramBuilder, x: Value, up: TensorType) -> Value {
    let [gate, up] = [("gate", Q4_0), ("up", up)].map(|(name, kind)| b.matmul(x, &square(name, kind)));
    b.glu(gate, up, Activation::Silu)
}

fn plan(fusion: bool, body: impl FnOnce(&mut ProgramBuilder, Value) -> Value) -> String {
    let mut b = ProgramBuilder::default();
    let x = b.embed(&square("table", F32));
    let x = body(&mut b, x);
    let logits = b.select_outputs(x);
    Plan::new(&b.finish(logits), fusion).to_string()
}

fn layer(b: &mut ProgramBuilder, x: Value) -> Value {
    let rope = Rope { head_size: 32, frequencies: vec![1.0; 16], magnitude: 1.0, pairing: Pairing::Adjacent };
    let normed = norm(b, x);
    let [q, k, v] =
        [("q", Q4_0), ("k", Q4_0), ("v", Q8_0)].map(|(name, kind)| b.matmul(normed, &square(name, kind)));
    let [q, k] = [q, k].map(|x| b.rope(x, &rope));
    let attended = b.attention(q, k, v, Attention { heads: 2, kv_heads: 2, head_size: 32, scale: 1.0 });
    let update = b.matmul(attended, &square("output", Q4_0));
    let x = b.add(x, update);
    let normed = norm(b, x);
    let product = gated(b, normed, Q4_0);
    let update = b.matmul(product, &square("down", Q8_0));
    b.add(x, update)
}

#[test]
fn a_llama_layer_is_five_stages() {
    assert_snapshot!(plan(true, layer), @r"
    b0 = Embed()
    cache 0 = Rope([q, k, v] * RmsNorm(b0))
    packed = Attend(cache 0)
    b0 += output * packed
    packed = Glu([gate, up] * RmsNorm(b0))
    b0 += down * packed
    b1 = SelectOutputs(b0)
    ");
}

#[test]
fn without_fusion_each_op_is_a_stage() {
    assert_snapshot!(plan(false, layer), @r"
    b0 = Embed()
    b1 = RmsNorm(b0)
    b2 = q * b1
    b3 = k * b1
    b4 = v * b1
    b1 = Rope(b2)
    b2 = Rope(b3)
    cache 0 = b1, b2, b4
    b1 = Attend(cache 0)
    b2 = output * b1
    b1 = Add(b0, b2)
    b0 = RmsNorm(b1)
    b2 = gate * b0
    b3 = up * b0
    b0 = Glu(b2, b3)
    b2 = down * b0
    b0 = Add(b1, b2)
    b5 = SelectOutputs(b0)
    ");
}

#[test]
fn a_gate_and_an_up_of_two_formats_stay_apart() {
    let text = plan(true, |b, x| {
        let product = gated(b, x, Q8_0);
        b.matmul(product, &square("down", Q4_0))
    });
    assert!(text.contains("b0 = Glu(b1, b2)"), "{text}");
}

#[test]
fn a_sum_is_not_changed_in_place_while_it_is_read() {
    let by_its_own_matmul = plan(true, |b, x| {
        let normed = norm(b, x);
        let update = b.matmul(normed, &square("w", Q4_0));
        b.add(x, update)
    });
    let afterwards = plan(true, |b, x| {
        let other = b.embed(&square("other", F32));
        let update = b.matmul(other, &square("w", Q4_0));
        let sum = b.add(x, update);
        b.add(sum, x)
    });
    for text in [by_its_own_matmul, afterwards] {
        assert!(!text.contains("+="), "{text}");
    }
}

#[test]
fn one_packed_value_never_overwrites_another() {
    let text = plan(true, |b, x| {
        let products = [(); 2].map(|()| gated(b, x, Q4_0));
        let [first, second] = products.map(|product| b.matmul(product, &square("down", Q4_0)));
        b.add(first, second)
    });
    assert_eq!(text.matches("packed = ").count(), 1, "{text}");
}
