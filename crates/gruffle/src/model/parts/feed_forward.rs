//! The feed-forward network (FFN) of a layer.

use gruffle_core::{Activation, Scoring, Value};

use super::net::Net;
use crate::error::Result;

impl Net<'_> {
    /// The current layer's intermediate size, between its up and down matrices.
    pub fn ffn_size(&self) -> Result<usize> {
        self.keys.layer_size("feed_forward_length", self.layer())
    }

    /// A mixture of experts (MoE) if the file has experts, and otherwise a dense gated FFN.
    pub fn feed_forward(&mut self, x: Value, activation: Activation) -> Result<Value> {
        if !self.has_experts() {
            return self.gated_ffn(x, "", self.ffn_size()?, activation);
        }
        let route = self.router(x, Scoring::Softmax)?;
        self.gated_experts(x, route, activation)
    }

    /// A gated FFN such as SwiGLU, whose matrices' names end in `suffix`.
    pub fn gated_ffn(
        &mut self,
        x: Value,
        suffix: &str,
        hidden: usize,
        activation: Activation,
    ) -> Result<Value> {
        let gate = self.linear(x, &format!("ffn_gate{suffix}"), hidden)?;
        let up = self.linear(x, &format!("ffn_up{suffix}"), hidden)?;
        let gated = self.glu(gate, up, activation);
        self.project(gated, &format!("ffn_down{suffix}"))
    }
}
