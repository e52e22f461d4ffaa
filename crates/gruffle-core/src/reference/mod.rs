//! The specification of every op, as a back end: plain loops with f64 sums. Values between ops are f32.

mod experts;
mod ops;
mod recurrent;
#[cfg(test)]
mod tests;

use crate::backend::{Backend, Executable, Outputs, Precision};
use crate::batch::Batch;
use crate::error::{Error, Result};
use crate::formats;
use crate::head_step::HeadStep;
use crate::host::{Forward, HostExecutable, as_rotated, sample_outputs};
use crate::kv::PAGE_TOKENS;
use crate::limits::Limits;
use crate::program::{DeltaInputs, LatentHeads, Op, Pass, Program, ScanInputs, Value};
use ops::Cache;

/// The back end that all others are tested against.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    fn describe(&self) -> String {
        "scalar reference".into()
    }

    fn precision(&self) -> Precision {
        Precision::F16
    }

    fn load(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        if let Some(weight) = program.weights().iter().find(|w| !formats::SUPPORTED.contains(&w.kind)) {
            let message = format!("tensor {} has the unsupported type {}", weight.name, weight.kind);
            return Err(Error::Unsupported(message));
        }
        let caches = program.caches().iter().map(|shape| {
            let zeros =
                |size| bytemuck::zeroed_vec(limits.pages_of(shape) * PAGE_TOKENS * shape.kv_heads * size);
            Cache { keys: zeros(shape.key_size()), values: zeros(shape.head_size) }
        });
        let states = program.states().iter().map(|&size| vec![recurrent::Slot::new(size); limits.slots]);
        let interpreter =
            Interpreter { caches: caches.collect(), states: states.collect(), hidden: Vec::new() };
        // The queue is as deep as a GPU's, so that code which keeps a step in flight can be tested without one.
        Ok(Box::new(HostExecutable::new(interpreter, program, limits, 2)))
    }
}

struct Interpreter {
    caches: Vec<Cache>,
    states: Vec<recurrent::States>,
    /// The hidden states of the last step, if the program has a head.
    hidden: Vec<f32>,
}

impl Interpreter {
    fn run(
        &mut self,
        program: &Program,
        pass: Pass,
        batch: &Batch,
        tokens: &[u32],
        hidden: &[f32],
    ) -> Result<Outputs> {
        let mut values = vec![Vec::new(); program.ops().len()];
        let rotated = as_rotated(program, pass, batch);
        for output in program.ops_of(pass).map(Value) {
            let get = |value: Value| values[value.0].as_slice();
            let width = program.width(output);
            let result = match program.op(output) {
                Op::Input => hidden.to_vec(),
                Op::Embed { table } => ops::embed(program.weight(table), tokens),
                Op::EmbedAt { table, axis } => {
                    let rows = batch.positions().map(|(span, at)| span.coordinates(at)[axis]);
                    ops::embed(program.weight(table), &Vec::from_iter(rows))
                }
                Op::Given { run, otherwise } => ops::given(run, otherwise.map(get), batch),
                Op::LayerNorm { x, gain, bias, epsilon } => {
                    ops::layer_norm(get(x), program.weight(gain), program.weight(bias), epsilon)
                }
                Op::Clamp { x, least, most } => get(x).iter().map(|x| x.clamp(least, most)).collect(),
                Op::Concat { a, b } => {
                    let [a, b] = [a, b].map(|value| get(value).chunks(program.width(value)));
                    a.zip(b).flat_map(|(a, b)| [a, b].concat()).collect()
                }
                Op::Pool { x, reduction } => ops::pool(get(x), program.width(x), reduction, batch),
                Op::RmsNorm { x, gain, epsilon } | Op::GroupNorm { x, gain, epsilon } => {
                    ops::rms_norm(get(x), program.weight(gain), epsilon)
                }
                Op::Matmul { x, weight } => ops::matmul(get(x), program.weight(weight)),
                Op::HeadMatmul { x, weight, heads } => {
                    ops::head_matmul(get(x), program.weight(weight), heads)
                }
                Op::Add { a, b } => get(a).iter().zip(get(b)).map(|(a, b)| a + b).collect(),
                Op::Bias { x, bias } => ops::bias(get(x), program.weight(bias)),
                Op::Scale { x, factor } => get(x).iter().map(|x| x * factor).collect(),
                Op::SoftCap { x, cap } => ops::soft_cap(get(x), cap.into()),
                Op::Glu { gate, up, activation } => ops::glu(get(gate), get(up), activation),
                Op::Rope { x, rope } => ops::rope(get(x), width, &program.ropes()[rope.0], &rotated),
                Op::Attention { q, k, v, sinks, cache } => {
                    let shape = program.caches()[cache.0];
                    let cache = &mut self.caches[cache.0];
                    ops::store([get(k), get(v)], shape, cache, batch)?;
                    ops::attention(get(q), sinks.map(|id| program.weight(id)), shape, cache, batch)?
                }
                Op::SharedAttention { q, cache } => {
                    let shape = program.caches()[cache.0].with_queries(width);
                    ops::attention(get(q), None, shape, &self.caches[cache.0], batch)?
                }
                Op::LatentAttention { q, k, cache } => {
                    let shape = program.caches()[cache.0];
                    let cache = &mut self.caches[cache.0];
                    let [queries, keys] = [q, k].map(|heads| ops::join(heads.map(get), shape));
                    ops::store([&keys, get(k.latent)], shape, cache, batch)?;
                    ops::attention(&queries, None, shape, cache, batch)?
                }
                Op::StoreKv { k, v, cache } => {
                    let shape = program.caches()[cache.0];
                    let joined = shape
                        .latent_rope
                        .map(|_| ops::join(LatentHeads { latent: get(v), rope: get(k) }, shape));
                    let keys = joined.as_deref().unwrap_or(get(k));
                    _ = ops::store([keys, get(v)], shape, &mut self.caches[cache.0], batch);
                    Vec::new()
                }
                Op::Conv { x, weight, bias, silu, state } => {
                    let weights = [weight, bias].map(|id| program.weight(id));
                    recurrent::conv(get(x), weights, silu, &mut self.states[state.0], batch)
                }
                Op::Scan { inputs: ScanInputs { x, dt, b, c }, weights, shape, state } => {
                    let weights = [weights.a, weights.dt_bias, weights.d].map(|id| program.weight(id));
                    recurrent::scan([x, dt, b, c].map(get), weights, shape, &mut self.states[state.0], batch)
                }
                Op::Delta { inputs: DeltaInputs { q, k, v, dt, beta }, weights, shape, state } => {
                    let inputs = [q, k, v, dt, beta].map(get);
                    let states = &mut self.states[state.0];
                    let weights = [weights.a, weights.dt_bias].map(|id| program.weight(id));
                    recurrent::delta(inputs, weights, shape, states, batch)
                }
                Op::Route { logits, weights, scoring, experts, groups } => {
                    let weights = [weights.bias, weights.gain].map(|id| program.weight(id));
                    experts::route(get(logits), weights, scoring, experts, groups)
                }
                Op::ExpertMatmul { x, route, weight, bias, experts } => {
                    let (weight, bias) = (program.weight(weight), bias.map(|id| program.weight(id)));
                    experts::matmul(get(x).chunks(program.width(x)), get(route), weight, bias, experts)
                }
                Op::ExpertScale { x, route, factors } => experts::scale(
                    get(x),
                    get(route),
                    program.weight(factors),
                    program.width(route) / 2,
                    width,
                ),
                Op::Combine { x, route } => {
                    experts::combine(get(x), get(route), program.width(x) / width, width)
                }
                Op::Columns { x, runs } => get(x)
                    .chunks(runs.period)
                    .flat_map(|run| &run[runs.start..][..runs.length])
                    .copied()
                    .collect(),
                Op::Elsewhere => unreachable!("the reference takes whole programs"),
                Op::SelectOutputs { x } => {
                    batch.output_rows().flat_map(|row| &get(x)[row * width..][..width]).copied().collect()
                }
            };
            values[output.0] = result;
        }
        self.hidden = program.hidden(pass).map_or(Vec::new(), |value| values[value.0].clone());
        let logits = values.swap_remove(program.logits(pass).0);
        sample_outputs(program, batch, tokens, logits)
    }
}

impl Forward for Interpreter {
    fn outputs(&mut self, program: &Program, batch: &Batch, tokens: &[u32]) -> Result<Outputs> {
        self.run(program, Pass::Model, batch, tokens, &[])
    }

    fn head_outputs(&mut self, program: &Program, step: &HeadStep, tokens: &[u32]) -> Result<Outputs> {
        let input = step.input(&self.hidden, program.hidden_width());
        self.run(program, Pass::Head, &step.batch, tokens, &input)
    }

    fn memory(&self) -> usize {
        let caches = self.caches.iter().map(|cache| size_of_val(&*cache.keys) + size_of_val(&*cache.values));
        caches.chain(self.states.iter().flatten().map(recurrent::Slot::bytes)).sum()
    }
}
