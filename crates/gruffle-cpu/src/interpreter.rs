//! Runs a program's ops, one stage after another.

use std::collections::HashMap;
use std::mem;

use gruffle_core::formats::dequantize;
use gruffle_core::host::{Forward, draw};
use gruffle_core::split::{Leg, Mail, Usage};
use gruffle_core::{
    Batch, DeltaInputs, Limits, Op, Outputs, Program, Result, Rows, ScanInputs, Value, WeightId,
};

use crate::attention::{self, Cache};
use crate::elementwise::{self, each_row};
use crate::matmul::{self, Glu, Weights, experts};
use crate::memory::{Buffer, Matrix, lines};
use crate::plan::Plan;
use crate::pool::Pool;
use crate::recurrent::Recurrence;
use crate::rope::Turns;
use crate::routing;
use crate::simd::{LANES, Line, Simd};

pub struct Interpreter<S> {
    plan: Plan,
    slots: Vec<Buffer<Line>>,
    ops: Ops<S>,
}

/// All that the ops work with, but for the program's values.
struct Ops<S> {
    simd: S,
    pool: Pool,
    weights: Weights,
    /// The weights that no matmul and no recurrent op reads, as f32.
    vectors: HashMap<WeightId, Vec<f32>>,
    turns: Vec<Turns>,
    caches: Vec<Cache>,
    recurrences: Vec<Recurrence>,
    matmul_scratch: matmul::Scratch,
    expert_scratch: experts::Scratch,
    attention_scratch: attention::Scratch,
}

/// A batch, row by row.
struct Step<'a> {
    program: &'a Program,
    batch: &'a Batch,
    tokens: &'a [u32],
    output_rows: Vec<usize>,
}

impl Step<'_> {
    /// The lines that a value takes in this step.
    fn lines(&self, value: Value) -> usize {
        let rows = match self.program.rows(value) {
            Rows::Tokens => self.tokens.len(),
            Rows::Outputs => self.output_rows.len(),
        };
        rows * lines(self.program.width(value))
    }
}

impl<S: Simd> Interpreter<S> {
    /// Allocates all but the matrices, which take the longest and so come last.
    pub fn without_weights(simd: S, pool: Pool, program: &Program, limits: Limits) -> Result<Self> {
        let plan = Plan::new(program);
        let slots = plan.slots.iter().map(|&(rows, width)| {
            let rows = if rows == Rows::Tokens { limits.tokens } else { limits.outputs };
            Buffer::new(&[rows, lines(width)], "activations")
        });
        let slots = slots.collect::<Result<_>>()?;
        Ok(Self { plan, slots, ops: Ops::new(simd, pool, program, limits)? })
    }

    pub fn with_weights(mut self, program: &Program) -> Result<Self> {
        self.ops.weights = Weights::new(self.ops.simd, &mut self.ops.pool, program)?;
        Ok(self)
    }

    /// Comes before a step's legs.
    pub fn begin(&mut self, batch: &Batch) {
        let positions: Vec<_> = batch.positions().map(|(_, position)| position).collect();
        self.ops.turns.iter_mut().for_each(|turns| turns.prepare(&mut self.ops.pool, &positions));
    }

    pub fn run(
        &mut self,
        program: &Program,
        batch: &Batch,
        tokens: &[u32],
        leg: &Leg,
        mail: &mut Mail,
    ) -> Result<()> {
        let step = Step { program, batch, tokens, output_rows: batch.output_rows().collect() };
        let Self { plan, slots, ops } = self;
        let slot = |value: &Value| plan.slot_of[value.0];
        for value in &leg.receives {
            let (width, rows) = (program.width(*value), mail.read(*value));
            each_row(&mut ops.pool, &mut slots[slot(value)][..step.lines(*value)], width, |index, row| {
                row[..width].copy_from_slice(&rows[index * width..][..width]);
                row[width..].fill(0.0);
            });
        }
        // A stage's results leave their slots while it writes them, so that it can read the others.
        let mut results = Vec::new();
        for stage in plan.stages_of(&leg.ops) {
            if step.lines(stage[0]) > 0 {
                results.extend(stage.iter().map(|value| mem::take(&mut slots[slot(value)])));
                let outcome = ops.run(&step, stage, |value| read(plan, slots, &step, value), &mut results);
                stage.iter().zip(results.drain(..)).for_each(|(value, result)| slots[slot(value)] = result);
                outcome?;
            }
            for &value in stage.iter().filter(|value| leg.sends.contains(value)) {
                read(plan, slots, &step, value).append_to(mail.post(value));
            }
        }
        Ok(())
    }

    /// Those of the step that has just run.
    pub fn logits(&self, program: &Program, batch: &Batch) -> Vec<f32> {
        let step = Step { program, batch, tokens: &[], output_rows: batch.output_rows().collect() };
        let mut logits = Vec::new();
        read(&self.plan, &self.slots, &step, program.result()).append_to(&mut logits);
        logits
    }

    pub fn usage(&self) -> Usage {
        let Ops { weights, vectors, turns, caches, recurrences, .. } = &self.ops;
        let vectors: usize = vectors.values().map(|vector| size_of_val(vector.as_slice())).sum();
        let scratch = [
            self.ops.matmul_scratch.memory(),
            self.ops.expert_scratch.memory(),
            self.ops.attention_scratch.memory(),
        ];
        Usage {
            weights: weights.memory() + vectors,
            cache: caches.iter().map(Cache::memory).chain(recurrences.iter().map(Recurrence::memory)).sum(),
            working: self
                .slots
                .iter()
                .map(Buffer::bytes)
                .chain(turns.iter().map(Turns::memory))
                .chain(scratch)
                .sum(),
            ..Usage::default()
        }
    }
}

fn vectors_of(op: Op) -> Vec<WeightId> {
    match op {
        Op::RmsNorm { gain: id, .. } | Op::GroupNorm { gain: id, .. } | Op::Bias { bias: id, .. } => vec![id],
        Op::ExpertScale { factors, .. } => vec![factors],
        Op::Attention { sinks: id, .. } | Op::ExpertMatmul { bias: id, .. } => Vec::from_iter(id),
        Op::Route { weights, .. } => vec![weights.bias, weights.gain],
        _ => vec![],
    }
}

fn read<'a>(plan: &Plan, slots: &'a [Buffer<Line>], step: &Step, value: Value) -> Matrix<'a> {
    Matrix { lines: &slots[plan.slot_of[value.0]][..step.lines(value)], width: step.program.width(value) }
}

/// The weight and the result of each product in a stage, and the gated unit that it may end with.
fn products<'a, W>(
    step: &Step,
    stage: &[Value],
    results: &'a mut [Buffer<Line>],
    weight: impl Fn(Op) -> W,
) -> (Vec<(W, &'a mut [Line])>, Option<Glu<'a>>) {
    let (mut products, mut glu) = (Vec::with_capacity(stage.len()), None);
    for (&value, result) in stage.iter().zip(results) {
        let result = &mut result[..step.lines(value)];
        match step.program.op(value) {
            Op::Glu { activation, .. } => glu = Some(Glu { activation, result }),
            op => products.push((weight(op), result)),
        }
    }
    (products, glu)
}

impl<S: Simd> Forward for Interpreter<S> {
    fn outputs(&mut self, program: &Program, batch: &Batch, tokens: &[u32]) -> Result<Outputs> {
        self.begin(batch);
        self.run(program, batch, tokens, &Leg::whole(program), &mut Mail::default())?;
        draw(program, batch, tokens, self.logits(program, batch))
    }

    fn memory(&self) -> usize {
        self.usage().total()
    }
}

impl<S: Simd> Ops<S> {
    fn new(simd: S, pool: Pool, program: &Program, limits: Limits) -> Result<Self> {
        let vectors = program.ops().flat_map(|(_, op)| vectors_of(op)).map(|id| {
            let tensor = program.weight(id);
            let width = tensor.rows() * tensor.columns();
            let mut row = vec![0.0; lines(width) * LANES];
            dequantize(tensor.kind, &tensor.data, &mut row[..width]);
            (id, row)
        });
        Ok(Self {
            simd,
            vectors: vectors.collect(),
            turns: program.ropes().iter().map(|rope| Turns::new(rope, limits)).collect::<Result<_>>()?,
            caches: program.caches().iter().map(|&shape| Cache::new(shape, limits)).collect::<Result<_>>()?,
            recurrences: Recurrence::all(program, limits)?,
            matmul_scratch: matmul::Scratch::new(program, limits)?,
            expert_scratch: experts::Scratch::new(program, limits)?,
            attention_scratch: attention::Scratch::new(program, limits)?,
            weights: Weights::default(),
            pool,
        })
    }

    fn run<'a>(
        &mut self,
        step: &Step,
        stage: &[Value],
        get: impl Fn(Value) -> Matrix<'a> + Sync,
        results: &mut [Buffer<Line>],
    ) -> Result<()> {
        let (simd, pool, program) = (self.simd, &mut self.pool, step.program);
        let (width, result) = (program.width(stage[0]), &mut results[0][..step.lines(stage[0])]);
        let vector = |id| self.vectors[&id].as_slice();
        match program.op(stage[0]) {
            Op::Embed { table } => {
                let weights = &self.weights;
                let panels = weights.get(program, table);
                each_row(pool, result, width, |index, row| {
                    let (token, (numbers, padding)) = (step.tokens[index] as usize, row.split_at_mut(width));
                    padding.fill(0.0);
                    match panels {
                        Some(panels) => panels.widen_row(simd, token, numbers),
                        None => dequantize(
                            program.weight(table).kind,
                            weights.table_row(program, table, token),
                            numbers,
                        ),
                    }
                })
            }
            Op::RmsNorm { x, gain, epsilon } => {
                let (x, gain) = (get(x), vector(gain));
                each_row(pool, result, width, |index, row| {
                    elementwise::rms_norm(simd, x, index, gain, epsilon, row)
                })
            }
            Op::Matmul { x, .. } => {
                let (products, glu) = products(step, stage, results, |op| {
                    let Op::Matmul { weight, .. } = op else { unreachable!("a stage of matmuls") };
                    self.weights.get(program, weight).expect("a matmul's weight is repacked")
                });
                matmul::multiply(simd, pool, &mut self.matmul_scratch, get(x), products, glu)
            }
            Op::Add { a, b } => each_row(pool, result, width, |index, row| {
                elementwise::add(simd, get(a).row(index), get(b).row(index), row)
            }),
            Op::Bias { x, bias } => each_row(pool, result, width, |index, row| {
                elementwise::add(simd, get(x).row(index), vector(bias), row)
            }),
            Op::Scale { x, factor } => each_row(pool, result, width, |index, row| {
                elementwise::scale(simd, get(x).row(index), factor, row)
            }),
            Op::SoftCap { x, cap } => each_row(pool, result, width, |index, row| {
                elementwise::soft_cap(simd, get(x).row(index), cap, row)
            }),
            Op::Glu { gate, up, activation } => each_row(pool, result, width, |index, row| {
                elementwise::glu(simd, get(gate).row(index), get(up).row(index), activation, row)
            }),
            Op::Rope { x, rope } => each_row(pool, result, width, |index, row| {
                row.copy_from_slice(get(x).row(index));
                self.turns[rope.0].apply(simd, index, &mut row[..width])
            }),
            Op::Attention { q, k, v, sinks, cache } => {
                let cache = &mut self.caches[cache.0];
                let rows = step.batch.positions().map(|(span, at)| span.cache_row(cache.shape.paging(), at));
                let cache_rows: Vec<_> = rows.collect();
                cache.store(simd, pool, [q, k, v].map(&get), &cache_rows)?;
                let inputs = (get(q), sinks.map(vector), &*cache);
                attention::attend(simd, pool, &mut self.attention_scratch, inputs, step.batch, result)
            }
            Op::SharedAttention { q, cache } => {
                attention::check_range(simd, get(q))?;
                let inputs = (get(q), None, &self.caches[cache.0]);
                attention::attend(simd, pool, &mut self.attention_scratch, inputs, step.batch, result)
            }
            Op::GroupNorm { x, gain, epsilon } => {
                let (x, size, gain) = (get(x), program.weight(gain).columns(), vector(gain));
                each_row(pool, result, width, |index, row| {
                    elementwise::group_norm(simd, x.unpadded(index), size, gain, epsilon, row)
                })
            }
            Op::Conv { x, silu, state, .. } => {
                self.recurrences[state.0].conv(simd, pool, step.batch, (get(x), silu), result)
            }
            Op::Scan { inputs: ScanInputs { x, dt, b, c }, shape, state, .. } => self.recurrences[state.0]
                .scan(simd, pool, step.batch, ([x, dt, b, c].map(&get), shape), result),
            Op::Delta { inputs: DeltaInputs { q, k, v, dt, beta }, shape, state, .. } => self.recurrences
                [state.0]
                .delta(simd, pool, step.batch, ([q, k, v, dt, beta].map(&get), shape), result),
            Op::Route { logits, weights, scoring, experts } => each_row(pool, result, width, |index, row| {
                routing::route(
                    get(logits).row(index),
                    [weights.bias, weights.gain].map(vector),
                    scoring,
                    experts,
                    row,
                )
            }),
            Op::ExpertMatmul { x, route, experts, .. } => {
                let weights = &self.weights;
                let (products, glu) = products(step, stage, results, |op| {
                    let Op::ExpertMatmul { weight, bias, .. } = op else {
                        unreachable!("a stage of experts")
                    };
                    experts::Bank {
                        matrix: move |expert| {
                            weights.of_expert(program, weight, expert).expect("it is repacked")
                        },
                        bias: bias.map(vector),
                        columns: program.weight(weight).columns(),
                        rows: width / experts.chosen,
                    }
                });
                experts::multiply(simd, pool, &mut self.expert_scratch, [x, route].map(&get), products, glu)
            }
            Op::ExpertScale { x, route, factors } => each_row(pool, result, width, |index, row| {
                routing::scale(simd, get(x).unpadded(index), get(route).unpadded(index), vector(factors), row)
            }),
            Op::Combine { x, route } => each_row(pool, result, width, |index, row| {
                let route = get(route).unpadded(index);
                routing::combine(simd, get(x).unpadded(index), &route[route.len() / 2..], row)
            }),
            Op::Columns { x, runs } => each_row(pool, result, width, |index, row| {
                elementwise::columns(get(x).unpadded(index), runs, row)
            }),
            Op::Elsewhere => unreachable!("no leg holds another device's op"),
            Op::SelectOutputs { x } => each_row(pool, result, width, |index, row| {
                row.copy_from_slice(get(x).row(step.output_rows[index]))
            }),
        }
        Ok(())
    }
}
