//! A plan as text: a line for each stage, with values named by their buffers.

use std::fmt;

use gruffle_core::{Op, Value, WeightId};

use super::{Plan, Sink, Source, Stage};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffer = |value: Value| format!("b{}", self.buffers.of(value));
        let name = |weight: WeightId| self.program.weight(weight).name.as_str();
        for stage in &self.stages {
            match *stage {
                Stage::Alone { op, out } => {
                    let inputs = op.inputs().into_iter().map(buffer).collect::<Vec<_>>().join(", ");
                    let text = format!("{op:?}");
                    match op {
                        Op::Attention { cache, .. } => writeln!(f, "cache {} = {inputs}", cache.0)?,
                        _ => writeln!(
                            f,
                            "{} = {}({inputs})",
                            buffer(out),
                            text.split(' ').next().unwrap_or(&text)
                        )?,
                    }
                }
                Stage::Attend { cache, out, packed } => {
                    writeln!(
                        f,
                        "{} = Attend(cache {})",
                        if packed { "packed".into() } else { buffer(out) },
                        cache.0
                    )?;
                }
                Stage::Project { source, sink } => {
                    let x = match source {
                        Source::Rows { x, norm: None } => buffer(x),
                        Source::Rows { x, norm: Some(_) } => format!("RmsNorm({})", buffer(x)),
                        Source::Packed(_) => "packed".into(),
                    };
                    match sink {
                        Sink::Rows { weight, out } => {
                            writeln!(f, "{} = {} * {x}", buffer(out), name(weight))?
                        }
                        Sink::Add { weight, out, .. } => {
                            writeln!(f, "{} += {} * {x}", buffer(out), name(weight))?
                        }
                        Sink::Glu { gate, up, .. } => {
                            writeln!(f, "packed = Glu([{}, {}] * {x})", name(gate), name(up))?
                        }
                        Sink::Attention { weights, cache, .. } => {
                            writeln!(
                                f,
                                "cache {} = Rope([{}] * {x})",
                                cache.0,
                                weights.map(name).join(", ")
                            )?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
