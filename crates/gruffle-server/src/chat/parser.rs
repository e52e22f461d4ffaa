//! Sorts a model's text into reasoning, text and tool calls as it streams, however it is cut into tokens.
//!
//! A call is passed on when it is whole. One that never becomes whole is passed on as the text that it is.

use std::mem;
use std::sync::Arc;

use super::grammar::Thought;
use super::syntax::{REASONING, Syntax};
use super::{Part, Tool};

#[derive(Clone)]
pub struct Parser {
    state: State,
    /// Text whose kind is not certain yet.
    held: String,
    /// Whether white space is dropped, as that after a marker is.
    skips_space: bool,
    calls: Option<(Syntax, Arc<[Tool]>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Reasoning may begin.
    Opening,
    /// Until this marker.
    Reasoning(&'static str),
    /// A call that is the whole answer may begin.
    Answering,
    Text,
    Call,
}

impl Parser {
    /// Passes everything on as text.
    pub fn plain() -> Self {
        Self { state: State::Text, held: String::new(), skips_space: false, calls: None }
    }

    pub(super) fn new(thought: Thought, syntax: Syntax, tools: &[Tool]) -> Self {
        let calls = (!tools.is_empty()).then(|| (syntax, tools.into()));
        match thought {
            Thought::Begun([.., close]) => {
                Self { state: State::Reasoning(close), skips_space: true, calls, ..Self::plain() }
            }
            _ => Self { state: State::Opening, calls, ..Self::plain() },
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning(_))
    }

    /// `ended` says that no more text follows.
    pub fn push(&mut self, text: &str, ended: bool) -> Vec<Part> {
        self.held += text;
        let mut parts = Vec::new();
        // Reading a long call again for each of its tokens would take quadratic time.
        if self.state != State::Call || ended || text.contains(['>', '}', ']']) {
            while let Some(next) = self.advance(ended, &mut parts) {
                self.state = next;
            }
        }
        parts.retain(|part| !matches!(part, Part::Text(text) | Part::Reasoning(text) if text.is_empty()));
        parts
    }

    /// The next state, or None to wait for more text.
    fn advance(&mut self, ended: bool, parts: &mut Vec<Part>) -> Option<State> {
        let syntax = self.calls.as_ref().map(|(syntax, _)| *syntax);
        match self.state {
            State::Opening => {
                let start = self.held.trim_start();
                for [open, label, close] in REASONING {
                    let opener = format!("{open}{label}");
                    if let Some(rest) = start.strip_prefix(&opener) {
                        return Some(self.resume(rest.len(), State::Reasoning(close)));
                    } else if opener.starts_with(start) && !ended {
                        return None;
                    }
                }
                Some(State::Answering)
            }
            State::Reasoning(close) => {
                parts.push(Part::Reasoning(self.take_before(Some(close), ended)));
                let rest = self.held.strip_prefix(close)?.len();
                Some(self.resume(rest, State::Answering))
            }
            State::Answering if syntax == Some(Syntax::Llama) => {
                match self.held.trim_start().chars().next() {
                    Some('{') => Some(State::Call),
                    first => (first.is_some() || ended).then_some(State::Text),
                }
            }
            State::Answering => Some(State::Text),
            State::Text => {
                let open = syntax.filter(|&syntax| syntax != Syntax::Llama).map(|syntax| syntax.markers()[0]);
                parts.push(Part::Text(self.take_before(open, ended)));
                self.held.starts_with(open?).then_some(State::Call)
            }
            State::Call => {
                let (syntax, tools) = self.calls.as_ref()?;
                let Some((calls, rest)) = syntax.read(&self.held, tools, ended) else {
                    parts.extend(ended.then(|| Part::Text(mem::take(&mut self.held))));
                    return None;
                };
                parts.extend(calls.into_iter().map(Part::Call));
                Some(self.resume(rest.len(), State::Answering))
            }
        }
    }

    /// Goes on after a marker, which `rest` bytes follow.
    fn resume(&mut self, rest: usize, state: State) -> State {
        self.held.drain(..self.held.len() - rest);
        self.skips_space = true;
        state
    }

    /// Takes the text that is certain to be neither the marker nor the white space before it.
    fn take_before(&mut self, marker: Option<&str>, ended: bool) -> String {
        if self.skips_space {
            self.held = self.held.trim_start().into();
            self.skips_space = self.held.is_empty();
        }
        let Some(marker) = marker else { return mem::take(&mut self.held) };
        if let Some(at) = self.held.find(marker) {
            return self.held.drain(..at).as_str().trim_end().into();
        }
        let doubtful =
            self.held.char_indices().map(|(at, _)| at).find(|&at| marker.starts_with(&self.held[at..]));
        let certain = self.held[..doubtful.unwrap_or(self.held.len())].trim_end().len();
        self.held.drain(..if ended { self.held.len() } else { certain }).collect()
    }
}
