//! A plan as text: a line for each node or pair of nodes, with values named by their buffers.

use std::fmt;

use gruffle_core::Value;

use super::fusion_plan::FusionPlan;
use super::node::{FusedHead, FusedScan, MoeNode, Node, Routing};
use super::operands::{Addends, Epilogue, Linear, Prologue, Residual, Source, Update};

impl fmt::Display for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, &node) in self.nodes.iter().enumerate() {
            write!(f, "{}{}", self.line(node), if self.pairs.contains(&index) { "  |  " } else { "\n" })?;
        }
        Ok(())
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
            Node::Matmul { prologue, epilogue } => self.matmul_line(prologue, epilogue, ""),
            Node::Residual(residual) => self.residual(residual),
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
            Node::Moe(MoeNode { routing, prologue, epilogue, .. }) => {
                let route = match routing {
                    Routing::Stored(route) => buffer(route),
                    Routing::Own(_, router) => format!("Route({})", buffer(router.logits)),
                    Routing::ByHead => "head".into(),
                };
                self.matmul_line(prologue, epilogue, &format!(" by {route}"))
            }
            Node::Combine { x, route, addends, out } => {
                format!(
                    "{} = {}Combine({})",
                    buffer(out),
                    self.addends(addends),
                    self.buffer_list([x, route])
                )
            }
            Node::StoreHeads { queries, keys_and_values, cache } => {
                let heads = queries.into_iter().chain(keys_and_values.into_iter().flatten());
                format!(
                    "cache {} = {}",
                    cache.0,
                    Vec::from_iter(heads.map(|head| self.head(head))).join(", ")
                )
            }
            Node::StoreLatents { queries, keys, cache } => {
                let parts = queries.into_iter().chain([keys]);
                let parts = parts.map(|it| format!("[{}, {}]", self.head(it.latent), self.head(it.rope)));
                format!("cache {} = {}", cache.0, Vec::from_iter(parts).join(", "))
            }
            Node::Attention { cache, out, fused } => {
                format!("{} = Attend(cache {})", if fused { "fused".into() } else { buffer(out) }, cache.0)
            }
        }
    }

    fn head(&self, FusedHead { x, norm, rope }: FusedHead) -> String {
        let ops = [norm.map(|_| "GroupNorm"), rope.map(|_| "Rope")];
        ops.into_iter().flatten().fold(self.buffer(x), |inner, op| format!("{op}({inner})"))
    }

    /// `chosen` follows the names of the matrices, to say how experts are chosen among them.
    fn matmul_line(&self, prologue: Prologue, epilogue: Epilogue, chosen: &str) -> String {
        let x = self.input(prologue);
        let names = self.names(epilogue.linears()) + chosen;
        let outs = self.buffer_list(epilogue.writes());
        match epilogue {
            Epilogue::Rows { .. } => format!("{outs} = {names} * {x}"),
            Epilogue::Capped { .. } => format!("{outs} = SoftCap({names} * {x})"),
            Epilogue::Parts(_) => format!("{outs} = [{names}] * {x}"),
            Epilogue::Add { .. } => format!("{outs} += {names} * {x}"),
            Epilogue::Glu { .. } => format!("fused = Glu([{names}] * {x})"),
            Epilogue::Attention { cache, rope: None, .. } => format!("cache {} = [{names}] * {x}", cache.0),
            Epilogue::Attention { cache, .. } => format!("cache {} = Rope([{names}] * {x})", cache.0),
            Epilogue::Combine { addends, .. } => {
                format!("{outs} = {}Combine({names} * {x})", self.addends(addends))
            }
        }
    }

    fn addends(&self, Addends { residual, shared, gate }: Addends) -> String {
        let gate = gate.map(|(logit, _)| format!(" * Sigmoid({})", self.buffer(logit))).unwrap_or_default();
        let terms = [residual.map(|x| self.buffer(x)), shared.map(|x| self.buffer(x) + &gate)];
        terms.into_iter().flatten().map(|term| term + " + ").collect()
    }

    fn input(&self, prologue: Prologue) -> String {
        let Prologue::Rows { source, norm, .. } = prologue else { return "fused".into() };
        let normed = |name, x: String| if norm.is_some() { format!("{name}({x})") } else { x };
        match source {
            Source::Plain(x) => normed("RmsNorm", self.buffer(x)),
            Source::Gated { gate, up, .. } => {
                format!("Glu({}, {})", self.buffer(gate), normed("GroupNorm", self.buffer(up)))
            }
            Source::Residual(residual) => normed("RmsNorm", self.residual(residual)),
        }
    }

    fn residual(&self, Residual { residual, update, out, .. }: Residual) -> String {
        let update = match update {
            Update::Plain(x) => self.buffer(x),
            Update::Branches(both) => both.map(|(x, _)| format!("RmsNorm({})", self.buffer(x))).join(" + "),
        };
        format!("{} = {} + RmsNorm({update})", self.buffer(out), self.buffer(residual))
    }

    fn buffer(&self, value: Value) -> String {
        format!("b{}", self.buffers.of(value))
    }

    fn buffer_list(&self, values: impl IntoIterator<Item = Value>) -> String {
        Vec::from_iter(values.into_iter().map(|value| self.buffer(value))).join(", ")
    }

    /// The matrices' names, with a star for each scale and a plus for each bias.
    fn names(&self, linears: Vec<Linear>) -> String {
        let name = |it: &Linear| {
            self.program.weight(it.weight).name.clone()
                + it.scale.map_or("", |_| "*")
                + it.bias.map_or("", |_| "+")
        };
        Vec::from_iter(linears.iter().map(name)).join(", ")
    }
}
