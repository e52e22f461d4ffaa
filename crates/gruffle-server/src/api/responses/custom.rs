//! Custom tools, whose input is free text. Templates know only functions, so each is a function of one string.

use gruffle::Tool;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::api::history;

/// How the compact arguments of a call start, if the model keeps to the schema.
const OPENING: &str = r#"{"input":""#;

#[derive(Deserialize)]
pub struct CustomTool {
    name: String,
    description: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    Grammar { syntax: String, definition: String },
}

/// A grammar cannot be enforced within a string of JSON, so the model reads it instead.
impl From<CustomTool> for Tool {
    fn from(CustomTool { name, description, format }: CustomTool) -> Self {
        let mut description = description.unwrap_or_default();
        history::append(&mut description, "Pass the whole text as the argument `input`.");
        if let Some(Format::Grammar { syntax, definition }) = format {
            history::append(&mut description, &format!("It must match this {syntax} grammar:\n{definition}"));
        }
        let input = json!({ "type": "string", "description": "The tool's input, as plain text." });
        let parameters = json!({ "type": "object", "properties": { "input": input }, "required": ["input"], "additionalProperties": false });
        Self::new(name, description, parameters)
    }
}

pub fn arguments(input: &str) -> Json {
    json!({ "input": input })
}

/// The input in a call's arguments, which may be unfinished. A model may have given it another name.
pub fn input(arguments: &str) -> String {
    if arguments.starts_with(OPENING) {
        return InputStream::default().read(arguments);
    }
    let fields: Json = serde_json::from_str(arguments).unwrap_or_default();
    let first_text = || fields.as_object()?.values().find_map(Json::as_str);
    fields["input"].as_str().or_else(first_text).unwrap_or(arguments).into()
}

/// Decodes a call's input while its arguments grow.
#[derive(Default)]
pub struct InputStream {
    /// How many bytes have been read of the string in the arguments, and how many they stood for.
    read: usize,
    decoded: usize,
}

impl InputStream {
    /// Takes the arguments so far, and returns what they add to the input.
    pub fn read(&mut self, arguments: &str) -> String {
        let rest = arguments.strip_prefix(OPENING).map_or("", |string| &string[self.read..]);
        let mut is_escaped = false;
        let end = rest.find(|character| {
            let closes = character == '"' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            closes
        });
        let rest = &rest[..end.unwrap_or(rest.len())];
        // An unfinished escape waits for its end. The longest is a pair of surrogates, of 12 bytes.
        let decode =
            |end| Some((end, serde_json::from_str::<String>(&format!("\"{}\"", rest.get(..end)?)).ok()?));
        let (read, text) = (0..=rest.len()).rev().take(12).find_map(decode).unwrap_or_default();
        self.read += read;
        self.decoded += text.len();
        text
    }

    /// Takes the whole input, and returns the part of it that has not been read.
    pub fn finish(self, input: &str) -> &str {
        input.get(self.decoded..).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_is_the_same_however_its_arguments_arrive() {
        for (arguments, expected) in [
            (r#"{"input":"é\n\"\\\ud83d\ude00","more":"x"}"#, "é\n\"\\😀"),
            (r#"{"input":"cut \u00"#, "cut "),
            (r#"{"patch":"a"}"#, "a"),
            (r#"{"why":"a","input":"b"}"#, "b"),
        ] {
            assert_eq!(input(arguments), expected);
            let mut stream = InputStream::default();
            let starts = (0..=arguments.len()).filter_map(|end| arguments.get(..end));
            let streamed = String::from_iter(starts.map(|start| stream.read(start)));
            assert_eq!(streamed + stream.finish(expected), expected);
        }
    }
}
