//! How a model writes tool calls and reasoning, as its template shows.

use std::sync::Arc;

use gruffle::{ChatTemplate, EncodeOptions, Error, Mark, Tokenizer};
use serde_json::{Map, Value as Json};

use super::style::Style;
use super::syntax::{REASONING, Syntax, harmony};
use super::{Chat, Parser, Thought, grammar, prompt};
use crate::error::Result;
use crate::job::Format;

/// Enough of a prompt's end to hold a marker of reasoning, even byte by byte.
const TAIL_TOKENS: usize = 32;

pub struct Dialect {
    template: ChatTemplate,
    tokenizer: Arc<Tokenizer>,
    style: Style,
}

/// All that the engine and the reader of its text need for the assistant's next turn.
pub struct Turn {
    pub prompt: Vec<u32>,
    /// In Lark, or as the client wrote it.
    pub grammar: Option<String>,
    pub parser: Parser,
    /// Control tokens that the parser must see.
    pub markers: Vec<u32>,
}

impl Dialect {
    pub fn new(template: ChatTemplate, tokenizer: Arc<Tokenizer>) -> Self {
        Self { style: Style::of(&template, &tokenizer), template, tokenizer }
    }

    /// The name of the format in which tools are called.
    pub fn tool_format(&self) -> String {
        self.style.native.map_or("generic".into(), |syntax| format!("{syntax:?}").to_lowercase())
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        let variables = self.variables(chat, &str::to_owned)?;
        Ok(self.template.render_variables(&self.tokenizer, &variables).map_err(Error::from)? + &chat.prefill)
    }

    pub fn turn(&self, chat: &Chat, format: &Format) -> Result<Turn> {
        let (own, syntax) = (Mark::random(), self.style.syntax());
        let variables = self.variables(chat, &|text| own.insert(&self.tokenizer, text))?;
        let mut prompt =
            self.template.encode_variables(&self.tokenizer, &variables, &own).map_err(Error::from)?;
        let mut thought =
            if syntax == Syntax::Harmony { Thought::Channel } else { self.thought_after(&prompt) };
        let has_grammar = matches!(format, Format::Grammar(_));
        // A prefill starts the answer, not the reasoning, and a client's grammar knows of no headers.
        let to_answer = match thought {
            Thought::Begun([.., close]) if !chat.prefill.is_empty() => Some(format!("\n{close}\n\n")),
            Thought::Channel if !chat.prefill.is_empty() || has_grammar => Some(harmony::FINAL.into()),
            _ => None,
        };
        let markup = EncodeOptions::default().add_special(false);
        if let Some(text) = to_answer {
            prompt.extend(self.tokenizer.encode_with(text, markup).map_err(Error::from)?);
            thought = Thought::None;
        }
        let plain = markup.parse_special(false);
        prompt.extend(self.tokenizer.encode_with(&chat.prefill, plain).map_err(Error::from)?);

        let grammar = grammar::build(chat, format, syntax, thought, &|marker| self.control_token(marker))?;
        if has_grammar {
            return Ok(Turn { prompt, grammar, parser: Parser::plain(), markers: Vec::new() });
        }
        let parser = Parser::new(thought, syntax, chat.offered());
        Ok(Turn { prompt, grammar, markers: self.markers(&parser), parser })
    }

    /// The parser of a turn without tools, and its markers, if the model answers in channels.
    pub(super) fn channel_reader(&self) -> Option<(Parser, Vec<u32>)> {
        let parser = Parser::new(Thought::Channel, Syntax::Harmony, &[]);
        let markers = self.markers(&parser);
        (self.style.syntax() == Syntax::Harmony).then_some((parser, markers))
    }

    fn markers(&self, parser: &Parser) -> Vec<u32> {
        parser.markers().filter_map(|marker| self.control_token(marker)).collect()
    }

    fn variables(&self, chat: &Chat, markup: prompt::Markup) -> Result<Map<String, Json>> {
        chat.check().map(|()| prompt::variables(chat, self.style, markup))
    }

    fn thought_after(&self, prompt: &[u32]) -> Thought {
        let tail = prompt[prompt.len().saturating_sub(TAIL_TOKENS)..].iter();
        let tail: Vec<u8> = tail.flat_map(|&token| self.tokenizer.spelling(token)).copied().collect();
        let ends_with = |text: &str| tail.trim_ascii_end().ends_with(text.as_bytes());
        let thought = |&markers @ [open, label, close]: &[&'static str; 3]| match () {
            () if ends_with(&format!("{open}{label}")) => Some(Thought::Begun(markers)),
            () if ends_with(close) => Some(Thought::None),
            () => self.token(open).map(|_| Thought::Optional(markers)),
        };
        let mut found: Vec<_> = REASONING.iter().filter_map(thought).collect();
        // What the prompt shows counts for more than what the vocabulary has.
        found.sort_by_key(|thought| matches!(thought, Thought::Optional(_)));
        found.first().copied().unwrap_or(Thought::None)
    }

    /// The one token that spells a marker.
    fn token(&self, marker: &str) -> Option<u32> {
        let tokens = self.tokenizer.encode_with(marker, EncodeOptions::default().add_special(false)).ok()?;
        if let [token] = tokens[..] { Some(token) } else { None }
    }

    fn control_token(&self, marker: &str) -> Option<u32> {
        self.token(marker).filter(|&token| self.tokenizer.piece(token).is_empty())
    }
}
