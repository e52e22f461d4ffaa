//! The results, as a table that grows with each test or as JSON at the end.

use std::io::Write;

use anyhow::Result;
use gruffle::Device;
use serde::Serialize;

use super::test::Test;
use crate::common::output::print_json;
use crate::common::terminal;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Md,
    Json,
    Csv,
}

#[derive(Serialize)]
struct Row {
    model: String,
    device: String,
    #[serde(flatten)]
    test: Test,
    #[serde(flatten)]
    speed: Speed,
    #[serde(skip_serializing_if = "Option::is_none")]
    expert_hit_rate: Option<f64>,
}

/// A test's samples and their statistics, in tokens a second.
#[derive(Debug, PartialEq, Serialize)]
struct Speed {
    avg_ts: f64,
    stddev_ts: f64,
    median_ts: f64,
    samples_ts: Vec<f64>,
}

impl Speed {
    fn of(samples: Vec<f64>) -> Self {
        let count = samples.len();
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let mean = samples.iter().sum::<f64>() / count as f64;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        Self {
            avg_ts: mean,
            stddev_ts: (squares / (count - 1).max(1) as f64).sqrt(),
            median_ts: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            samples_ts: samples,
        }
    }
}

pub struct Report {
    format: Format,
    model: String,
    device: String,
    rows: Vec<Row>,
}

impl Report {
    pub fn start(format: Format, model: &str, device: Device) -> Result<Self> {
        let mut out = terminal::stdout();
        match format {
            Format::Md => {
                writeln!(out, "| {:<22} | {:>21} | {:>10} |", "test", "tokens/s", "median")?;
                writeln!(out, "|{:-<24}|{:->23}|{:->12}|", "", ":", ":")?;
            }
            Format::Csv => writeln!(
                out,
                "model,device,n_prompt,n_gen,n_depth,n_parallel,avg_ts,stddev_ts,median_ts,spec_accept"
            )?,
            Format::Json => {}
        }
        Ok(Self { format, model: model.into(), device: device.to_string(), rows: Vec::new() })
    }

    pub fn add(&mut self, test: Test, samples: Vec<f64>, expert_hit_rate: Option<f64>) -> Result<()> {
        let speed = Speed::of(samples);
        let Speed { avg_ts, stddev_ts, median_ts, .. } = speed;
        let Test { n_prompt, n_gen, n_depth, n_parallel, spec_accept } = test;
        let model = self.model.clone();
        let device = self.device.clone();
        match self.format {
            Format::Md => {
                let mean = format!("{avg_ts:.2} ± {stddev_ts:.2}");
                let name = match expert_hit_rate {
                    Some(rate) => format!("{test}, {:.0}% hits", 100.0 * rate),
                    None => test.to_string(),
                };
                writeln!(terminal::stdout(), "| {name:<22} | {mean:>21} | {median_ts:>10.2} |")?;
            }
            Format::Csv => writeln!(
                terminal::stdout(),
                "{},{device},{n_prompt},{n_gen},{n_depth},{n_parallel},{avg_ts},{stddev_ts},{median_ts},{}",
                csv_text(&model),
                spec_accept.map(|kept| kept.to_string()).unwrap_or_default(),
            )?,
            Format::Json => self.rows.push(Row { model, device, test, speed, expert_hit_rate }),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if self.format == Format::Json { print_json(&self.rows) } else { Ok(()) }
    }
}

/// Quotes a CSV field. A spreadsheet runs even a quoted field that starts like a formula, unless `'` comes first.
fn csv_text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    format!("\"{}{}\"", if is_formula { "'" } else { "" }, text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deviation_is_a_samples_and_the_median_lies_between_the_middle_two() {
        let samples_ts = vec![9.0, 1.0, 1.0, 5.0];
        let expected = Speed { avg_ts: 4.0, stddev_ts: (44.0_f64 / 3.0).sqrt(), median_ts: 3.0, samples_ts };
        assert_eq!(Speed::of(expected.samples_ts.clone()), expected);
        assert_eq!(Speed::of(vec![7.0]).stddev_ts, 0.0);
    }
}
