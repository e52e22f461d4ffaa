//! What recurrent layers have in common, and the Mamba-2 layer, which hybrids have too.

use std::array;

use gruffle_core::{Activation, Scan, ScanInputs, ScanWeights, Value};

use super::net::Net;
use super::weights::{constant, split};
use crate::error::Result;

impl Net<'_> {
    /// The causal depthwise convolution of several values, whose kernels the file stores as one tensor.
    pub fn convolve<const N: usize>(&mut self, inputs: [Value; N], biased: bool) -> Result<[Value; N]> {
        let widths = inputs.map(|x| self.width_of(x));
        let taps = self.keys.size("ssm.conv_kernel")?;
        let channels = widths.iter().sum();
        let kernels = split(self.weight("ssm_conv1d", &[taps, channels])?, widths)?;
        let biases = match biased {
            true => split(self.tensor("ssm_conv1d.bias", &[channels])?, widths)?,
            false => widths.map(|width| constant(0.0, &[width])),
        };
        Ok(array::from_fn(|part| self.conv(inputs[part], &kernels[part], &biases[part])))
    }

    /// The shape of a Mamba-2 or Gated DeltaNet layer. Files keep its number of heads under Mamba-1's key for the rank
    /// of dt.
    pub fn state_shape(&self) -> Result<Scan> {
        let inner = self.keys.size("ssm.inner_size")?;
        let state_size = self.keys.size("ssm.state_size")?;
        let heads = self.keys.divisor("ssm.time_step_rank", "inner_size", inner)?;
        let groups = self.keys.divisor("ssm.group_count", "time_step_rank", heads)?;
        Ok(Scan { heads, head_size: inner / heads, state_size, groups })
    }

    pub fn mamba2(&mut self, input: Value) -> Result<Value> {
        let shape @ Scan { heads, head_size, state_size, groups } = self.state_shape()?;
        let inner = heads * head_size;
        let selector = groups * state_size;
        let [gate, x, b, c, dt] =
            self.fused_linear(input, "ssm_in", [inner, inner, selector, selector, heads])?;
        let [x, b, c] = self.convolve([x, b, c], true)?;
        let weights = ScanWeights {
            a: self.tensor("ssm_a", &[1, heads])?,
            dt_bias: self.tensor("ssm_dt.bias", &[heads])?,
            d: self.tensor("ssm_d", &[1, heads])?,
        };
        let y = self.scan(ScanInputs { x, dt, b, c }, weights, shape);
        let gated = self.glu(gate, y, Activation::Silu);
        let weight = self.weight("ssm_norm", &[inner / groups, groups])?;
        let epsilon = self.epsilon;
        let normed = self.group_norm(gated, weight, epsilon);
        self.project(normed, "ssm_out")
    }
}
