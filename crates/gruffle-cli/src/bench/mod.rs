//! `gruffle bench`: tokens a second for prefill and for decode, through the engine that `run` uses.

mod report;
mod test;

use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use gruffle::{Engine, Model, Options, Speculation};

use crate::common::engine::EngineFlags;
use crate::common::source::SourceFlags;
use crate::common::speculation::SpeculationFlags;
use report::{Format, Report};
use test::Test;

/// The length of every draft under `--spec-accept`, unless the flags give another. It is llama.cpp's default.
const DRAFT_TOKENS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Prompt lengths; 0 skips these tests
    #[arg(short = 'p', long, value_name = "N,..", value_delimiter = ',', default_value = "512,4096")]
    n_prompt: Vec<u32>,
    /// Tokens to generate; 0 skips these tests
    #[arg(short = 'n', long, value_name = "N,..", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in each sequence's context
    #[arg(short = 'd', long, value_name = "N,..", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Sequences that generate at once
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1")]
    parallel: Vec<NonZeroU32>,
    /// Timed runs of each test, after one that is not timed
    #[arg(short, long, value_name = "N", default_value = "5")]
    repetitions: NonZeroU32,
    /// Speculate with full drafts, of 3 tokens by default, and keep this many tokens a round on average [default: no speculation]
    #[arg(long, value_name = "X")]
    spec_accept: Option<f64>,
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    /// Random weights in place of a file: a shape such as llama3-8b or mamba2-2.7b, and a type such as q4_k_m
    #[arg(long, value_name = "SHAPE:TYPE", group = "source", help_heading = "Model")]
    synthetic: Option<String>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

pub fn run(args: Args) -> Result<()> {
    let tests = args.tests();
    ensure!(!tests.is_empty(), "there is nothing to measure: -p and -n are both 0");
    let model = match &args.synthetic {
        Some(name) => gruffle::unstable::synthetic_model(name)?,
        None => args
            .engine
            .open(&args.source.locate(args.spec_accept.is_some() && args.speculation.wants_head())?)?,
    };
    let mut engine = load(&model, &args, &tests)?;
    ensure!(
        args.spec_accept.is_none() || engine.speculates(),
        "--spec-accept needs speculation, which the flags or the memory plan turn off"
    );
    let mut report = Report::start(args.output, model.name(), engine.device())?;
    for test in tests {
        test.measure(&mut engine)?;
        let runs = (0..args.repetitions.get()).map(|_| test.measure(&mut engine));
        let (samples, hit_rates): (Vec<f64>, Vec<Option<f64>>) = runs.collect::<Result<_>>()?;
        let hit_rate = hit_rates.into_iter().sum::<Option<f64>>().map(|sum| sum / samples.len() as f64);
        report.add(test, samples, hit_rate)?;
    }
    report.finish()
}

/// Loads one engine for all tests, with a KV cache so large that no sequence ever waits.
fn load(model: &Model, args: &Args, tests: &[Test]) -> Result<Engine> {
    let flags = &args.engine;
    let most = |size: fn(&Test) -> usize| tests.iter().map(size).max().unwrap_or(0);
    let needed = most(Test::context);
    let context = match flags.context {
        None => needed,
        Some(0) => model.trained_context(),
        Some(tokens) => tokens,
    };
    ensure!(needed <= context, "a test needs {needed} tokens, but the context holds {context}");
    let options = flags.options(model)?.prefix_reuse(false).context(context);
    let options =
        options.sequences(most(|test| test.n_parallel)).cache_tokens(most(Test::cache_tokens).max(context));
    Ok(Engine::new(model, args.with_speculation(options)?)?)
}

impl Args {
    fn with_speculation(&self, options: Options) -> Result<Options> {
        let Some(kept) = self.spec_accept else { return Ok(options.speculation(Speculation::Off)) };
        let drafts =
            self.speculation.spec_draft_n_max.unwrap_or(DRAFT_TOKENS).min(gruffle_core::PAGE_TOKENS - 1);
        ensure!(
            (1.0..=drafts as f64 + 1.0).contains(&kept),
            "with drafts of {drafts} tokens (--spec-draft-n-max), --spec-accept must be from 1 to {}",
            drafts + 1
        );
        let options = self.speculation.apply(options, &self.source)?.draft_tokens(drafts);
        Ok(gruffle::unstable::with_set_acceptance(options, kept))
    }

    fn tests(&self) -> Vec<Test> {
        let sizes = |list: &[u32]| {
            list.iter().filter(|&&size| size > 0).map(|&size| size as usize).collect::<Vec<_>>()
        };
        let mut tests = Vec::new();
        for &depth in &self.n_depth {
            let empty =
                Test { n_prompt: 0, n_gen: 0, n_depth: depth as usize, n_parallel: 1, spec_accept: None };
            tests.extend(sizes(&self.n_prompt).into_iter().map(|n_prompt| Test { n_prompt, ..empty }));
            for n_gen in sizes(&self.n_gen) {
                tests.extend(self.parallel.iter().map(|count| Test {
                    n_gen,
                    n_parallel: count.get() as usize,
                    spec_accept: self.spec_accept,
                    ..empty
                }));
            }
        }
        tests
    }
}
