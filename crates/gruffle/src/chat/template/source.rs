//! A model's compiled templates.

use super::jinja::Jinja;
use super::variables::Variables;
use crate::chat::error::{ChatError, Result};

pub struct Templates {
    pub usual: Jinja,
    /// Some models have a second template for chats with tools. If it is invalid, only those chats fail.
    pub for_tools: Option<std::result::Result<Jinja, String>>,
}

impl Templates {
    pub fn render(&self, variables: Variables) -> Result<String> {
        let jinja = match self.for_tools.as_ref().filter(|_| variables.has_tools()) {
            None => &self.usual,
            Some(Ok(jinja)) => jinja,
            Some(Err(fault)) => return Err(ChatError::Failed(format!("for tools, {fault}"))),
        };
        jinja.render(variables.into_value())
    }
}

pub fn compile(source: &str) -> Result<Jinja> {
    let source = source.trim_start_matches('\u{FEFF}');
    // A format's name, an empty file or some other text would compile, and drop every message.
    if !source.contains("{{") {
        return Err(ChatError::Invalid("it has no {{ expression }}, so it would write no message".into()));
    }
    Jinja::compile(source)
}
