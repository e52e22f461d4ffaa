//! The fields that hold an answer to a schema or a grammar. Every route takes every spelling.

use gruffle::AnswerFormat;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::body::Body;
use crate::error::{ApiError, Result, demand};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    response_format: Option<ResponseFormat>,
    text: Nested,
    output_config: Nested,
    output_format: Option<ResponseFormat>,
    json_schema: Option<Json>,
    grammar: Option<String>,
    structured_outputs: StructuredOutputs,
    guided_json: Option<Json>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
}

#[derive(Default, Deserialize)]
struct Nested {
    format: Option<ResponseFormat>,
}

/// vLLM's constraints, which it used to spell as `guided_json` and so on.
#[derive(Default, Deserialize)]
struct StructuredOutputs {
    json: Option<Json>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
}

/// Chat completions nest the schema one level deeper than responses do.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Json> },
    JsonSchema { json_schema: Option<Map<String, Json>>, schema: Option<Json>, strict: Option<bool> },
}

impl ResponseFormat {
    fn format(self) -> Result<AnswerFormat> {
        match self {
            Self::Text => Ok(AnswerFormat::Text),
            Self::JsonObject { schema } => {
                Ok(AnswerFormat::JsonSchema(schema.unwrap_or(json!({ "type": "object" }))))
            }
            Self::JsonSchema { json_schema, schema, strict } => {
                let nested = json_schema.as_ref().and_then(|fields| fields.get("strict")?.as_bool());
                let is_strict = strict.or(nested) == Some(true);
                let schema = schema.or(json_schema.and_then(|mut fields| fields.remove("schema")));
                schema
                    .map(if is_strict { AnswerFormat::StrictJsonSchema } else { AnswerFormat::JsonSchema })
                    .ok_or_else(|| ApiError::invalid("the json_schema format needs a schema"))
            }
        }
    }
}

pub fn read(body: &Body) -> Result<AnswerFormat> {
    let fields: Fields = body.read()?;
    let vllm = fields.structured_outputs;
    let any_object = (vllm.json_object == Some(true)).then_some(ResponseFormat::JsonObject { schema: None });
    let typed = [
        fields.response_format,
        fields.text.format,
        fields.output_config.format,
        fields.output_format,
        any_object,
    ];
    let mut formats = typed.into_iter().flatten().map(ResponseFormat::format).collect::<Result<Vec<_>>>()?;
    for schema in [fields.json_schema, fields.guided_json, vllm.json].into_iter().flatten() {
        formats.push(schema_format(schema)?);
    }
    let grammars = [fields.grammar, fields.guided_grammar, vllm.grammar].into_iter().flatten();
    let patterns = [fields.guided_regex, vllm.regex].into_iter().flatten().map(|it| regex_grammar(&it));
    let choices = [fields.guided_choice, vllm.choice].into_iter().flatten().map(|it| choice_grammar(&it));
    formats.extend(
        grammars.chain(patterns).chain(choices).filter(|it| !it.is_empty()).map(AnswerFormat::Grammar),
    );

    formats.retain(|format| *format != AnswerFormat::Text);
    formats.dedup();
    demand(formats.len() <= 1, "a request may have only one response format, schema or grammar")?;
    Ok(formats.pop().unwrap_or_default())
}

/// vLLM also takes a schema as JSON within a string.
fn schema_format(schema: Json) -> Result<AnswerFormat> {
    let not_json = |error| ApiError::invalid(format!("the schema is not JSON: {error}"));
    match schema {
        Json::String(text) if text.is_empty() => Ok(AnswerFormat::Text),
        Json::String(text) => serde_json::from_str(&text).map(AnswerFormat::JsonSchema).map_err(not_json),
        schema => Ok(AnswerFormat::JsonSchema(schema)),
    }
}

/// Lark writes a regular expression between slashes and on one line. An empty pattern gives no grammar.
fn regex_grammar(pattern: &str) -> String {
    let mut literal = String::new();
    let mut is_escaped = false;
    for character in pattern.chars() {
        if matches!(character, '/' | '\n') && !is_escaped {
            literal.push('\\');
        }
        literal.push(if character == '\n' { 'n' } else { character });
        is_escaped = character == '\\' && !is_escaped;
    }
    if literal.is_empty() { literal } else { format!("start: /{literal}/") }
}

/// Lark's strings are JSON's. An empty list gives no grammar.
fn choice_grammar(choices: &[String]) -> String {
    let literals: Vec<_> = choices.iter().map(|choice| json!(choice).to_string()).collect();
    if literals.is_empty() { String::new() } else { format!("start: {}", literals.join(" | ")) }
}
