//! The flags that shape an answer.

use std::path::PathBuf;

use anyhow::Result;
use gruffle::{AnswerFormat, Chat, Grammar, GrammarCompiler, Message, Model, Request, Sampling, Tokenizer};
use tracing::warn;

use crate::common::input::read_text;
use crate::common::reasoning::ReasoningFlags;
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
    #[command(flatten)]
    reasoning: ReasoningFlags,
}

/// The flags, with what they mean for one model.
pub struct Shape<'a> {
    flags: &'a ShapeFlags,
    sampling: Sampling,
    grammar: Option<Grammar>,
}

impl ShapeFlags {
    pub fn shape(&self, model: &Model, tokenizer: &Tokenizer) -> Result<Shape<'_>> {
        self.sampling.check_tokens(tokenizer)?;
        let sampling = self.sampling.apply(model.sampling(), tokenizer);
        let source = |text: &Option<String>, file: &Option<PathBuf>| {
            file.as_deref().map(read_text).or(text.clone().map(Ok)).transpose()
        };
        let grammar = match (
            source(&self.json_schema, &self.json_schema_file)?,
            source(&self.grammar, &self.grammar_file)?,
        ) {
            (Some(schema), _) => Some(compile_schema(&GrammarCompiler::new(tokenizer)?, &schema)?),
            (_, Some(grammar)) => Some(GrammarCompiler::new(tokenizer)?.gbnf_or_lark(&grammar)?),
            _ => None,
        };
        Ok(Shape { flags: self, sampling, grammar })
    }
}

/// Warns of a keyword that cannot be enforced, and holds the answer to the others.
fn compile_schema(compiler: &GrammarCompiler, schema: &str) -> Result<Grammar> {
    compiler.json_schema(schema).or_else(|error| {
        let Ok(schema) = serde_json::from_str(schema) else { return Err(error.into()) };
        let grammar = compiler.answer_format(&AnswerFormat::JsonSchema(schema))?;
        warn!("{error}, so the answer is held to the rest");
        Ok(grammar.expect("a schema has a grammar"))
    })
}

impl Shape<'_> {
    pub fn chat(&self, messages: Vec<Message>) -> Request {
        let mut chat = Chat::new(messages);
        chat.variables = self.flags.reasoning.variables();
        self.apply(self.flags.reasoning.reasoning().limit(Request::chat(chat)))
    }

    pub fn text(&self, text: String) -> Request {
        self.apply(Request::text(text))
    }

    pub fn hides_reasoning(&self) -> bool {
        self.flags.reasoning.hides_reasoning()
    }

    fn apply(&self, request: Request) -> Request {
        let request = request.sampling(self.sampling.clone()).max_tokens(self.flags.sampling.max_tokens);
        let request = self.flags.stop.iter().fold(request, Request::stop);
        self.grammar.iter().cloned().fold(request, Request::grammar)
    }
}
