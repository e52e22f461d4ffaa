//! `gruffle ops test`

use std::io::{self, Write};
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use gruffle_core::suite;
use indicatif::ProgressBar;
use tracing::{Level, debug, enabled};

use super::{Selection, skip};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Cases to run at once
    #[arg(short, long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> Result<()> {
    let mut cases = args.selection.choose(suite::cases(), |case| (case.op, &case.description))?;
    let backend = args.selection.backend()?;
    let skipped = skip(&mut cases, &*backend, |case| case.op);
    for alike in skipped.chunk_by(|(_, a), (_, b)| a == b) {
        writeln!(io::stdout(), "SKIPPED {} of the cases: {}", alike.len(), alike[0].1)?;
    }
    let bar =
        if enabled!(Level::INFO) { ProgressBar::new(cases.len() as u64) } else { ProgressBar::hidden() };
    let failed = suite::run(&*backend, &cases, args.jobs.get(), |case, outcome| {
        bar.inc(1);
        bar.suspend(|| match outcome {
            Ok(measured) => debug!("passed {case}: {measured}"),
            // If stdout is broken, the last line's write reports it.
            Err(fault) => _ = writeln!(io::stdout(), "FAILED {case}: {fault}"),
        });
    });
    bar.finish_and_clear();
    let rest = if skipped.is_empty() { String::new() } else { format!(", {} skipped", skipped.len()) };
    let written = writeln!(io::stdout(), "{} passed, {failed} failed{rest}", cases.len() - failed);
    ensure!(failed == 0, "{} disagrees with the reference", backend.describe());
    Ok(written?)
}
