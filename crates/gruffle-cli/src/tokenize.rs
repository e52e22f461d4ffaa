//! `gruffle tokenize`: the tokens of a text.

use std::ffi::OsString;
use std::fs;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use gruffle::{EncodeOptions, Tokenizer};

use crate::common::source::SourceFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The text, taken literally
    #[arg(short, long, value_name = "TEXT", group = "text")]
    prompt: Option<OsString>,
    /// A file, whose bytes are taken as they are
    #[arg(short, long, value_name = "FILE", group = "text")]
    file: Option<PathBuf>,
    /// Read standard input, even if it is a terminal [default: if it is not]
    #[arg(long, group = "text")]
    stdin: bool,
    /// Print only the ids, as [1, 2, 3]
    #[arg(long)]
    ids: bool,
    /// Add no BOS or EOS token
    #[arg(long)]
    no_bos: bool,
    /// Keep control tokens that are spelled out as text
    #[arg(long)]
    no_parse_special: bool,
    /// Print the number of tokens too
    #[arg(long)]
    show_count: bool,
    /// llama-tokenize needs this to take a text literally
    #[arg(long = "no-escape", hide = true)]
    _no_escape: bool,
    #[command(flatten)]
    source: SourceFlags,
}

pub fn run(args: Args) -> Result<()> {
    let text = read_text(&args)?;
    let tokenizer = Tokenizer::open(args.source.path()?)?;
    let options = EncodeOptions::default().add_special(!args.no_bos).parse_special(!args.no_parse_special);
    let ids = tokenizer.encode_with(text, options)?;

    let mut out = BufWriter::new(io::stdout().lock());
    if args.ids {
        writeln!(out, "{ids:?}")?;
    } else {
        for &id in &ids {
            writeln!(out, "{id:6} -> '{}'", printable(tokenizer.spelling(id)))?;
        }
    }
    if args.show_count {
        writeln!(out, "Total number of tokens: {}", ids.len())?;
    }
    Ok(out.flush()?)
}

fn read_text(args: &Args) -> Result<Vec<u8>> {
    if let Some(prompt) = &args.prompt {
        return Ok(prompt.as_encoded_bytes().to_vec());
    }
    if let Some(path) = &args.file {
        return fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    }
    if io::stdin().is_terminal() && !args.stdin {
        bail!("there is no text to tokenize: give it with -p or -f, or pipe it in");
    }
    let mut text = Vec::new();
    io::stdin().read_to_end(&mut text).context("cannot read standard input")?;
    Ok(text)
}

/// Escapes line breaks, other control characters and parts of characters, to keep a token on one line.
fn printable(piece: &[u8]) -> String {
    let mut text = String::new();
    for chunk in piece.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character.is_control() || character == '\\' {
                true => text.extend(character.escape_default()),
                false => text.push(character),
            }
        }
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}
