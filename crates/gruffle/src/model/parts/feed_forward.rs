//! The half of a layer that treats each token alone.

use gruffle_core::{Activation, Scoring, Value};

use super::net::Net;
use crate::error::Result;

impl Net<'_> {
    /// The current layer's width between its up and down matrices.
    pub fn hidden(&self) -> Result<usize> {
        self.keys.layer_size("feed_forward_length", self.layer())
    }

    /// A mixture if the file has experts, and else one gated unit.
    pub fn feed_forward(&mut self, x: Value, activation: Activation) -> Result<Value> {
        if !self.has_experts() {
            return self.gated_unit(x, "", self.hidden()?, activation);
        }
        let route = self.router(x, Scoring::Softmax)?;
        self.gated_experts(x, route, activation)
    }

    /// The names of its matrices end in `suffix`.
    pub fn gated_unit(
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
