//! Plainer forms of a tool's schema.
//!
//! Some templates write a schema in a notation of their own. They know only its simplest keywords, and fail on the
//! others or leave them out.

use serde_json::{Map, Value as Json, json};

use super::listing::parameters;
use super::turns::append;
use crate::chat::tool::Tool;
use crate::grammar::schema::{self, COMBINATORS};

/// Gemma 4's template takes a property with one of these names for a keyword, and leaves it out.
pub const KEYWORD_NAMES: &[&str] = &["description", "type", "properties", "required", "nullable"];

/// The keywords that are not repeated in a description.
const UNSAID: &[&str] = &["description", "title", "$defs", "definitions", "$schema", "discriminator"];
/// References can multiply a schema's size, so only this many are written out for one tool.
const MAX_INLINED: usize = 64;
const MAX_DEPTH: usize = 16;

/// What a template leaves out of a tool's schema without an error.
#[derive(Clone, Copy, Default)]
pub struct Omissions {
    /// What a `$ref` leads to.
    pub definitions: bool,
    /// The properties with [`KEYWORD_NAMES`].
    pub keyword_names: bool,
    /// The properties of the objects in an array.
    pub items: bool,
    /// The choices of a union. Such a template knows no constants, lists of numbers or dictionaries either.
    pub choices: bool,
}

impl Omissions {
    pub fn affect(self, tool: &Tool) -> bool {
        (self.definitions || self.keyword_names || self.items || self.choices)
            && self.hide_any(&json!({ "properties": parameters(tool)["properties"] }))
    }

    fn hide_any(self, schema: &Json) -> bool {
        let has_keyword_name = KEYWORD_NAMES.iter().any(|name| schema["properties"].get(name).is_some());
        let members = schema.as_object().into_iter().flat_map(Map::values);
        self.definitions && schema["$ref"].is_string()
            || self.keyword_names && has_keyword_name
            || self.items && schema["items"]["properties"].is_object()
            || self.choices && has_choices(schema)
            || members.chain(schema.as_array().into_iter().flatten()).any(|inner| self.hide_any(inner))
    }
}

fn has_choices(schema: &Json) -> bool {
    ["anyOf", "oneOf", "allOf"].iter().any(|keyword| schema[keyword].is_array())
        || schema.get("const").is_some()
        || schema["enum"].is_array() && schema["type"] != "string"
        || schema["additionalProperties"].as_object().is_some_and(|values| !values.is_empty())
}

/// The tool with a schema of the simplest keywords. What those cannot say is in the descriptions.
pub fn simplified(tool: &Tool, omissions: Omissions) -> Tool {
    let mut root = parameters(tool);
    if let Some(keywords) = root.as_object_mut() {
        keywords.retain(|keyword, _| !COMBINATORS.contains(&keyword.as_str()) && keyword != "description");
        keywords.insert("type".into(), "object".into());
    }
    let mut simplifier = Simplifier { root: &tool.parameters, omissions, open: Vec::new(), inlined: 0 };
    let mut parameters = simplifier.simplify(&root, 0);
    let mut description = tool.description.clone();
    if let Some(Json::String(notes)) = parameters.shift_remove("description") {
        append(&mut description, " ", &notes);
    }
    Tool::new(&tool.name, description, parameters.into())
}

/// The tool with its whole schema in its description, which no template looks into.
pub fn described(tool: &Tool) -> Tool {
    let mut description = tool.description.clone();
    append(&mut description, " ", &format!("Its arguments fit this JSON schema: {}", tool.parameters));
    Tool::new(&tool.name, description, Json::Null)
}

struct Simplifier<'a> {
    root: &'a Json,
    omissions: Omissions,
    /// The references that are being written out.
    open: Vec<String>,
    inlined: usize,
}

impl Simplifier<'_> {
    fn simplify(&mut self, schema: &Json, depth: usize) -> Map<String, Json> {
        let outer = self.open.len();
        let mut given = self.flatten(schema);
        let mut description = given.get("description").and_then(Json::as_str).unwrap_or_default().to_owned();
        given.retain(|keyword, value| !UNSAID.contains(&keyword.as_str()) && !value.is_null());
        let hidden = self.hidden(&given, depth);
        if depth < MAX_DEPTH {
            given.iter_mut().for_each(|(keyword, value)| self.simplify_within(keyword, value, depth + 1));
        }
        self.open.truncate(outer);

        let (mut simple, mut others): (Map<_, _>, Map<_, _>) =
            given.into_iter().partition(|(keyword, value)| depth < MAX_DEPTH && is_simple(keyword, value));
        if simple.get("type").is_some_and(|kind| kind == "object") {
            simple.entry("properties").or_insert(json!({}));
        }
        // Templates show an `enum` only beside the type `string`.
        if simple.contains_key("enum") {
            simple.entry("type").or_insert("string".into());
        }
        others.extend(hidden);
        if !others.is_empty() {
            append(&mut description, " ", &format!("Also in its schema: {}", Json::from(others)));
        }
        simple.extend((!description.is_empty()).then(|| ("description".into(), description.into())));
        simple
    }

    /// The simple keywords that the template leaves out all the same.
    fn hidden(&mut self, given: &Map<String, Json>, depth: usize) -> Map<String, Json> {
        let mut hidden = Map::new();
        let properties = given.get("properties").filter(|_| self.omissions.keyword_names);
        for (key, schema) in KEYWORD_NAMES.iter().filter_map(|&key| Some((key, properties?.get(key)?))) {
            hidden.entry("properties").or_insert(json!({}))[key] = schema.clone();
        }
        let items = given.get("items").filter(|items| {
            self.omissions.items && items["type"].as_str().is_none_or(|kind| kind == "object")
        });
        hidden.extend(items.map(|items| ("items".into(), items.clone())));
        hidden.values_mut().for_each(|value| self.inline(value, depth));
        hidden
    }

    /// Simplifies the subschemas in a keyword's value.
    fn simplify_within(&mut self, keyword: &str, value: &mut Json, depth: usize) {
        let mut simplify = |schema: &mut Json| *schema = self.simplify(schema, depth).into();
        match (keyword, value) {
            ("properties", Json::Object(properties)) => properties.values_mut().for_each(simplify),
            ("items", schema @ Json::Object(_)) => simplify(schema),
            // These end up in a description, where all that matters is that no reference leads out of it.
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "additionalProperties", value) => {
                self.inline(value, depth)
            }
            _ => {}
        }
    }

    fn inline(&mut self, value: &mut Json, depth: usize) {
        let outer = self.open.len();
        if value["$ref"].is_string() {
            *value = self.flatten(value).into();
        }
        match value {
            _ if depth > MAX_DEPTH => {}
            Json::Object(members) => members.values_mut().for_each(|inner| self.inline(inner, depth + 1)),
            Json::Array(items) => items.iter_mut().for_each(|inner| self.inline(inner, depth + 1)),
            _ => {}
        }
        self.open.truncate(outer);
    }

    /// A schema's keywords, with those behind a reference or in the only choice but null as its own.
    fn flatten(&mut self, schema: &Json) -> Map<String, Json> {
        let mut keywords = schema.as_object().cloned().unwrap_or_default();
        while let Some(inner) = self.take_target(&mut keywords).or_else(|| take_only_choice(&mut keywords)) {
            for (keyword, value) in inner {
                keywords.entry(keyword).or_insert(value);
            }
        }
        keywords
    }

    fn take_target(&mut self, keywords: &mut Map<String, Json>) -> Option<Map<String, Json>> {
        let path = keywords.get("$ref")?.as_str()?.to_owned();
        let may_inline = self.inlined < MAX_INLINED && !self.open.contains(&path);
        let target = schema::resolve(&path, self.root).filter(|_| may_inline)?.as_object()?;
        keywords.shift_remove("$ref");
        self.open.push(path);
        self.inlined += 1;
        Some(target.clone())
    }
}

fn is_simple(keyword: &str, value: &Json) -> bool {
    match keyword {
        "type" => value.is_string(),
        "nullable" => value.is_boolean(),
        "items" | "properties" => value.is_object(),
        "enum" | "required" => value.as_array().is_some_and(|items| items.iter().all(Json::is_string)),
        _ => false,
    }
}

/// Takes out a union or a list of types that leaves one choice beside null, and returns that choice.
fn take_only_choice(keywords: &mut Map<String, Json>) -> Option<Map<String, Json>> {
    ["anyOf", "oneOf", "allOf", "type"].into_iter().find_map(|keyword| {
        let choices = keywords.get(keyword)?.as_array()?;
        let is_null = |choice: &&Json| *choice == "null" || choice["type"] == "null";
        let (nulls, others): (Vec<_>, Vec<_>) = choices.iter().partition(is_null);
        let mut only = match others[..] {
            [Json::Object(choice)] => choice.clone(),
            [kind @ Json::String(_)] => Map::from_iter([("type".into(), kind.clone())]),
            _ => return None,
        };
        only.extend((!nulls.is_empty()).then(|| ("nullable".into(), true.into())));
        keywords.shift_remove(keyword);
        Some(only)
    })
}
