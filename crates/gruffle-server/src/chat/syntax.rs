//! The ways in which models write a tool call, and how each is read.

use serde_json::{Map, Value as Json};

use super::{Call, Tool};
use crate::answer::random_id;

/// The marker that opens a model's reasoning, the label that follows it, and the marker that closes it.
pub const REASONING: &[[&str; 3]] =
    &[["<think>", "", "</think>"], ["[THINK]", "", "[/THINK]"], ["<|channel>", "thought", "<channel|>"]];

const GEMMA_QUOTE: &str = "<|\"|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// `<tool_call>{"name": "f", "arguments": {..}}</tool_call>`: Qwen 2.5 and 3, Hermes.
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`: Qwen3-Coder, Qwen 3.5.
    Xml,
    /// `{"name": "f", "parameters": {..}}` as the whole answer: Llama 3.
    Llama,
    /// `[TOOL_CALLS]f[CALL_ID]..[ARGS]{..}`, with or without the id.
    Mistral,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {..}}]`: Mistral's older models.
    MistralList,
    /// `<|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>`: Gemma 4.
    Gemma,
}

impl Syntax {
    /// From a rendered chat that holds a call of the tool `probe`.
    pub fn recognize(text: &str) -> Option<Self> {
        let signs = [
            (Self::Xml, "<function=probe>"),
            (Self::Gemma, "<|tool_call>call:probe{"),
            (Self::Mistral, "[TOOL_CALLS]probe["),
            (Self::MistralList, "[TOOL_CALLS][{"),
            (Self::Hermes, "<tool_call>{\"name\":\"probe\""),
            (Self::Llama, "{\"name\":\"probe\",\"parameters\":{\"key\""),
        ];
        let text: String = text.split_whitespace().collect();
        signs.into_iter().find(|(_, sign)| text.contains(sign)).map(|(syntax, _)| syntax)
    }

    /// The strings that may be control tokens. The first opens a call.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Xml => &["<tool_call>", "</tool_call>"],
            Self::Llama => &["{"],
            Self::Mistral | Self::MistralList => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Gemma => &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
        }
    }

    /// The calls at the start of `text`, and the text after them. None if they are unfinished or malformed.
    pub fn read<'a>(self, text: &'a str, tools: &[Tool], ended: bool) -> Option<(Vec<Call>, &'a str)> {
        let mut cursor = Cursor(text);
        if self != Self::Llama {
            cursor.skip(self.markers()[0])?;
        }
        let calls = match self {
            Self::Hermes => vec![from_object(&cursor.json()?)?],
            Self::Xml => vec![read_xml(&mut cursor, tools)?],
            Self::Llama => {
                // No marker tells this from an answer in JSON.
                let object = cursor.json().filter(|object| object.get("parameters").is_some())?;
                vec![from_object(&object).filter(|call| find(tools, &call.name).is_some())?]
            }
            Self::Mistral => vec![call(cursor.until("[ARGS]")?.split('[').next()?, cursor.json()?)?],
            Self::MistralList => cursor.json()?.as_array()?.iter().map(from_object).collect::<Option<_>>()?,
            Self::Gemma => vec![read_gemma(&mut cursor)?],
        };
        // Models now and then end without closing a call that is otherwise whole.
        if matches!(self, Self::Hermes | Self::Xml | Self::Gemma) && !(ended && cursor.0.trim().is_empty()) {
            cursor.skip(self.markers()[1])?;
        }
        Some((calls, cursor.0))
    }
}

#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    /// Passes white space and `text`.
    fn skip(&mut self, text: &str) -> Option<()> {
        self.0.trim_start().strip_prefix(text).map(|rest| self.0 = rest)
    }

    /// Passes `end`, and returns what stood before it.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(end)?;
        Some(before)
    }

    fn json(&mut self) -> Option<Json> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next()?.ok()?;
        self.0 = &self.0[values.byte_offset()..];
        Some(value)
    }
}

fn call(name: &str, arguments: Json) -> Option<Call> {
    arguments.is_object().then(|| Call {
        id: format!("call_{}", random_id()),
        name: name.trim().into(),
        arguments,
    })
}

fn find<'a>(tools: &'a [Tool], name: &str) -> Option<&'a Tool> {
    tools.iter().find(|tool| tool.name == name)
}

fn from_object(object: &Json) -> Option<Call> {
    let arguments = match object.get("arguments").or(object.get("parameters")) {
        None => Map::new().into(),
        Some(Json::String(text)) => serde_json::from_str(text).ok()?,
        Some(arguments) => arguments.clone(),
    };
    call(object["name"].as_str()?, arguments)
}

fn read_xml(cursor: &mut Cursor, tools: &[Tool]) -> Option<Call> {
    cursor.skip("<function=")?;
    let name = cursor.until(">")?;
    let (schema, mut arguments) = (find(tools, name).map(Tool::schema).unwrap_or_default(), Map::new());
    while cursor.skip("<parameter=").is_some() {
        let (key, text) = (cursor.until(">")?, cursor.until("</parameter>")?);
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.into(), xml_value(text, &schema["properties"][key], &schema));
    }
    cursor.skip("</function>")?;
    call(name, arguments.into())
}

/// Strings have no quotes here, so only the schema tells the text `1` from the number.
fn xml_value(text: &str, property: &Json, schema: &Json) -> Json {
    // The templates write these as Python does.
    let parsed = match text {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" if property.is_object() && has_type(&Json::Null, property, schema) => Some(Json::Null),
        _ => serde_json::from_str(text).ok(),
    };
    let is_meant = |value: &Json| match value {
        // A grammar has the model quote all but a plain string.
        Json::String(_) => property["type"] != "string",
        _ => has_type(value, property, schema) || !has_type(&text.into(), property, schema),
    };
    parsed.filter(is_meant).unwrap_or(text.into())
}

/// Whether a property of the schema takes values of this one's type.
fn has_type(value: &Json, property: &Json, schema: &Json) -> bool {
    /// References may go round in a circle.
    const MAX_VISITS: usize = 256;
    let name = |value: &Json| match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    };
    let is_named = |kind: &Json| kind == name(value) || kind == "integer" && value.is_number();
    let mut alternatives = vec![property];
    for _ in 0..MAX_VISITS {
        let Some(next) = alternatives.pop() else { break };
        let choices = ["anyOf", "oneOf", "allOf"].into_iter().find_map(|key| next[key].as_array());
        if let Some(path) = next["$ref"].as_str() {
            alternatives.extend(schema.pointer(path.trim_start_matches('#')));
        } else if let Some(choices) = choices {
            alternatives.extend(choices);
        } else if match (&next["type"], next["enum"].as_array()) {
            (Json::Array(kinds), _) => kinds.iter().any(is_named),
            (Json::Null, Some(values)) => values.iter().any(|other| name(other) == name(value)),
            (Json::Null, None) => true,
            (kind, _) => is_named(kind),
        } {
            return true;
        }
    }
    false
}

/// JSON is read too, since that is what a grammar makes the model write.
fn read_gemma(cursor: &mut Cursor) -> Option<Call> {
    cursor.skip("call:")?;
    let name;
    (name, cursor.0) = cursor.0.split_at(cursor.0.find('{')?);
    if let Some(arguments) = cursor.json() {
        return call(name, arguments);
    }
    let (body, mut json) = (cursor.0.split(Syntax::Gemma.markers()[1]).next()?, String::new());
    for (index, stretch) in body.split(GEMMA_QUOTE).enumerate() {
        if index % 2 == 1 {
            json += &Json::from(stretch).to_string();
            continue;
        }
        for piece in stretch.split_inclusive(['{', '[', ',', ':']) {
            match piece.strip_suffix(':').map(str::trim).filter(|key| !key.is_empty()) {
                Some(key) => json += &format!("{}:", Json::from(key)),
                None => json += piece,
            }
        }
    }
    cursor.0 = &cursor.0[body.len()..];
    call(name, serde_json::from_str(&json).ok()?)
}
