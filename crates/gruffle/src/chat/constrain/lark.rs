//! Collects the rules of a grammar in Lark.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::grammar::schema::MAX_SOURCE_BYTES;
use crate::grammar::{json_expression, literal};
use crate::tokenizer::Tokenizer;

pub const ANY_TEXT: &str = "/(?s:.*)/";

/// A grammar in the making. Each method that returns a string returns an expression.
pub struct Lark<'a> {
    pub source: String,
    tokenizer: &'a Tokenizer,
    names: usize,
    /// The name of each definition by its text. Tools repeat the same few types, and a lexer pays for each copy.
    known: HashMap<String, String>,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { source: String::new(), tokenizer, names: 0, known: HashMap::new() }
    }

    /// Whether the grammar will be refused for its size, so that more work on it is wasted.
    pub fn is_too_large(&self) -> bool {
        self.source.len() > MAX_SOURCE_BYTES
    }

    /// A new name for a rule that refers to itself, and is [defined](Self::define) later.
    pub fn reserve(&mut self) -> String {
        self.name("rule")
    }

    pub fn define(&mut self, head: &str, body: &str) {
        self.source += &format!("{head}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.share("rule", "", body)
    }

    /// One lexeme, which may intersect and negate regular expressions.
    pub fn terminal(&mut self, body: &str) -> String {
        self.share("TERMINAL", "", body)
    }

    /// One lexeme that ends at its first match.
    pub fn lazy(&mut self, body: &str) -> String {
        let terminal = self.terminal(body);
        self.share("rule", "[lazy]", &terminal)
    }

    /// JSON that fits a schema.
    pub fn json(&mut self, schema: Json) -> String {
        self.rule(&json_expression(schema))
    }

    /// A marker as its control token, or else as text.
    pub fn marker(&self, marker: &str) -> String {
        self.tokenizer.control_token_of(marker).map_or(literal(marker), |id| format!("<[{id}]>"))
    }

    pub fn is_control(&self, marker: &str) -> bool {
        self.tokenizer.control_token_of(marker).is_some()
    }

    /// Any text, and then the marker.
    pub fn until(&mut self, marker: &str) -> String {
        let body = format!("{ANY_TEXT} {}", self.marker(marker));
        if self.is_control(marker) { self.rule(&body) } else { self.lazy(&body) }
    }

    fn share(&mut self, prefix: &str, options: &str, body: &str) -> String {
        let definition = format!("{prefix}{options}: {body}");
        if let Some(name) = self.known.get(&definition) {
            return name.clone();
        }
        let name = self.name(prefix);
        self.define(&format!("{name}{options}"), body);
        self.known.insert(definition, name.clone());
        name
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }
}

pub fn any_of(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}
