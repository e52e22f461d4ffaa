use super::*;
use crate::{Activation, Op, ProgramBuilder, RouteWeights, Scoring, Tensor, TensorType};

/// An embedding, layers of a norm, a router and two experts' matmuls, and a head.
fn mixture(layers: usize) -> Program {
    let zeros = |name: String, shape: &[usize]| {
        Tensor::new(name, shape, TensorType::F32, vec![0; 4 * shape.iter().product::<usize>()])
    };
    let (mut b, row) = (ProgramBuilder::default(), zeros("row".into(), &[4]));
    let mut x = b.embed(&zeros("table".into(), &[4, 9]));
    for layer in 0..layers {
        b.mark_layer();
        let normed = b.rms_norm(x, &row, 1e-5);
        let logits = b.matmul(normed, &zeros(format!("{layer}.router"), &[4, 4]));
        let route = b.route(logits, RouteWeights { bias: &row, gain: &row }, Scoring::Softmax, 2);
        let up = b.expert_matmul(normed, route, &zeros(format!("{layer}.up"), &[4, 8, 4]), None);
        let gated = b.glu(up, up, Activation::Silu);
        let down = b.expert_matmul(gated, route, &zeros(format!("{layer}.down"), &[8, 4, 4]), None);
        let update = b.combine(down, route);
        x = b.add(x, update);
    }
    b.mark_layer();
    let logits = b.select_outputs(x);
    b.finish(logits)
}

/// A letter for each op: `h` on the host, or its GPU's number.
fn homes(placement: &Placement, course: Course) -> String {
    let letter = |home| match home {
        Home::Host => "h".into(),
        Home::Gpu(gpu) => gpu.to_string(),
    };
    placement.homes(&mixture(3), course).into_iter().map(letter).collect()
}

fn placement(spill: Spill, gpu_layers: &[usize], streamed: usize) -> Placement {
    Placement { spill, gpu_layers: gpu_layers.into(), logits_gpu: 1, streamed, long_from: 8 }
}

#[test]
fn each_depth_of_spilling_takes_its_ops_to_the_host() {
    let spill = Spill { embeddings: true, experts: 3, matrices: 2, layers: 1 };
    let all = placement(spill, &[1, 1], 2);
    assert_eq!(homes(&all, Course::Short), concat!("h", "hhhhhhhh", "0hhhhhh0", "111hhhh1", "1"));
    assert_eq!(homes(&all, Course::Long), concat!("h", "hhhhhhhh", "00000000", "111hhhh1", "1"));
    // The router's 16 weights, and half of the experts' 256.
    assert_eq!(all.streamed(&mixture(3)), Streamed { bytes: 4 * 272, products: 144 });
}

#[test]
fn the_logits_are_on_a_gpu_that_has_layers_or_else_the_chosen_one() {
    assert!(homes(&placement(Spill::default(), &[0, 3, 0], 0), Course::Short).chars().all(|gpu| gpu == '1'));
    let none = placement(Spill { layers: 3, ..Spill::default() }, &[0, 0], 0);
    assert_eq!(homes(&none, Course::Short), "h".repeat(25) + "1");
}

#[test]
fn legs_pass_on_what_crosses_and_a_share_keeps_its_own_ops() {
    let program = mixture(1);
    let split = Split::new(&program, &placement(Spill { experts: 1, ..Spill::default() }, &[1], 0));
    let (host, gpu) = (&split.shares()[&Home::Host], &split.shares()[&Home::Gpu(0)]);
    let leg = |ops, receives: &[usize], sends: &[usize]| Leg {
        ops,
        receives: receives.iter().copied().map(Value).collect(),
        sends: sends.iter().copied().map(Value).collect(),
    };
    assert_eq!(gpu.legs(Course::Short), [leg(0..4, &[], &[1, 3]), leg(8..10, &[7], &[])]);
    assert_eq!(host.legs(Course::Short), [leg(4..8, &[1, 3], &[7])]);
    assert!(gpu.legs(Course::Long).is_empty());
    let foreign = gpu.program.ops().filter(|(_, op)| *op == Op::Elsewhere);
    assert_eq!(Vec::from_iter(foreign.map(|(value, _)| gpu.program.width(value))), [0, 0, 0, 4]);
}
