//! The preamble is the text that an assistant says before its calls. Many templates drop it or write it late.
//!
//! A message of its own would break their rules of turns. So it is taken out before rendering, with a tag left
//! in the name of the first call, and is then spliced in where the model wrote it.

use std::mem;

use super::mark::Mark;
use crate::chat::format::{ToolCallFormat, harmony};
use crate::chat::message::Message;

/// No format has more bytes between the start of its calls and the first name.
const MAX_OPENING_BYTES: usize = 96;

pub struct Preambles {
    format: ToolCallFormat,
    mark: Mark,
    /// Each text by its tag's number, until it has been spliced in.
    texts: Vec<String>,
}

impl Preambles {
    /// Returns the messages without their preambles, and those.
    pub fn take(messages: Vec<Message>, format: ToolCallFormat) -> (Vec<Message>, Self) {
        let mut preambles = Self { format, mark: Mark::random(), texts: Vec::new() };
        let mut bare = Vec::new();
        for mut message in messages {
            if let Some(call) = message.tool_calls.first_mut().filter(|_| !message.content.is_empty()) {
                let text = mem::take(&mut message.content);
                if format == ToolCallFormat::Llama {
                    // Llama's call is a whole message, and the model must not learn to put text before one.
                    bare.push(Message::assistant(text));
                } else {
                    call.name.insert_str(0, &preambles.mark.tag(preambles.texts.len()));
                    preambles.texts.push(text);
                }
            }
            bare.push(message);
        }
        (bare, preambles)
    }

    /// Removes the tags from a rendered chat, and puts each preamble before its calls if their start is found.
    pub fn splice(mut self, rendered: &str) -> String {
        let (first, tags) = self.mark.split_at_tags(rendered);
        let mut prompt = first.to_owned();
        for (number, rest) in tags {
            // A template may repeat a call's name with its result, by when the text has been taken.
            let text =
                number.and_then(|number| self.texts.get_mut(number)).map(mem::take).unwrap_or_default();
            if let Some(start) = start_of_calls(&prompt, self.format).filter(|_| !text.is_empty()) {
                prompt.insert_str(start, &as_written(&text, self.format));
            }
            prompt += rest;
        }
        prompt
    }
}

/// Where the calls start in a prompt that ends just before the first one's name.
fn start_of_calls(prompt: &str, format: ToolCallFormat) -> Option<usize> {
    let layout = format.layout();
    let openers = match format {
        ToolCallFormat::Harmony => [harmony::START; 2],
        // DeepSeek's templates open only the chat's first group of calls.
        _ => [layout.open, layout.before_name],
    };
    let near = (prompt.len().saturating_sub(MAX_OPENING_BYTES)..).find(|&at| prompt.is_char_boundary(at))?;
    openers
        .into_iter()
        .filter(|opener| !opener.is_empty())
        .find_map(|it| Some(near + prompt[near..].rfind(it)?))
}

fn as_written(text: &str, format: ToolCallFormat) -> String {
    match format {
        ToolCallFormat::Harmony => {
            [harmony::START, "assistant", harmony::COMMENTARY, text, harmony::END].concat()
        }
        ToolCallFormat::Hermes | ToolCallFormat::Xml => format!("{text}\n"),
        _ => text.into(),
    }
}
