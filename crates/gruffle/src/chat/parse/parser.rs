//! The state machine over a whole reply.
//!
//! Whatever has not been passed on when a call turns out to be malformed or cut off is passed on as text.

use std::mem;
use std::sync::Arc;

use super::cursor::{Cursor, Halt};
use super::group::Group;
use super::prose::{Place, Prose};
use super::signs::{Signs, find_marker};
use super::stray::{Stray, StrayRules, Vet};
use crate::chat::format::{REASONING_MARKERS, ReplyStart, ToolCallFormat, harmony};
use crate::chat::message::Part;
use crate::chat::tool::Tool;

/// No harmony header is nearly this long. The limit keeps a model that writes none from being held back to its end.
const MAX_HEADER_BYTES: usize = 512;

/// What the parser makes of a stretch of the reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Part(Part),
    /// The markers and white space around reasoning, which belong to no part but set it off for a reader.
    Markup(String),
}

impl Piece {
    /// What a person who reads the reply sees of the piece.
    pub fn readable(&self) -> &str {
        match self {
            Self::Part(Part::ToolCall(_)) => "",
            Self::Part(part) => part.text(),
            Self::Markup(markup) => markup,
        }
    }

    pub fn into_part(self) -> Option<Part> {
        if let Self::Part(part) = self { Some(part) } else { None }
    }
}

#[derive(Clone, Default)]
pub struct Parser {
    /// Whether a call is passed on from when its name is known, rather than once it is whole.
    pub streams_calls: bool,
    /// Whether the reply is over, and its text dropped, once anything but another call follows a call.
    pub ends_after_calls: bool,
    /// Whether the reply ends at a limit, where the model would have gone on.
    pub is_cut_off: bool,
    has_called: bool,
    state: State,
    /// Text that has not been passed on yet.
    held: String,
    /// Whether the next white space follows a marker, and so is no part of any text.
    skips_space: bool,
    /// None if there are neither calls nor headers to look for.
    format: Option<ToolCallFormat>,
    tools: Arc<[Tool]>,
    /// The calls that are being read, and how many of the held bytes they have passed.
    group: Option<(Box<Group>, usize)>,
    /// None if the chat takes no stray calls.
    stray_rules: Option<Arc<StrayRules>>,
    /// What is known of the held text, while it may be stray calls.
    stray: Option<Box<Stray>>,
    prose: Prose,
    pieces: Vec<Piece>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// Reasoning may begin.
    Opening,
    /// Within the header of a [`harmony`] message.
    Header,
    /// Within reasoning, until this marker.
    Reasoning(&'static str),
    /// A call that is the whole answer may begin.
    Answering,
    #[default]
    Text,
    Calls,
    Stray,
    /// The reply is over, though the model has not ended it.
    Over,
}

impl Parser {
    /// A parser that passes everything on as text.
    pub fn plain() -> Self {
        Self::default()
    }

    pub(in crate::chat) fn new(start: ReplyStart, format: ToolCallFormat, tools: &[Tool]) -> Self {
        let state = match start {
            ReplyStart::InReasoning(markers) => State::Reasoning(markers.close),
            ReplyStart::Header => State::Header,
            ReplyStart::Answer | ReplyStart::MayReason(_) => State::Opening,
        };
        Self {
            state,
            skips_space: matches!(state, State::Reasoning(_)),
            format: Some(format).filter(|&format| format == ToolCallFormat::Harmony || !tools.is_empty()),
            tools: tools.into(),
            ..Self::default()
        }
    }

    /// Takes the [stray calls](super::stray) that `vet` allows.
    pub(in crate::chat) fn take_stray_calls(&mut self, is_single: bool, vet: Vet) {
        let Some(format) = self.format.filter(|_| !self.tools.is_empty()) else { return };
        let in_answer = Signs::without_opener(format, &self.tools);
        let in_reasoning = in_answer.clone().with_opener(format);
        let tools = Arc::clone(&self.tools);
        self.stray_rules = Some(StrayRules { format, tools, in_answer, in_reasoning, is_single, vet }.into());
    }

    /// Goes on with a message that has this answer so far, and so keeps white space at the reply's start.
    pub(in crate::chat) fn continue_after(&mut self, answer: &str) {
        self.skips_space = false;
        self.prose.push(answer);
    }

    /// The strings that the parser looks for, and that may be control tokens.
    pub(in crate::chat) fn markers(&self) -> impl Iterator<Item = &'static str> {
        let of_calls = self.format.map(|format| format.layout().markers).unwrap_or_default();
        of_calls.iter().copied().chain(REASONING_MARKERS.iter().flat_map(|it| [it.open, it.close]))
    }

    /// The marker that would end the reasoning, if the model is reasoning.
    pub fn reasoning_closer(&self) -> Option<&'static str> {
        match self.state {
            State::Reasoning(close) => Some(close),
            _ => self.stray.as_ref().filter(|stray| !stray.has_closed)?.close,
        }
    }

    /// Whether the reply has [ended after its calls](Self::ends_after_calls).
    pub fn is_over(&self) -> bool {
        self.state == State::Over
    }

    /// Takes more of the reply, and returns what is now certain. `ended` says that no more follows.
    pub fn push(&mut self, text: &str, ended: bool) -> Vec<Piece> {
        self.held += text;
        while let Some(next) = self.advance(ended) {
            self.state = next;
        }
        mem::take(&mut self.pieces)
    }

    /// Returns the next state, or None to wait for more text.
    fn advance(&mut self, ended: bool) -> Option<State> {
        match self.state {
            State::Opening => self.opening(ended),
            State::Header => self.header(ended),
            State::Reasoning(close) => {
                self.emit_before(Some(close), ended, Part::Reasoning);
                if !self.pass(close) {
                    return self.begin_stray();
                }
                if !self.has_headers() {
                    return Some(State::Answering);
                }
                self.pieces.push(Piece::Markup("\n</think>\n\n".into()));
                Some(State::Header)
            }
            State::Answering if self.format == Some(ToolCallFormat::Llama) => {
                match self.held.trim_start().chars().next() {
                    Some('{') => Some(State::Calls),
                    first => (first.is_some() || ended).then_some(State::Text),
                }
            }
            State::Answering => Some(State::Text),
            State::Text if self.has_headers() => {
                self.emit_before(Some(harmony::END), ended, Part::Text);
                self.pass(harmony::END).then_some(State::Header).or_else(|| self.begin_stray())
            }
            State::Text => {
                let open = self.format.map(|format| format.layout().open).filter(|open| !open.is_empty());
                let next = self.held.trim_start();
                let may_call = open.is_some_and(|open| next.starts_with(open) || open.starts_with(next));
                if self.ends_after_calls && self.has_called && !next.is_empty() && !may_call {
                    return Some(State::Over);
                }
                self.emit_before(open, ended, Part::Text);
                let is_opened = open.is_some_and(|open| self.held.trim_start().starts_with(open));
                is_opened.then_some(State::Calls).or_else(|| self.begin_stray())
            }
            State::Calls => self.calls(ended),
            State::Stray => self.stray(ended),
            State::Over => None,
        }
    }

    fn has_headers(&self) -> bool {
        self.format == Some(ToolCallFormat::Harmony)
    }

    fn opening(&mut self, ended: bool) -> Option<State> {
        for markers in REASONING_MARKERS {
            let opener = markers.opener();
            if self.pass(&opener) {
                return Some(State::Reasoning(markers.close));
            } else if opener.starts_with(self.held.trim_start()) && !ended {
                return None;
            }
        }
        Some(State::Answering)
    }

    /// A header that is cut off has nothing to pass on.
    fn header(&mut self, ended: bool) -> Option<State> {
        let Some((header, _)) = self.held.split_once(harmony::MESSAGE) else {
            let start = self.held.trim_start();
            let fits = |first: &&str| start.starts_with(first) || first.starts_with(start) && !ended;
            let is_header = start.len() < MAX_HEADER_BYTES && ["<|", "to="].iter().any(fits);
            return (!is_header).then_some(State::Text);
        };
        if header.contains(harmony::RECIPIENT) && !self.tools.is_empty() {
            return Some(State::Calls);
        }
        let is_reasoning = header.contains("analysis");
        self.held.drain(..header.len() + harmony::MESSAGE.len());
        self.skips_space = true;
        if !is_reasoning {
            return Some(State::Text);
        }
        // A header would mean nothing to a reader, so the usual marker stands in for it.
        self.pieces.push(Piece::Markup("<think>\n".into()));
        Some(State::Reasoning(harmony::END))
    }

    fn calls(&mut self, ended: bool) -> Option<State> {
        let format = self.format?;
        let (mut group, mut read) =
            self.group.take().unwrap_or_else(|| (Group::new(format, Arc::clone(&self.tools)).into(), 0));
        let mut passed_on = 0;
        let halt = loop {
            let mut cursor = Cursor::new(&self.held[read..], ended);
            if let Err(halt) = group.step(&mut cursor) {
                break Some(halt);
            }
            read = self.held.len() - cursor.rest.len();
            let piece = group.take(self.streams_calls);
            if piece.is_some() || group.is_closing() {
                passed_on = read;
            }
            if let Some(call) = piece {
                self.emit(Part::ToolCall(call));
            }
            if group.is_closed() {
                break None;
            }
        };
        self.held.drain(..passed_on);
        read -= passed_on;
        match halt {
            Some(Halt::Unfinished) if !ended => {
                self.group = Some((group, read));
                return None;
            }
            // Models now and then end without closing a call that is otherwise whole.
            Some(Halt::Unfinished) if group.is_closing() => self.held.clear(),
            _ => {
                let text = self.held.drain(..read).collect();
                self.emit(Part::Text(text));
            }
        }
        self.skips_space = halt.is_none();
        self.has_called |= halt.is_none();
        Some(if halt.is_none() { State::Answering } else { State::Text })
    }

    /// The signs of a stray call where the model now is.
    fn signs(&self) -> Option<&Signs> {
        let rules = self.stray_rules.as_ref()?;
        Some(if self.reasoning_closer().is_some() { &rules.in_reasoning } else { &rules.in_answer })
    }

    fn begin_stray(&mut self) -> Option<State> {
        self.signs().filter(|signs| signs.start(&self.held) == Ok(true))?;
        let close = self.reasoning_closer();
        let place = if close.is_some() { Place::Apart } else { self.prose.place_of(&self.held) };
        self.stray = Some(Stray::new(self.stray_rules.clone()?, close, place).into());
        Some(State::Stray)
    }

    fn stray(&mut self, ended: bool) -> Option<State> {
        let stray = self.stray.as_mut()?;
        let close = stray.close;
        let verdict = stray.judge(&self.held, ended, self.is_cut_off);
        self.stray.take_if(|_| verdict != Err(Halt::Unfinished))?;
        self.skips_space = verdict.is_ok();
        let Ok((calls, bytes)) = verdict else {
            // Another call may begin anywhere after this one's first character.
            let mut rest = self.held.trim_start().chars();
            rest.next();
            let text = self.held.drain(..self.held.len() - rest.as_str().len()).collect();
            self.emit(if close.is_some() { Part::Reasoning(text) } else { Part::Text(text) });
            return Some(close.map_or(State::Text, State::Reasoning));
        };
        self.held.drain(..bytes);
        calls.into_iter().for_each(|call| self.emit(Part::ToolCall(call)));
        let is_single = self.stray_rules.as_ref().is_some_and(|rules| rules.is_single);
        Some(if is_single { State::Over } else { State::Answering })
    }

    /// Passes the marker if only white space comes before it, and says whether it did.
    fn pass(&mut self, marker: &str) -> bool {
        let Some(rest) = self.held.trim_start().strip_prefix(marker) else { return false };
        self.emit_markup(self.held.len() - rest.len());
        self.skips_space = true;
        true
    }

    /// Passes on the text that is certain to be neither the marker, nor a stray call, nor the white space before one.
    fn emit_before(&mut self, marker: Option<&str>, ended: bool, kind: fn(String) -> Part) {
        if self.skips_space {
            self.emit_markup(self.held.len() - self.held.trim_start().len());
            self.skips_space = self.held.is_empty();
        }
        let held = self.held.as_str();
        let marker_at = marker.and_then(|marker| find_marker(held, marker, ended));
        let sign_at = self.signs().and_then(|signs| signs.find(held, ended));
        let certain = match marker_at.into_iter().chain(sign_at).min() {
            Some(at) => held[..at].trim_end(),
            None if !ended && (marker.is_some() || self.signs().is_some()) => held.trim_end(),
            None => held,
        };
        let text = self.held.drain(..certain.len()).collect();
        self.emit(kind(text));
    }

    fn emit_markup(&mut self, bytes: usize) {
        let markup: String = self.held.drain(..bytes).collect();
        if !markup.is_empty() && !self.has_headers() {
            self.pieces.push(Piece::Markup(markup));
        }
    }

    fn emit(&mut self, part: Part) {
        match &part {
            Part::Text(text) if self.stray_rules.is_some() => self.prose.push(text),
            Part::ToolCall(_) => self.prose.push("\n"),
            _ => {}
        }
        let is_joined = match self.pieces.last_mut() {
            Some(Piece::Part(last)) => last.absorb(&part),
            _ => false,
        };
        if !is_joined && !part.text().is_empty() {
            self.pieces.push(Piece::Part(part));
        }
    }
}
