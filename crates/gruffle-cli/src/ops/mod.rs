//! `gruffle ops`: each op alone on a device, for its results or for its speed.

mod perf;
mod selection;
mod test;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Compare each op on the device with the scalar reference
    Test(test::Args),
    /// Measure each op's time, bandwidth and arithmetic, at the sizes of an 8B model
    Perf(perf::Args),
}

pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::Test(args) => test::run(args),
        Command::Perf(args) => perf::run(args),
    }
}
