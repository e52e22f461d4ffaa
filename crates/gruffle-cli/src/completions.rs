//! `gruffle completions`: a script that teaches a shell the commands and flags.

use std::io::{self, Write};

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args, mut program: clap::Command) -> Result<()> {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "gruffle", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
