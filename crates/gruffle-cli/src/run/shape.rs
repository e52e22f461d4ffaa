//! The flags that shape an answer.

use std::path::PathBuf;

use anyhow::Result;
use gruffle::{GrammarCompiler, Model, Request, Tokenizer};

use crate::common::input::read_text;
use crate::common::sampling::SamplingFlags;

#[derive(clap::Args)]
#[command(next_help_heading = "Answer", group = clap::ArgGroup::new("form").conflicts_with("ignore_eos"))]
pub struct ShapeFlags {
    /// End the answer before this text; may be repeated
    #[arg(short = 'r', long, alias = "reverse-prompt", value_name = "TEXT")]
    stop: Vec<String>,
    /// Answer in JSON that fits this schema; {} is any JSON
    #[arg(short, long, value_name = "SCHEMA", group = "form")]
    json_schema: Option<String>,
    /// A file that holds the schema
    #[arg(long, value_name = "FILE", group = "form")]
    json_schema_file: Option<PathBuf>,
    /// Answer in text that fits this grammar, in GBNF or in Lark
    #[arg(long, value_name = "GRAMMAR", group = "form")]
    grammar: Option<String>,
    /// A file that holds the grammar
    #[arg(long, value_name = "FILE", group = "form")]
    grammar_file: Option<PathBuf>,
    #[command(flatten)]
    pub sampling: SamplingFlags,
}

/// Puts the flags on a request.
pub type Shape = Box<dyn Fn(Request) -> Request>;

impl ShapeFlags {
    pub fn shape(&self, model: &Model, tokenizer: &Tokenizer) -> Result<Shape> {
        self.sampling.check_tokens(tokenizer)?;
        let sampling = self.sampling.apply(model.sampling(), tokenizer);
        let source = |text: &Option<String>, file: &Option<PathBuf>| {
            file.as_deref().map(read_text).or(text.clone().map(Ok)).transpose()
        };
        let grammar = match (
            source(&self.json_schema, &self.json_schema_file)?,
            source(&self.grammar, &self.grammar_file)?,
        ) {
            (Some(schema), _) => Some(GrammarCompiler::new(tokenizer)?.json_schema(&schema)?),
            (_, Some(grammar)) => Some(GrammarCompiler::new(tokenizer)?.gbnf_or_lark(&grammar)?),
            _ => None,
        };
        let stops = self.stop.clone();
        let max_tokens = self.sampling.max_tokens;
        Ok(Box::new(move |request| {
            let mut request = request.sampling(sampling.clone()).max_tokens(max_tokens);
            for stop in &stops {
                request = request.stop(stop);
            }
            match &grammar {
                Some(grammar) => request.grammar(grammar.clone()),
                None => request,
            }
        }))
    }
}
