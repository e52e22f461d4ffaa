//! `gruffle ops perf`: the time, bandwidth and arithmetic rate of each op.

use std::io::{self, Write};
use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::{Context, Result};
use gruffle_suite::{self as suite, Benchmark, ScanPoint};
use serde::Serialize;

use super::selection::{SCAN_GRID, Selection};
use crate::common::output::{Format, print_json};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Tokens in a step [default: 1,512], or with `--op ssm_scan` in a sequence [default: 1,32,128,512,1024]
    #[arg(short = 'n', long, value_name = "N,..", value_delimiter = ',')]
    tokens: Vec<NonZeroU16>,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    selection: Selection,
}

/// One line of the report. Its rates are missing where the op is too quick to time.
#[derive(Serialize)]
struct Row<'a> {
    op: &'static str,
    shape: &'a str,
    n_tokens: usize,
    us: f64,
    gb_per_s: Option<f64>,
    tflop_per_s: Option<f64>,
    #[serde(flatten)]
    scan: Option<ScanSizes>,
}

/// A scan's sizes, under llama.cpp's names.
#[derive(Serialize)]
struct ScanSizes {
    d_state: usize,
    head_dim: usize,
    n_head: usize,
    n_seq_tokens: usize,
    n_seqs: usize,
}

impl<'a> Row<'a> {
    fn new(benchmark: &'a Benchmark, time: Duration) -> Self {
        let rate = |count: usize| (!time.is_zero()).then(|| count as f64 / time.as_secs_f64());
        Self {
            op: benchmark.op,
            shape: &benchmark.description,
            n_tokens: benchmark.tokens,
            us: time.as_nanos() as f64 / 1e3,
            gb_per_s: rate(benchmark.bytes).map(|rate| rate / 1e9),
            tflop_per_s: benchmark.flops.and_then(rate).map(|rate| rate / 1e12),
            scan: benchmark.call.map(|ScanPoint { shape, tokens, sequences }| ScanSizes {
                d_state: shape.state_size,
                head_dim: shape.head_size,
                n_head: shape.heads,
                n_seq_tokens: tokens,
                n_seqs: sequences,
            }),
        }
    }

    fn print(&self) -> io::Result<()> {
        let cell =
            |rate: Option<f64>, digits| rate.map(|rate| format!("{rate:.digits$}")).unwrap_or_default();
        let tokens = self.n_tokens.to_string();
        let us = format!("{:.1}", self.us);
        print_line([self.op, self.shape, &tokens, &us, &cell(self.gb_per_s, 1), &cell(self.tflop_per_s, 3)])
    }
}

pub fn run(args: Args) -> Result<()> {
    let given: Vec<usize> = args.tokens.iter().map(|tokens| tokens.get().into()).collect();
    let tokens_or = |default: &[usize]| if given.is_empty() { default.to_vec() } else { given.clone() };
    let all = match args.selection.op {
        Some(SCAN_GRID) => suite::scan_benchmarks(&tokens_or(&suite::SCAN_LENGTHS)),
        Some(Benchmark::READ) => vec![Benchmark::read()],
        _ => tokens_or(&[1, 512]).into_iter().flat_map(suite::benchmarks).collect(),
    };
    let benchmarks = args.selection.choose(all, |case| (case.op, &case.description))?;
    let backend = args.selection.backend()?;
    if args.output == Format::Text {
        print_line(["op", "shape", "tokens", "µs", "GB/s", "TFLOP/s"])?;
        print_line(["---", "---", "--:", "--:", "--:", "--:"])?;
    }
    let mut rows = Vec::new();
    for benchmark in &benchmarks {
        let time = benchmark.measure(&*backend);
        let row = Row::new(
            benchmark,
            time.with_context(|| format!("{}: {}", benchmark.op, benchmark.description))?,
        );
        match args.output {
            Format::Text => row.print()?,
            Format::Json => rows.push(row),
        }
    }
    if args.output == Format::Json { print_json(&rows) } else { Ok(()) }
}

fn print_line([op, shape, tokens, us, bandwidth, arithmetic]: [&str; 6]) -> io::Result<()> {
    writeln!(
        io::stdout(),
        "| {op:<10} | {shape:<46} | {tokens:>6} | {us:>10} | {bandwidth:>7} | {arithmetic:>8} |"
    )
}
