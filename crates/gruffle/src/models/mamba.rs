//! Mamba with Falcon-Mamba, and Mamba-2: stacks of state-space layers, without attention.

use gruffle_core::{Activation, Scan, ScanInputs, ScanWeights, Value};

use super::Net;
use super::parts::constant;
use crate::Result;

pub fn build_first(net: &mut Net) -> Result<Value> {
    build(net, first_mixer)
}

pub fn build_second(net: &mut Net) -> Result<Value> {
    build(net, Net::mamba2)
}

fn build<'a>(net: &mut Net<'a>, mixer: fn(&mut Net<'a>, Value) -> Result<Value>) -> Result<Value> {
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| net.residual(x, "attn_norm", mixer))?;
    net.logits(x, "output_norm")
}

fn first_mixer(net: &mut Net, input: Value) -> Result<Value> {
    let (inner, state_size) = (net.keys.size("ssm.inner_size")?, net.keys.size("ssm.state_size")?);
    let [x, gate] = net.joined(input, "ssm_in", [inner; 2])?;
    let [x] = net.convolve([x], true)?;

    let (rank, epsilon) = (net.keys.size("ssm.time_step_rank")?, net.epsilon);
    let sizes = [rank, state_size, state_size];
    let mut selectors = net.joined(x, "ssm_x", sizes)?;
    // Falcon-Mamba norms them, without gains.
    if net.keys.get("ssm.dt_b_c_rms")? == Some(true) {
        for (value, size) in selectors.iter_mut().zip(sizes) {
            *value = net.rms_norm(*value, &constant(1.0, &[size]), epsilon);
        }
    }
    let [dt, b, c] = selectors;
    let widen = net.weight("ssm_dt", &[rank, inner])?;
    let [dt] = net.products(dt, "ssm_dt", [widen.clone()])?;

    let weights = ScanWeights {
        a: net.tensor("ssm_a", &[state_size, inner])?,
        dt_bias: net.tensor("ssm_dt.bias", &[inner])?,
        d: net.tensor("ssm_d", &[inner])?,
    };
    let shape = Scan { heads: inner, head_size: 1, state_size, groups: 1 };
    let y = net.scan(ScanInputs { x, dt, b, c }, weights, shape);
    let gated = net.glu(gate, y, Activation::Silu);
    net.project(gated, "ssm_out")
}
