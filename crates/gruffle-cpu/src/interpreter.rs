//! Runs a program's ops, one job after another.

use std::collections::HashMap;
use std::mem;

use gruffle_core::formats::dequantize;
use gruffle_core::host::{Forward, as_rotated, sample_outputs};
use gruffle_core::split::{Segment, Transfers, Usage};
use gruffle_core::{
    Batch, DeltaInputs, HeadStep, LatentHeads, Limits, Op, Outputs, Pass, Program, Result, RowCounts,
    ScanInputs, Value, WeightId,
};

use crate::attention::{self, Cache, Queries};
use crate::elementwise::{self, each_row};
use crate::matmul::{self, Glu, Weights, experts};
use crate::memory::{Backing, Buffer, Matrix, lines};
use crate::pool::{Pool, SharedPool};
use crate::recurrent::Recurrence;
use crate::rope::RopeTable;
use crate::routing;
use crate::schedule::Schedule;
use crate::simd::{LANES, Line, Simd};

pub struct Interpreter<S> {
    schedule: Schedule,
    buffers: Vec<Buffer<Line>>,
    ops: Ops<S>,
    pool: SharedPool,
    /// The hidden states of the last step, if the program has a head.
    hidden: Vec<f32>,
}

/// All that the ops work with, but for the program's values.
struct Ops<S> {
    simd: S,
    weights: Weights,
    /// The weights that no matmul and no recurrent op reads, as f32.
    vectors: HashMap<WeightId, Vec<f32>>,
    rope_tables: Vec<RopeTable>,
    caches: Vec<Cache>,
    recurrences: Vec<Recurrence>,
    matmul_scratch: matmul::Scratch,
    expert_scratch: experts::Scratch,
    attention_scratch: attention::Scratch,
}

/// What the ops read of the current step.
struct StepInputs<'a> {
    program: &'a Program,
    batch: &'a Batch,
    tokens: &'a [u32],
    counts: RowCounts,
}

impl StepInputs<'_> {
    /// The lines that a value takes in this step.
    fn lines(&self, value: Value) -> usize {
        self.counts.of(self.program.rows(value)) * lines(self.program.width(value))
    }
}

impl<S: Simd> Interpreter<S> {
    /// Allocates everything but the matrices, which take the longest to load and so come last.
    pub fn without_weights(
        simd: S,
        pool: SharedPool,
        program: &Program,
        limits: Limits,
        backing: Backing,
    ) -> Result<Self> {
        let schedule = Schedule::new(program);
        let buffers = schedule.buffers.iter().map(|&(rows, width)| {
            Buffer::new(&[RowCounts::max(&limits).of(rows), lines(width)], "activations", backing)
        });
        let buffers = buffers.collect::<Result<_>>()?;
        Ok(Self {
            schedule,
            buffers,
            ops: Ops::new(simd, program, limits, backing)?,
            pool,
            hidden: Vec::new(),
        })
    }

    pub fn with_weights(mut self, program: &Program) -> Result<Self> {
        self.ops.weights = Weights::new(self.ops.simd, &mut self.pool.lock(), program)?;
        Ok(self)
    }

    /// Prepares a step's RoPE tables. Call it once, before the step's first segment.
    pub fn begin(&mut self, batch: &Batch) {
        let positions: Vec<_> = batch.positions().collect();
        self.ops.rope_tables.iter_mut().for_each(|table| table.prepare(&mut self.pool.lock(), &positions));
    }

    pub fn run(
        &mut self,
        program: &Program,
        batch: &Batch,
        tokens: &[u32],
        segment: &Segment,
        transfers: &mut Transfers,
    ) -> Result<()> {
        let step = StepInputs { program, batch, tokens, counts: batch.row_counts() };
        let Self { schedule, buffers, ops, pool, .. } = self;
        let pool = &mut *pool.lock();
        let buffer = |value: &Value| schedule.buffer_of[value.0];
        for value in &segment.receives {
            let width = program.width(*value);
            let rows = transfers.receive(*value);
            each_row(pool, &mut buffers[buffer(value)][..step.lines(*value)], width, |index, row| {
                row[..width].copy_from_slice(&rows[index * width..][..width]);
                row[width..].fill(0.0);
            });
        }
        // A job's results leave their buffers while it writes them, so that it can read the others.
        let mut results = Vec::new();
        for job in schedule.jobs_of(&segment.ops) {
            // A head's input has been received.
            if step.counts.of(program.rows(job[0])) > 0 && program.op(job[0]) != Op::Input {
                results.extend(job.iter().map(|value| mem::take(&mut buffers[buffer(value)])));
                let outcome =
                    ops.run(pool, &step, job, |value| read(schedule, buffers, &step, value), &mut results);
                job.iter().zip(results.drain(..)).for_each(|(value, result)| buffers[buffer(value)] = result);
                outcome?;
            }
            for &value in job.iter().filter(|value| segment.sends.contains(value)) {
                read(schedule, buffers, &step, value).append_to(transfers.send(value));
            }
        }
        Ok(())
    }

    /// Copies out a result of the step that has just run.
    pub fn result(&self, program: &Program, batch: &Batch, value: Value) -> Vec<f32> {
        let step = StepInputs { program, batch, tokens: &[], counts: batch.row_counts() };
        let mut numbers = Vec::new();
        read(&self.schedule, &self.buffers, &step, value).append_to(&mut numbers);
        numbers
    }

    /// Runs a whole pass. `hidden` is what a head takes as its input.
    fn pass(
        &mut self,
        program: &Program,
        pass: Pass,
        batch: &Batch,
        tokens: &[u32],
        hidden: &[f32],
    ) -> Result<Outputs> {
        let mut segment = Segment { ops: program.ops_of(pass), ..Segment::default() };
        let mut transfers = Transfers::default();
        if pass == Pass::Head {
            let input = Value(segment.ops.start);
            transfers.send(input).extend(hidden);
            segment.receives.push(input);
        }
        self.begin(&as_rotated(program, pass, batch));
        self.run(program, batch, tokens, &segment, &mut transfers)?;
        self.hidden = program.hidden(pass).map_or(Vec::new(), |value| self.result(program, batch, value));
        let logits = self.result(program, batch, program.logits(pass));
        sample_outputs(program, batch, tokens, logits)
    }

    pub fn usage(&self) -> Usage {
        let Ops { weights, vectors, rope_tables, caches, recurrences, .. } = &self.ops;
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
                .buffers
                .iter()
                .map(Buffer::bytes)
                .chain(rope_tables.iter().map(RopeTable::memory))
                .chain(scratch)
                .sum(),
            ..Usage::default()
        }
    }
}

fn read<'a>(schedule: &Schedule, buffers: &'a [Buffer<Line>], step: &StepInputs, value: Value) -> Matrix<'a> {
    Matrix {
        lines: &buffers[schedule.buffer_of[value.0]][..step.lines(value)],
        width: step.program.width(value),
    }
}

/// The weight and the result of each product in a job, and the gated unit that it may end with.
fn products<'a, W>(
    step: &StepInputs,
    job: &[Value],
    results: &'a mut [Buffer<Line>],
    weight: impl Fn(Op) -> W,
) -> (Vec<(W, &'a mut [Line])>, Option<Glu<'a>>) {
    let mut products = Vec::with_capacity(job.len());
    let mut glu = None;
    for (&value, result) in job.iter().zip(results) {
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
        self.pass(program, Pass::Model, batch, tokens, &[])
    }

    fn head_outputs(&mut self, program: &Program, step: &HeadStep, tokens: &[u32]) -> Result<Outputs> {
        let input = step.input(&self.hidden, program.hidden_width());
        self.pass(program, Pass::Head, &step.batch, tokens, &input)
    }

    fn memory(&self) -> usize {
        self.usage().total()
    }
}

impl<S: Simd> Ops<S> {
    fn new(simd: S, program: &Program, limits: Limits, backing: Backing) -> Result<Self> {
        // Recurrent ops lay out their own weights, by channel.
        let stateless = program.ops().filter(|(_, op)| op.state().is_none());
        let vectors = stateless.flat_map(|(_, op)| op.weights().small).map(|id| {
            let tensor = program.weight(id);
            let width = tensor.rows() * tensor.columns();
            let mut row = vec![0.0; lines(width) * LANES];
            dequantize(tensor.kind, &tensor.data, &mut row[..width]);
            (id, row)
        });
        Ok(Self {
            simd,
            vectors: vectors.collect(),
            rope_tables: program
                .ropes()
                .iter()
                .map(|rope| RopeTable::new(rope, limits, backing))
                .collect::<Result<_>>()?,
            caches: program
                .caches()
                .iter()
                .map(|&shape| Cache::new(shape, limits, backing))
                .collect::<Result<_>>()?,
            recurrences: Recurrence::all(program, limits, backing)?,
            matmul_scratch: matmul::Scratch::new(program, limits, backing)?,
            expert_scratch: experts::Scratch::new(program, limits, backing)?,
            attention_scratch: attention::Scratch::new(program, limits, backing)?,
            weights: Weights::default(),
        })
    }

    fn run<'a>(
        &mut self,
        pool: &mut Pool,
        step: &StepInputs,
        job: &[Value],
        get: impl Fn(Value) -> Matrix<'a> + Sync,
        results: &mut [Buffer<Line>],
    ) -> Result<()> {
        let (simd, program) = (self.simd, step.program);
        let width = program.width(job[0]);
        let result = &mut results[0][..step.lines(job[0])];
        let vector = |id| self.vectors[&id].as_slice();
        match program.op(job[0]) {
            Op::Embed { table } => {
                let weights = &self.weights;
                let panels = weights.get(program, table);
                each_row(pool, result, width, |index, row| {
                    let token = step.tokens[index] as usize;
                    let (numbers, padding) = row.split_at_mut(width);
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
            Op::EmbedAt { table, axis } => {
                let rows =
                    Vec::from_iter(step.batch.positions().map(|(span, at)| span.coordinates(at)[axis]));
                each_row(pool, result, width, |index, row| {
                    elementwise::concat([&vector(table)[rows[index] as usize * width..][..width]], row)
                })
            }
            Op::Given { run, otherwise } => {
                let given =
                    Vec::from_iter(step.batch.positions().map(|(span, at)| span.given_row(at, run.period)));
                each_row(pool, result, width, |index, row| {
                    let columns = given[index].map(|given| &given[run.start..][..width]);
                    elementwise::concat(columns.or(otherwise.map(|x| get(x).unpadded(index))), row)
                })
            }
            Op::LayerNorm { x, gain, bias, epsilon } => each_row(pool, result, width, |index, row| {
                elementwise::layer_norm(simd, get(x).unpadded(index), [gain, bias].map(vector), epsilon, row)
            }),
            Op::Clamp { x, least, most } => each_row(pool, result, width, |index, row| {
                elementwise::clamp(simd, get(x).unpadded(index), least, most, row)
            }),
            Op::Concat { a, b } => each_row(pool, result, width, |index, row| {
                elementwise::concat([a, b].map(|x| get(x).unpadded(index)), row)
            }),
            Op::Pool { x, reduction } => {
                let pooled = Vec::from_iter(step.batch.pooled_rows());
                each_row(pool, result, width, |index, row| {
                    elementwise::pool(simd, get(x), pooled[index].clone(), reduction, row)
                })
            }
            Op::RmsNorm { x, gain, epsilon } => {
                let (x, gain) = (get(x), vector(gain));
                each_row(pool, result, width, |index, row| {
                    elementwise::rms_norm(simd, x, index, gain, epsilon, row)
                })
            }
            Op::Matmul { x, .. } => {
                let (products, glu) = products(step, job, results, |op| {
                    let Op::Matmul { weight, .. } = op else { unreachable!("a job of matmuls") };
                    self.weights.get(program, weight).expect("a matmul's weight is repacked")
                });
                matmul::multiply(simd, pool, &mut self.matmul_scratch, get(x), products, glu)
            }
            Op::HeadMatmul { x, weight, heads } => {
                let bank = experts::bank(program, &self.weights, weight, heads, None);
                experts::multiply_heads(simd, pool, &mut self.expert_scratch, get(x), bank, result)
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
                self.rope_tables[rope.0].apply(simd, index, &mut row[..width])
            }),
            Op::Attention { q, k, v, sinks, cache } => {
                let cache = &mut self.caches[cache.0];
                cache.store(simd, pool, [q, k, v].map(&get), step.batch)?;
                let inputs = (get(q).into(), sinks.map(vector), &*cache);
                attention::attend(simd, pool, &mut self.attention_scratch, inputs, step.batch, result)
            }
            Op::LatentAttention { q, k, cache } => {
                let (q, cache) = (q.map(&get), &mut self.caches[cache.0]);
                [q.latent, q.rope].into_iter().try_for_each(|part| attention::check_range(simd, part))?;
                cache.store_latents(simd, k.map(&get), step.batch)?;
                let inputs = (Queries { heads: q.latent, rope: Some(q.rope) }, None, &*cache);
                attention::attend(simd, pool, &mut self.attention_scratch, inputs, step.batch, result)
            }
            Op::StoreKv { k, v, cache } if program.caches()[cache.0].latent_rope.is_some() => {
                _ = self.caches[cache.0].store_latents(
                    simd,
                    LatentHeads { latent: v, rope: k }.map(&get),
                    step.batch,
                )
            }
            Op::StoreKv { k, v, cache } => {
                _ = self.caches[cache.0].store(simd, pool, [k, k, v].map(&get), step.batch)
            }
            Op::SharedAttention { q, cache } => {
                attention::check_range(simd, get(q))?;
                let inputs = (get(q).into(), None, &self.caches[cache.0]);
                attention::attend(simd, pool, &mut self.attention_scratch, inputs, step.batch, result)
            }
            Op::GroupNorm { x, gain, epsilon } => {
                let size = program.weight(gain).columns();
                let (x, gain) = (get(x), vector(gain));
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
            Op::Route { logits, weights, scoring, experts, groups } => {
                each_row(pool, result, width, |index, row| {
                    routing::route(
                        get(logits).row(index),
                        [weights.bias, weights.gain].map(vector),
                        scoring,
                        (experts, groups),
                        row,
                    )
                })
            }
            Op::ExpertMatmul { x, route, experts, .. } => {
                let weights = &self.weights;
                let (products, glu) = products(step, job, results, |op| {
                    let Op::ExpertMatmul { weight, bias, .. } = op else { unreachable!("a job of experts") };
                    experts::bank(program, weights, weight, experts.count, bias.map(vector))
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
            Op::Input | Op::Elsewhere => unreachable!("these values are received"),
            Op::SelectOutputs { x } => {
                let output_rows = Vec::from_iter(step.batch.output_rows());
                each_row(pool, result, width, |index, row| {
                    row.copy_from_slice(get(x).row(output_rows[index]))
                })
            }
        }
        Ok(())
    }
}
