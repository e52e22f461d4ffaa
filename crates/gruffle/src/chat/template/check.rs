//! Finds the messages that a template drops.

use std::collections::HashSet;

use super::mark::Mark;
use crate::chat::error::{ChatError, Result};
use crate::chat::message::{Message, Role};

/// A copy of a chat with a tag after each text, name and call. Its rendering shows which ones a template drops.
///
/// The prompt itself is rendered without tags, because templates look at how a text ends.
pub struct Check {
    mark: Mark,
    pub tagged: Vec<Message>,
    /// For each tag, the index of its message.
    owners: Vec<usize>,
}

impl Check {
    pub fn new(messages: &[Message]) -> Self {
        let mark = Mark::random();
        let mut tagged = messages.to_vec();
        let mut owners = Vec::new();
        for (index, message) in tagged.iter_mut().enumerate() {
            let name = message.name.as_mut().filter(|_| message.role != Role::Tool);
            let calls = message.tool_calls.iter_mut().map(|call| &mut call.name);
            let texts = [&mut message.content].into_iter().chain(name).chain(calls);
            for text in texts.filter(|text| !text.trim().is_empty()) {
                *text += &mark.tag(owners.len());
                owners.push(index);
            }
        }
        Self { mark, tagged, owners }
    }

    /// Fails unless the rendering of the tagged messages holds every tag.
    pub fn verify(&self, rendered: &str) -> Result<()> {
        let (_, tags) = self.mark.split_at_tags(rendered);
        let found: HashSet<usize> = tags.filter_map(|(number, _)| number).collect();
        match (0..self.owners.len()).find(|number| !found.contains(number)) {
            Some(number) => Err(ChatError::Omitted(self.owners[number])),
            None => Ok(()),
        }
    }
}
