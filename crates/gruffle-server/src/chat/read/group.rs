//! Reads one group of tool calls, a step at a time.

use std::sync::Arc;

use serde_json::{Map, Value as Json};

use super::cursor::{Cursor, Halt, Read};
use super::value::Value;
use super::xml::Parameters;
use crate::answer::random_id;
use crate::chat::syntax::{Grouping, MISTRAL_ID, Syntax, harmony};
use crate::chat::{CallText, Tool};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone)]
pub struct Group {
    syntax: Syntax,
    tools: Arc<[Tool]>,
    next: Next,
    is_list: bool,
    has_envelope: bool,
    /// The object around a call, in a format that has one.
    envelope: Value,
    /// The call whose name is known, until all of it has been taken.
    call: Option<OpenCall>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Next {
    Marker,
    Bracket,
    Name,
    Arguments,
    /// What is left of a call after its arguments.
    Tail,
    Separator,
    Close,
    Nothing,
}

#[derive(Clone)]
struct OpenCall {
    id: String,
    name: String,
    arguments: Arguments,
    /// Bytes of them that have been taken.
    taken: usize,
}

#[derive(Clone)]
enum Arguments {
    Value(Value),
    Xml(Parameters),
}

impl Arguments {
    /// The JSON so far, and whether that is all.
    fn progress(&self) -> (&str, bool) {
        match self {
            Self::Value(value) => (&value.json, value.is_whole()),
            Self::Xml(parameters) => (&parameters.json, parameters.is_whole()),
        }
    }
}

impl Group {
    pub fn new(syntax: Syntax, tools: Arc<[Tool]>) -> Self {
        Self {
            syntax,
            tools,
            next: Next::Marker,
            is_list: false,
            has_envelope: false,
            envelope: Value::default(),
            call: None,
        }
    }

    /// Whether a call has ended, and no other has begun.
    pub fn is_closing(&self) -> bool {
        self.next > Next::Arguments
    }

    pub fn is_closed(&self) -> bool {
        self.next == Next::Nothing
    }

    /// What is new of the open call: only once it is whole, unless `early`. The first piece starts with `{`.
    pub fn take(&mut self, early: bool) -> Option<CallText> {
        let OpenCall { id, name, arguments, taken } = self.call.as_mut()?;
        let (json, is_whole) = arguments.progress();
        let arguments = Some(&json[*taken..]).filter(|new| !new.is_empty() && (early || is_whole))?.into();
        *taken = json.len();
        let piece = CallText { id: id.clone(), name: name.clone(), arguments, is_whole };
        self.call.take_if(|_| is_whole);
        Some(piece)
    }

    pub fn step(&mut self, cursor: &mut Cursor) -> Read<()> {
        let form = self.syntax.form();
        self.next = match self.next {
            Next::Marker => cursor.expect(form.open).map(|()| Next::Bracket)?,
            // Models write a list where their format has none, and the other way round.
            Next::Bracket => {
                self.is_list = cursor.passes("[")?;
                // LFM2 writes JSON if the system prompt asks for it.
                self.has_envelope =
                    self.syntax.has_envelope() || self.syntax == Syntax::Python && cursor.peek()? == '{';
                Next::Name
            }
            Next::Name if self.has_envelope => self.search_envelope(cursor)?,
            Next::Name => {
                let name = self.name(cursor)?;
                self.begin(name, cursor)?
            }
            Next::Arguments => {
                let arguments = &mut self.call.as_mut().expect("a name comes before arguments").arguments;
                match arguments {
                    Arguments::Value(value) => value.step(cursor)?,
                    Arguments::Xml(parameters) => parameters.step(cursor)?,
                }
                if arguments.progress().1 { Next::Tail } else { Next::Arguments }
            }
            Next::Tail if !self.has_envelope => {
                cursor.expect(form.after_arguments).map(|()| Next::Separator)?
            }
            Next::Tail if !self.envelope.is_whole() => self.envelope.step(cursor).map(|()| Next::Tail)?,
            Next::Tail => {
                self.envelope = Value::default();
                Next::Separator
            }
            Next::Separator if self.is_list && cursor.passes(",")? => Next::Name,
            Next::Separator if self.is_list => cursor.expect("]").map(|()| Next::Close)?,
            Next::Separator if form.grouping == Grouping::Lines && !{ *cursor }.passes(form.close)? => {
                Next::Name
            }
            Next::Separator => Next::Close,
            Next::Close | Next::Nothing => cursor.expect(form.close).map(|()| Next::Nothing)?,
        };
        Ok(())
    }

    /// Passes all that comes before a call's arguments.
    fn name<'a>(&self, cursor: &mut Cursor<'a>) -> Read<&'a str> {
        if self.syntax == Syntax::Harmony {
            // The recipient may stand before the channel or after it.
            let (header, message) = cursor.0.split_once(harmony::MESSAGE).ok_or(Halt::Unfinished)?;
            let at = header.find(harmony::RECIPIENT).ok_or(Halt::Malformed)?;
            let name = Cursor(&cursor.0[at + harmony::RECIPIENT.len()..]).word(Tool::allows_in_name);
            *cursor = Cursor(message);
            return name;
        }
        let form = self.syntax.form();
        cursor.expect(form.before_name)?;
        let name = cursor.word(Tool::allows_in_name)?;
        if self.syntax == Syntax::Mistral && cursor.passes(MISTRAL_ID)? {
            cursor.word(Tool::allows_in_name)?;
        }
        cursor.expect(form.before_arguments).map(|()| name)
    }

    fn begin(&mut self, name: &str, cursor: &mut Cursor) -> Read<Next> {
        let arguments = match self.syntax {
            Syntax::Xml => {
                Arguments::Xml(Parameters::new(self.tool(name).map(Tool::schema).unwrap_or_default()))
            }
            _ if "{(".contains(cursor.peek()?) => Arguments::Value(Value::default()),
            _ => return Err(Halt::Malformed),
        };
        self.open(name, arguments);
        Ok(Next::Arguments)
    }

    fn open(&mut self, name: &str, arguments: Arguments) {
        self.call =
            Some(OpenCall { id: format!("call_{}", random_id()), name: name.into(), arguments, taken: 0 });
    }

    /// Arguments that follow the name are read as they come. Any others are known when the envelope is whole.
    fn search_envelope(&mut self, cursor: &mut Cursor) -> Read<Next> {
        if self.envelope.is_whole() {
            let (name, arguments) = self.unwrap(&self.envelope.json).ok_or(Halt::Malformed)?;
            // A brace that closed it too early must not pass for a call without arguments.
            if arguments.as_object().is_some_and(Map::is_empty) && !self.is_at_call_end(*cursor)? {
                return Err(Halt::Malformed);
            }
            let mut value = Value::default();
            value.add(&arguments.to_string());
            self.open(&name, Arguments::Value(value));
            return Ok(Next::Tail);
        }
        if ARGUMENT_KEYS.iter().any(|key| self.envelope.awaits(key))
            && cursor.peek()? == '{'
            && let Some((name, _)) = self.unwrap(&format!("{}{{}}}}", self.envelope.json))
        {
            self.envelope.add("{}");
            return self.begin(&name, cursor);
        }
        self.envelope.step(cursor).map(|()| Next::Name)
    }

    fn is_at_call_end(&self, mut cursor: Cursor) -> Read<bool> {
        if self.is_list { Ok(",]".contains(cursor.peek()?)) } else { cursor.passes(self.syntax.form().close) }
    }

    /// The name and the arguments in an envelope, if it is a call.
    fn unwrap(&self, envelope: &str) -> Option<(String, Json)> {
        let envelope: Json = serde_json::from_str(envelope).ok()?;
        let (name, given) =
            (envelope["name"].as_str()?, ARGUMENT_KEYS.iter().find_map(|key| envelope.get(key)));
        if self.syntax == Syntax::Llama && (given.is_none() || self.tool(name).is_none()) {
            return None;
        }
        let arguments = match given {
            None => Map::new().into(),
            Some(Json::String(text)) => serde_json::from_str(text).ok()?,
            Some(arguments) => arguments.clone(),
        };
        arguments.is_object().then(|| (name.trim().into(), arguments))
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}
