use gruffle_gguf::{Tensor, TensorType};

use super::*;
use crate::program::{Activation, Op, Program, ProgramBuilder, RouteWeights, Scoring, Value};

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
fn devices(placement: &Placement, mode: OffloadMode) -> String {
    let letter = |device| match device {
        DeviceId::Host => "h".into(),
        DeviceId::Gpu(gpu) => gpu.to_string(),
    };
    placement.devices(&mixture(3), mode).into_iter().map(letter).collect()
}

fn placement(offload: Offload, gpu_layers: &[usize], streamed: usize) -> Placement {
    Placement {
        offload,
        gpu_layers: gpu_layers.into(),
        logits_gpu: 1,
        streamed,
        stream_from: 8,
        expert_cache: None,
    }
}

#[test]
fn each_depth_of_offloading_takes_its_ops_to_the_host() {
    let offload = Offload { embeddings: true, experts: 3, matrices: 2, layers: 1 };
    let all = placement(offload, &[1, 1], 2);
    assert_eq!(devices(&all, OffloadMode::OnHost), concat!("h", "hhhhhhhh", "0hhhhhh0", "111hhhh1", "1"));
    assert_eq!(devices(&all, OffloadMode::Streamed), concat!("h", "hhhhhhhh", "00000000", "111hhhh1", "1"));
    // The router's 16 weights, and half of the experts' 256.
    assert_eq!(all.streamed_work(&mixture(3)), StreamedWork { bytes: 4 * 272, products: 144 });
}

#[test]
fn the_logits_are_on_a_gpu_that_has_layers_or_else_the_chosen_one() {
    assert!(
        devices(&placement(Offload::default(), &[0, 3, 0], 0), OffloadMode::OnHost)
            .chars()
            .all(|gpu| gpu == '1')
    );
    let none = placement(Offload { layers: 3, ..Offload::default() }, &[0, 0], 0);
    assert_eq!(devices(&none, OffloadMode::OnHost), "h".repeat(25) + "1");
}

#[test]
fn segments_pass_on_what_crosses_and_a_partition_keeps_its_own_ops() {
    let program = mixture(1);
    let split =
        SplitProgram::new(&program, &placement(Offload { experts: 1, ..Offload::default() }, &[1], 0));
    let (host, gpu) = (&split.partitions()[&DeviceId::Host], &split.partitions()[&DeviceId::Gpu(0)]);
    let segment = |ops, receives: &[usize], sends: &[usize]| Segment {
        ops,
        receives: receives.iter().copied().map(Value).collect(),
        sends: sends.iter().copied().map(Value).collect(),
    };
    assert_eq!(gpu.segments(OffloadMode::OnHost), [segment(0..4, &[], &[1, 3]), segment(8..10, &[7], &[])]);
    assert_eq!(host.segments(OffloadMode::OnHost), [segment(4..8, &[1, 3], &[7])]);
    assert!(gpu.segments(OffloadMode::Streamed).is_empty());
    let foreign = gpu.program.ops().filter(|(_, op)| *op == Op::Elsewhere);
    assert_eq!(Vec::from_iter(foreign.map(|(value, _)| gpu.program.width(value))), [0, 0, 0, 4]);
}
