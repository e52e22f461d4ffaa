//! Compiles JSON schemas, Lark and GBNF for one vocabulary.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, panic, thread};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, panic_utils};
use serde_json::Value as Json;

use super::answer_format::{AnswerFormat, check_grammar};
use super::gbnf;
use super::lark::{self, json_expression};
use super::matcher::Grammar;
use super::schema::{Demand, check_size, compile_all};
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// llguidance follows references by recursion, so a chain of them needs a stack in proportion to its source.
/// Only the part that is used takes memory.
const STACK_PER_SOURCE_BYTE: usize = 2 << 10;
const BASE_STACK_BYTES: usize = 8 << 20;

/// Makes [`Grammar`]s for one vocabulary. It indexes the vocabulary first, so it is worth keeping.
///
/// ```no_run
/// # use gruffle::{Engine, GrammarCompiler, Message, Model, Options, Request};
/// # let mut engine = Engine::new(&Model::open("model.gguf")?, Options::default())?;
/// let number = GrammarCompiler::new(engine.tokenizer())?.json_schema(r#"{"type": "integer"}"#)?;
/// let answer = engine.generate(Request::chat([Message::user("What is 6 x 7?")]).grammar(number))?.text()?;
/// # Ok::<(), gruffle::Error>(())
/// ```
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// Indexes a vocabulary. Fails if it has no token to end a text with.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let ids = 0..tokenizer.vocabulary_size() as u32;
        let ends = tokenizer.ends();
        let Some(&end) = ends.first() else {
            return Err(Error::Unsupported("a grammar needs an end token, and the model has none".into()));
        };
        let word = |id| match tokenizer.piece(id) {
            [] => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.spelling(id)].concat(),
            piece => piece.to_vec(),
        };
        let trie = TokTrie::from(&TokRxInfo::new(ids.end, end), &ids.map(word).collect::<Vec<_>>());
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(ends)));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(invalid)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// JSON that fits a schema. A keyword that cannot be enforced is an error.
    pub fn json_schema(&self, schema: &str) -> Result<Grammar> {
        let not_json = |error| Error::Invalid(format!("the schema is not JSON: {error}"));
        self.schema(Demand {
            tool: None,
            schema: serde_json::from_str(schema).map_err(not_json)?,
            is_strict: true,
        })
    }

    /// A grammar in [llguidance's variant of Lark](https://github.com/guidance-ai/llguidance/blob/main/docs/syntax.md),
    /// from its rule `start`. Like a schema, it may have up to 256 KiB.
    pub fn lark(&self, source: &str) -> Result<Grammar> {
        check_size(source)?;
        if gbnf::is_gbnf(source) {
            return Err(Error::Unsupported("the grammar is in GBNF, not in Lark".into()));
        }
        self.compile_with_stack(source)
    }

    /// A grammar in GBNF, llama.cpp's notation, from its rule `root`. It may have up to 256 KiB.
    pub fn gbnf(&self, source: &str) -> Result<Grammar> {
        check_size(source)?;
        let trie = self.0.tok_env().tok_trie();
        let token =
            |spelling: &str| trie.get_special_token(spelling).or(trie.token_id_at_bytes(spelling.as_bytes()));
        self.compile_with_stack(&lark::write(&gbnf::read(source, &token)?))
    }

    /// A grammar in GBNF or in Lark, whichever its first rule is written in.
    pub fn gbnf_or_lark(&self, source: &str) -> Result<Grammar> {
        if gbnf::is_gbnf(source) { self.gbnf(source) } else { self.lark(source) }
    }

    /// The grammar of an answer format, within that format's limits. Plain text needs none.
    pub fn answer_format(&self, format: &AnswerFormat) -> Result<Option<Grammar>> {
        let AnswerFormat::Grammar(source) = format else {
            return format.demand().map(|demand| self.schema(demand.within_limits()?)).transpose();
        };
        check_grammar(source)?;
        self.gbnf_or_lark(source).map(Some)
    }

    fn schema(&self, demand: Demand) -> Result<Grammar> {
        let write = |only: &[(usize, &Json)]| Ok(format!("start: {}", json_expression(only[0].1.clone())));
        compile_all(&[demand], write, |source| self.lark(source))
    }

    fn compile_with_stack(&self, source: &str) -> Result<Grammar> {
        thread::scope(|scope| {
            let thread =
                thread::Builder::new().stack_size(BASE_STACK_BYTES + STACK_PER_SOURCE_BYTE * source.len());
            let no_room =
                |error| Error::OutOfMemory(format!("cannot start a thread to compile a grammar: {error}"));
            let compiling = thread.spawn_scoped(scope, || self.compile(source)).map_err(no_room)?;
            compiling.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    fn compile(&self, source: &str) -> Result<Grammar> {
        let create = AssertUnwindSafe(|| self.0.create_parser(TopLevelGrammar::from_lark(source.into())));
        let parser = panic_utils::catch_unwind(create).map_err(invalid)?;
        let mut matcher = Box::new(Matcher::new(Ok(parser)));
        // Some faults show only in use.
        matcher.compute_mask_or_eos().map_err(invalid)?;
        Ok(Grammar { matcher, vocabulary: self.0.tok_env().tok_trie().vocab_size() })
    }
}

/// llguidance quotes the source on the lines that follow its complaint, and reports its own panics as errors.
fn invalid(error: impl fmt::Display) -> Error {
    let text = error.to_string();
    let complaint =
        text.lines().next().filter(|line| !line.contains("panic: ")).unwrap_or("it cannot be compiled");
    Error::Invalid(format!("the schema or grammar is invalid: {complaint}"))
}

impl fmt::Debug for GrammarCompiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GrammarCompiler").finish_non_exhaustive()
    }
}
