//! A plan as text: a line for each node, with values named by their buffers.

use std::fmt;

use gruffle_core::{Value, WeightId};

use super::fusion_plan::FusionPlan;
use super::node::{Epilogue, FusedHead, FusedScan, MoeNode, MoeWork, Node, Prologue};

impl fmt::Display for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nodes.iter().try_for_each(|&node| writeln!(f, "{}", self.line(node)))
    }
}

impl FusionPlan {
    fn line(&self, node: Node) -> String {
        let buffer = |value| self.buffer(value);
        let gating =
            |gate: Option<Value>| gate.map(|gate| format!(" * Silu({})", buffer(gate))).unwrap_or_default();
        match node {
            Node::Unfused { op, out } => {
                let text = format!("{op:?}");
                let name = text.split(' ').next().unwrap_or(&text);
                format!("{} = {name}({})", buffer(out), self.buffer_list(op.inputs()))
            }
            Node::Matmul { prologue, epilogue } => self.matmul_line(prologue, epilogue),
            Node::Scan(FusedScan { scan, unconvolved, gate, out }) => {
                let vectors = match unconvolved {
                    Some(inputs) => format!("Conv({})", self.buffer_list(inputs)),
                    None => self.buffer_list(scan.vectors),
                };
                let scalars = self.buffer_list([scan.dt].into_iter().chain(scan.beta));
                format!("{} = {:?}({vectors}, {scalars}){}", buffer(out), scan.shape.rule, gating(gate))
            }
            Node::GroupNorm { x, gate, out, .. } => {
                format!("{} = GroupNorm({}){}", buffer(out), buffer(x), gating(gate))
            }
            Node::Moe(node) => self.moe_line(node),
            Node::StoreHeads { queries, keys_and_values, cache } => {
                let head = |FusedHead { x, bias, norm, rope }| {
                    let ops = [bias.map(|_| "Bias"), norm.map(|_| "GroupNorm"), rope.map(|_| "Rope")];
                    ops.into_iter().flatten().fold(buffer(x), |inner, op| format!("{op}({inner})"))
                };
                let heads = [queries].into_iter().chain(keys_and_values.into_iter().flatten());
                format!("cache {} = {}", cache.0, Vec::from_iter(heads.map(head)).join(", "))
            }
            Node::Attention { cache, out, fused } => {
                format!("{} = Attend(cache {})", if fused { "fused".into() } else { buffer(out) }, cache.0)
            }
        }
    }

    fn matmul_line(&self, prologue: Prologue, epilogue: Epilogue) -> String {
        let x = self.input(prologue);
        match epilogue {
            Epilogue::Rows { weight, out } => {
                format!("{} = {} * {x}", self.buffer(out), self.names([weight]))
            }
            Epilogue::Parts(parts) => {
                format!("{} = [{}] * {x}", self.buffer_list(parts.values()), self.names(parts.weights()))
            }
            Epilogue::Add { weight, out, .. } => {
                format!("{} += {} * {x}", self.buffer(out), self.names([weight]))
            }
            Epilogue::Glu { gate, up, .. } => format!("fused = Glu([{}] * {x})", self.names([gate, up])),
            Epilogue::Attention { weights, cache, .. } => {
                format!("cache {} = Rope([{}] * {x})", cache.0, self.names(weights))
            }
        }
    }

    fn moe_line(&self, MoeNode { route, work, .. }: MoeNode) -> String {
        match work {
            MoeWork::Sort => format!("Sort({})", self.buffer(route)),
            MoeWork::GroupedGemm { prologue, epilogue: Epilogue::Rows { weight, .. } } => {
                format!("sorted = {} * {}", self.names([weight]), self.input(prologue))
            }
            MoeWork::GroupedGemm { prologue, epilogue } => self.matmul_line(prologue, epilogue),
            MoeWork::Unsort { out, .. } => format!("{} = Unsort(sorted)", self.buffer(out)),
            MoeWork::Combine { unsorted, residual, out, .. } => {
                let residual = residual.map(|x| format!("{} + ", self.buffer(x))).unwrap_or_default();
                let input = unsorted.map_or("sorted".into(), |x| self.buffer(x));
                format!("{} = {residual}Combine({input})", self.buffer(out))
            }
        }
    }

    fn input(&self, prologue: Prologue) -> String {
        match prologue {
            Prologue::Rows { x, norm: None } => self.buffer(x),
            Prologue::Rows { x, norm: Some(_) } => format!("RmsNorm({})", self.buffer(x)),
            Prologue::Fused(_) => "fused".into(),
        }
    }

    fn buffer(&self, value: Value) -> String {
        format!("b{}", self.buffers.of(value))
    }

    fn buffer_list(&self, values: impl IntoIterator<Item = Value>) -> String {
        Vec::from_iter(values.into_iter().map(|value| self.buffer(value))).join(", ")
    }

    fn names(&self, weights: impl IntoIterator<Item = WeightId>) -> String {
        Vec::from_iter(weights.into_iter().map(|weight| self.program.weight(weight).name.as_str())).join(", ")
    }
}
