//! The op tests: small programs that any back end must run as the [`Reference`] does.
//!
//! A case feeds arbitrary inputs in through an embedding table and takes its result out as logits. It loads
//! its program once and runs several batches on it, all at least twice, since repeats must agree bit for bit.

mod attention;
pub(crate) mod compare;
pub(crate) mod data;
mod elementwise;
mod experts;
mod layer;
mod matmul;
mod mixer;
mod perf;
mod recurrent;
mod sample;
mod scan_grid;
mod script;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, thread};

use crate::{Backend, Batch, Error, Executable, Limits, Outputs, Precision, Program, Reference, Want};
use data::Random;
pub use perf::{Benchmark, benchmarks};
pub use scan_grid::{SCAN_LENGTHS, ScanPoint, ScanSample, scan_benchmarks};

/// The names that [`Case::op`] takes. A `layer` is several ops that a back end may fuse.
pub const OPS: &[&str] = &[
    "embed",
    "rms_norm",
    "matmul",
    "add",
    "bias",
    "scale",
    "soft_cap",
    "glu",
    "gelu_gate",
    "relu_gate",
    "sigmoid_gate",
    "multiply",
    "clamped_gate",
    "columns",
    "rope",
    "attention",
    "sliding_window",
    "attention_sinks",
    "shared_attention",
    "group_norm",
    "conv",
    "linear_conv",
    "scan",
    "delta",
    "route",
    "expert_matmul",
    "expert_bias",
    "expert_scale",
    "combine",
    "sample",
    "layer",
];

/// Every case. Their data is made only when they run.
pub fn cases() -> Vec<Case> {
    let mut cases = Cases(Vec::new());
    for add in [
        elementwise::cases,
        matmul::cases,
        attention::cases,
        recurrent::cases,
        mixer::cases,
        experts::cases,
        sample::cases,
        layer::cases,
    ] {
        add(&mut cases);
    }
    cases.0
}

/// Runs `jobs` cases at a time, reports each as it ends, and returns how many failed.
pub fn run(
    backend: &dyn Backend,
    cases: &[Case],
    jobs: usize,
    report: impl Fn(&Case, &Outcome) + Sync,
) -> usize {
    let (next, failed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
            let outcome = case.run(backend);
            failed.fetch_add(outcome.is_err().into(), Ordering::Relaxed);
            report(case, &outcome);
        }
    };
    thread::scope(|scope| {
        for _ in 1..jobs.min(cases.len()) {
            scope.spawn(work);
        }
        work();
    });
    failed.into_inner()
}

/// What a case that passed measured, or why it failed.
pub type Outcome = Result<String, String>;

/// One test.
pub struct Case {
    /// One of [`OPS`].
    pub op: &'static str,
    /// What sets it apart from the op's other cases.
    pub description: String,
    expect: Expect,
    build: Box<dyn Fn(&mut Random) -> Scenario + Send + Sync>,
}

impl Case {
    /// Runs the case. A back end's panic is a failure like any other.
    pub fn run(&self, backend: &dyn Backend) -> Outcome {
        let scenario = (self.build)(&mut Random::named(&self.description));
        let run = AssertUnwindSafe(|| self.judge(&scenario, backend));
        catch_unwind(run).unwrap_or_else(|_| Err("the back end panicked".into()))
    }

    fn judge(&self, scenario: &Scenario, backend: &dyn Backend) -> Outcome {
        let load = |backend: &dyn Backend| backend.load(&scenario.program, scenario.limits);
        let repeatable = || {
            let mut executable = load(backend).map_err(|error| error.to_string())?;
            let mut play = || scenario.play(&mut *executable).map_err(|error| error.to_string());
            let first = play()?;
            (1..scenario.plays).try_for_each(|_| compare::identical(&first, &play()?))?;
            Ok::<_, String>(first)
        };
        let play_once = |backend| scenario.play(&mut *load(backend)?);
        match &self.expect {
            Expect::Close(tolerance) => {
                let actual = repeatable()?;
                let expected = play_once(&Reference).map_err(|error| format!("the reference: {error}"))?;
                let width = scenario.program.width(scenario.program.result());
                compare::close(&actual, &expected, width, tolerance.at(backend.precision()))
            }
            Expect::Distribution(probabilities) => {
                compare::distribution(repeatable()?.into_iter().flat_map(|step| step.tokens), probabilities)
            }
            Expect::Refusal => match play_once(backend) {
                Err(Error::NonFiniteWeight(_) | Error::NonFiniteLogits | Error::AttentionRange) => {
                    Ok("refused".into())
                }
                Err(error) => Err(format!("the wrong error: {error}")),
                Ok(_) => Err("gave results where an error was due".into()),
            },
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.op, self.description)
    }
}

struct Cases(Vec<Case>);

impl Cases {
    fn add(
        &mut self,
        op: &'static str,
        description: impl Into<String>,
        expect: impl Into<Expect>,
        build: impl Fn(&mut Random) -> Scenario + Send + Sync + 'static,
    ) {
        self.0.push(Case {
            op,
            description: description.into(),
            expect: expect.into(),
            build: Box::new(build),
        });
    }
}

enum Expect {
    /// The reference's tokens, and nearly its logits.
    Close(Tolerance),
    /// Tokens with these probabilities.
    Distribution(Vec<f64>),
    /// An error that blames the numbers.
    Refusal,
}

impl From<Tolerance> for Expect {
    fn from(tolerance: Tolerance) -> Self {
        Self::Close(tolerance)
    }
}

/// A limit on the normalised squared error. The errors of independent roundings add up.
#[derive(Clone, Copy)]
struct Tolerance {
    /// Matmuls on the way to the result, each weighted by how much later ops amplify its error.
    matmuls: u32,
    other: f64,
}

impl Tolerance {
    /// For arithmetic in f32, with room for fast exponentials and sines.
    const F32: Self = Self { matmuls: 0, other: 1e-10 };
    /// For queries and probabilities in f16. The softmax multiplies the former's error by the scores' variance.
    const ATTENTION: Self = Self { matmuls: 0, other: 3e-6 };
    /// For a Q8_0 cache whose inputs differ from the reference's, and so may round the other way. On each side,
    /// the keys and the values then bring 3e-5 each.
    const CODES: Self = Self { matmuls: 0, other: 1.2e-4 };

    const fn matmuls(matmuls: u32) -> Self {
        Self { matmuls, other: 0.0 }
    }

    fn at(self, precision: Precision) -> f64 {
        f64::from(self.matmuls) * precision.matmul_error() + self.other
    }
}

/// A program and the batches to run on it.
struct Scenario {
    program: Program,
    limits: Limits,
    batches: Vec<Batch>,
    /// How often to run them all.
    plays: usize,
}

impl Scenario {
    /// Runs the batches, with as many in flight as the back end allows.
    fn play(&self, executable: &mut dyn Executable) -> crate::Result<Vec<Outputs>> {
        let mut outputs = Vec::new();
        for (batch, submitted) in self.batches.iter().zip(1..) {
            executable.submit(batch)?;
            let wants_logits = batch.spans.iter().any(|span| matches!(span.want, Want::Logits(_)));
            let drain = wants_logits || submitted == self.batches.len();
            while submitted - outputs.len() >= if drain { 1 } else { executable.queue_depth() } {
                outputs.push(executable.collect()?);
            }
        }
        Ok(outputs)
    }
}

#[cfg(test)]
mod tests;
