//! Stray calls: those without their opener, and those within reasoning that the model never closes.
//!
//! Such text may also be an example or a draft, so it is held back until what follows it tells.

use std::mem;
use std::sync::Arc;

use super::cursor::{Cursor, Halt, Read};
use super::group::Group;
use super::prose::Place;
use super::signs::{Signs, find_marker};
use crate::chat::format::ToolCallFormat;
use crate::chat::tool::{Tool, ToolCall};

/// Says whether a chat allows a call. No grammar has held a stray one.
pub type Vet = Box<dyn Fn(&ToolCall) -> bool + Send + Sync>;

/// Which stray calls a chat takes.
pub struct StrayRules {
    pub format: ToolCallFormat,
    pub tools: Arc<[Tool]>,
    pub in_answer: Signs,
    pub in_reasoning: Signs,
    /// Whether a reply may hold only one call.
    pub is_single: bool,
    pub vet: Vet,
}

/// Text that may turn out to be calls.
#[derive(Clone)]
pub struct Stray {
    rules: Arc<StrayRules>,
    /// The marker that ends the reasoning, if the text is within that.
    pub close: Option<&'static str>,
    /// Whether that marker has come.
    pub has_closed: bool,
    place: Place,
    /// How many bytes are known not to hold that marker.
    searched: usize,
    read: usize,
    group: Option<Group>,
    calls: Vec<ToolCall>,
}

impl Stray {
    pub fn new(rules: Arc<StrayRules>, close: Option<&'static str>, place: Place) -> Self {
        Self { rules, close, place, has_closed: false, searched: 0, read: 0, group: None, calls: Vec::new() }
    }

    /// Returns the calls that `held` starts with, and how many bytes they take. Malformed means that it is just text.
    pub fn judge(&mut self, held: &str, has_ended: bool, is_cut_off: bool) -> Read<(Vec<ToolCall>, usize)> {
        if self.place == Place::Quoted || is_cut_off && self.close.is_some() {
            return Err(Halt::Malformed);
        }
        let found = self.close.and_then(|close| find_marker(&held[self.searched..], close, has_ended));
        self.searched = found.map_or(held.len(), |at| self.searched + at);
        let (text, rest) = held.split_at(self.searched);
        let answer = self.close.and_then(|close| rest.strip_prefix(close));
        self.has_closed = answer.is_some();
        // A call that ends a sentence may be an example, and one that a limit ends may have been about to become one.
        let needs_closer = self.place == Place::MidSentence || is_cut_off;
        self.read_calls(text, has_ended || self.has_closed, needs_closer)?;
        // Calls within reasoning were only a draft if anything follows them.
        match answer.map(str::trim) {
            Some("") if !has_ended => return Err(Halt::Unfinished),
            Some("") => self.read = held.len(),
            Some(_) => return Err(Halt::Malformed),
            None => {}
        }
        if self.rules.is_single {
            self.calls.truncate(1);
        }
        let are_allowed = !self.calls.is_empty() && self.calls.iter().all(&self.rules.vet);
        are_allowed.then(|| (mem::take(&mut self.calls), self.read)).ok_or(Halt::Malformed)
    }

    /// Reads calls up to the text's end, or in an answer up to a marker that closes them.
    fn read_calls(&mut self, text: &str, has_ended: bool, needs_closer: bool) -> Read<()> {
        let StrayRules { format, tools, in_reasoning: signs, .. } = &*self.rules;
        let layout = format.layout();
        loop {
            let rest = &text[self.read..];
            let Some(group) = &mut self.group else {
                if has_ended && rest.trim().is_empty() {
                    self.read = text.len();
                    return if needs_closer { Err(Halt::Malformed) } else { Ok(()) };
                } else if !signs.start(rest).or_else(|halt| if has_ended { Ok(false) } else { Err(halt) })? {
                    return Err(Halt::Malformed);
                }
                let has_opener = !layout.open.is_empty() && rest.trim_start().starts_with(layout.open);
                let begin = if has_opener { Group::new } else { Group::without_opener };
                self.group = Some(begin(*format, Arc::clone(tools)));
                continue;
            };
            let mut cursor = Cursor::new(rest, has_ended);
            match group.step(&mut cursor) {
                Ok(()) => {
                    self.read = text.len() - cursor.rest.len();
                    self.calls.extend(group.take(false));
                    let is_closed = self.group.take_if(|group| group.is_closed()).is_some();
                    if is_closed && self.close.is_none() && !layout.close.is_empty() {
                        return Ok(());
                    }
                }
                Err(Halt::Unfinished) if !has_ended => return Err(Halt::Unfinished),
                // A model that leaves out the opener often leaves out the closer too.
                Err(halt) if group.is_closing() => {
                    self.group = None;
                    if halt == Halt::Unfinished {
                        self.read = text.len();
                    }
                }
                Err(_) => return Err(Halt::Malformed),
            }
        }
    }
}
