//! The steps of a mixture of experts.

use gruffle_core::{Activation, RouteWeights, Runs, Scoring, Tensor, TensorType, Value};

use super::net::Net;
use super::weights::{constant, floats};
use crate::error::Result;

impl Net<'_> {
    pub fn has_experts(&self) -> bool {
        self.keys.is_set("expert_count")
    }

    /// An expert's intermediate size, between its up and down matrices.
    pub fn expert_ffn_size(&self) -> Result<usize> {
        match self.keys.count("expert_feed_forward_length")? {
            0 => self.ffn_size(),
            size => Ok(size),
        }
    }

    pub fn router(&mut self, x: Value, scoring: Scoring) -> Result<Value> {
        let keys = self.keys;
        let count = keys.size("expert_count")?;
        let chosen = keys.size("expert_used_count")?;
        if chosen > count {
            return Err(keys.wrong(
                "expert_used_count",
                chosen,
                &format!("at most the expert_count, {count}"),
            ));
        }
        if let groups @ 2.. = keys.count("expert_group_count")? {
            return Err(keys.unsupported("expert_group_count", groups, "routing by groups of experts"));
        }
        let is_softmax = matches!(scoring, Scoring::Softmax);
        if is_softmax && keys.get("expert_weights_norm")? == Some(false) {
            return Err(keys.unsupported("expert_weights_norm", false, "a softmax over all the experts"));
        }
        // GGUF numbers the softmax 1 and the sigmoid 2. Gemma 4 and gpt-oss may say 3, a softmax after the choice.
        match (keys.count("expert_gating_func")?, is_softmax) {
            (0, _) | (1 | 3, true) | (2, false) => {}
            (other, _) => {
                return Err(keys.unsupported("expert_gating_func", other, "this scoring of experts"));
            }
        }
        let logits = self.linear(x, "ffn_gate_inp", count)?;
        let bias = match scoring {
            Scoring::Softmax => &constant(0.0, &[count]),
            Scoring::Sigmoid | Scoring::NormalisedSigmoid => self.tensor("exp_probs_b.bias", &[count])?,
        };
        let gain = match keys.positive_if_set("expert_weights_scale")? {
            Some(scale) => constant(scale as f32, &[count]),
            // A routing weight multiplies the bias too, so the down matrix's scale cannot be folded into it.
            None if self.has_tensor("ffn_down_exps.bias") => constant(1.0, &[count]),
            None => self
                .optional_tensor("ffn_down_exps.scale", &[count])?
                .cloned()
                .unwrap_or_else(|| constant(1.0, &[count])),
        };
        Ok(self.route(logits, RouteWeights { bias, gain: &gain }, scoring, chosen))
    }

    /// A linear layer of each chosen expert, with the scales and biases that the file has.
    pub fn expert_linear(
        &mut self,
        x: Value,
        route: Value,
        name: &str,
        [columns, rows]: [usize; 2],
    ) -> Result<Value> {
        let count = self.keys.size("expert_count")?;
        let weight = self.weight(name, &[columns, rows, count])?;
        let bias = self.optional_tensor(&format!("{name}.bias"), &[rows, count])?;
        let Some(scales) = self.scales(name, count)? else {
            return Ok(self.expert_matmul(x, route, weight, bias));
        };
        let parts = self.expert_matmul(x, route, weight, bias.map(|bias| over_scales(bias, scales)).as_ref());
        Ok(self.expert_scale(parts, route, scales))
    }

    /// The chosen experts' down projections, summed with their routing weights.
    pub fn project_experts(&mut self, x: Value, route: Value) -> Result<Value> {
        let parts = self.expert_linear(x, route, "ffn_down_exps", [self.expert_ffn_size()?, self.width])?;
        Ok(self.combine(parts, route))
    }

    pub fn gated_experts(&mut self, x: Value, route: Value, activation: Activation) -> Result<Value> {
        let width = self.width;
        let hidden = self.expert_ffn_size()?;
        let [gate, up] = if self.has("ffn_gate_up_exps") {
            let both = self.expert_linear(x, route, "ffn_gate_up_exps", [width, 2 * hidden])?;
            [0, hidden].map(|start| self.columns(both, Runs { start, length: hidden, period: 2 * hidden }))
        } else {
            let mut linear = |name| self.expert_linear(x, route, name, [width, hidden]);
            [linear("ffn_gate_exps")?, linear("ffn_up_exps")?]
        };
        let gated = self.glu(gate, up, activation);
        self.project_experts(gated, route)
    }
}

/// Each expert's bias divided by its scale. The file means the bias to be added after the scale, but the matmul adds it
/// before.
fn over_scales(biases: &Tensor, scales: &Tensor) -> Tensor {
    let mut numbers = floats(biases);
    for (bias, scale) in numbers.chunks_mut(biases.columns()).zip(floats(scales)) {
        bias.iter_mut().for_each(|number| *number /= scale);
    }
    let name = format!("{} / {}", biases.name, scales.name);
    Tensor::new(name, &biases.shape, TensorType::F32, bytemuck::cast_slice(&numbers).to_vec())
}
