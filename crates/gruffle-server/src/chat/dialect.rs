//! How a model writes tool calls and reasoning, as its template shows.

use std::sync::Arc;

use gruffle::{ChatTemplate, EncodeOptions, Error, Tokenizer};
use serde_json::json;

use super::grammar::{self, Thought};
use super::prompt::{self, Style};
use super::syntax::{REASONING, Syntax};
use super::{Call, Chat, Message, Parser, Role, Tool};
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
    /// In Lark.
    pub grammar: Option<String>,
    pub parser: Parser,
    /// Control tokens that the parser must see.
    pub markers: Vec<u32>,
}

impl Dialect {
    /// Renders made-up chats and looks at what comes out, which is surer than reading the template's source.
    pub fn new(template: ChatTemplate, tokenizer: Arc<Tokenizer>) -> Self {
        let render = |messages: Vec<Message>, tools: Vec<Tool>| {
            // Mistral's templates are the ones that insist on the form of a call's id.
            let style = Style { native: Some(Syntax::Mistral), has_system: true };
            let variables = prompt::variables(&Chat { messages, tools, ..Chat::default() }, style);
            template.render_variables(&tokenizer, &variables).unwrap_or_default()
        };
        let user = || Message::new(Role::User, "Hello.");
        let has_system =
            render(vec![Message::new(Role::System, "Be brief."), user()], vec![]).contains("Be brief.");

        let parameters = json!({ "type": "object", "properties": { "key": { "type": "string", "description": "A key." } } });
        let (name, parameters) = ("probe".to_owned(), parameters.as_object().cloned());
        let call = Call { id: "1".into(), name: name.clone(), arguments: json!({ "key": "value" }) };
        let calling = Message { calls: vec![call], ..Message::new(Role::Assistant, "") };
        let messages = vec![user(), calling, Message::result("1".into(), "Done.".into())];
        let text = render(
            messages,
            vec![Tool { name, description: Some("Probes.".into()), parameters, strict: None }],
        );
        let native = Syntax::recognize(&text).filter(|_| text.contains("Probes."));
        Self { template, tokenizer, style: Style { native, has_system } }
    }

    /// The name of the format in which tools are called.
    pub fn tool_format(&self) -> String {
        self.style.native.map_or("generic".into(), |syntax| format!("{syntax:?}").to_lowercase())
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        chat.check()?;
        let text = self.template.render_variables(&self.tokenizer, &prompt::variables(chat, self.style));
        Ok(text.map_err(Error::from)? + &chat.prefill)
    }

    pub fn turn(&self, chat: &Chat, format: &Format) -> Result<Turn> {
        chat.check()?;
        let variables = prompt::variables(chat, self.style);
        let mut prompt = self.template.encode_variables(&self.tokenizer, &variables).map_err(Error::from)?;
        let (mut thought, markup) =
            (self.thought_after(&prompt), EncodeOptions::default().add_special(false));
        // A prefill starts the answer, not the reasoning that the template opened.
        if let Thought::Begun([.., close]) = thought
            && !chat.prefill.is_empty()
        {
            prompt.extend(self.tokenizer.encode_with(format!("\n{close}\n\n"), markup).map_err(Error::from)?);
            thought = Thought::None;
        }
        let plain = markup.parse_special(false);
        prompt.extend(self.tokenizer.encode_with(&chat.prefill, plain).map_err(Error::from)?);

        let syntax = self.style.native.unwrap_or(Syntax::Hermes);
        let grammar = grammar::build(chat, format, syntax, thought, &|marker| self.control_token(marker))?;
        if let Format::Lark(_) = format {
            return Ok(Turn { prompt, grammar, parser: Parser::plain(), markers: Vec::new() });
        }
        let tools = chat.offered();
        let call_markers = if tools.is_empty() { &[] } else { syntax.markers() };
        let markers = call_markers.iter().chain(REASONING.as_flattened());
        let markers = markers.filter_map(|marker| self.control_token(marker)).collect();
        Ok(Turn { prompt, grammar, parser: Parser::new(thought, syntax, tools), markers })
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
