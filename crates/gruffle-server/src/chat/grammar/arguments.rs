//! The arguments of a call, in the formats that do not write them as JSON.
//!
//! The reader takes JSON in all of them. So a value with a keyword that is not known here is held to its schema as
//! JSON, and only plainer ones are in the model's own notation.

use std::collections::HashMap;

use gruffle::GrammarCompiler;
use serde_json::{Value as Json, json};

use super::{Builder, literal};
use crate::chat::syntax::{GEMMA_QUOTE, Syntax};

/// Keywords that rule out no value.
const ANNOTATIONS: &[&str] = &[
    "description",
    "title",
    "default",
    "examples",
    "$comment",
    "$schema",
    "$id",
    "$defs",
    "definitions",
    "x-guidance",
];
/// A chain of references can be of any length.
const MAX_DEPTH: usize = 32;

pub struct Arguments<'a, 'b> {
    grammar: &'a mut Builder<'b>,
    /// The tool's schema.
    root: &'a Json,
    /// The rule for each reference that has been met.
    references: HashMap<&'a str, String>,
}

/// A key, its schema, and whether it is required.
type Property<'a> = (&'a str, &'a Json, bool);

/// Each method returns an expression.
impl<'a, 'b> Arguments<'a, 'b> {
    pub fn of(grammar: &'a mut Builder<'b>, root: &'a Json) -> String {
        let mut this = Self { grammar, root, references: HashMap::new() };
        match this.grammar.syntax {
            Syntax::Xml => this.xml_parameters(),
            Syntax::Python => this.members(properties(root), ["(", "=", ", ", ")"], 0),
            Syntax::Gemma => this.plain(root, 0).unwrap_or_else(|| this.grammar.json(root.clone())),
            _ => this.grammar.json(root.clone()),
        }
    }

    fn xml_parameters(&mut self) -> String {
        const CLOSE: &str = "\n</parameter>\n";
        let mut parameters = String::new();
        for (key, property, is_required) in properties(self.root) {
            let value = match (property["type"].as_str(), property["enum"].as_array()) {
                (Some("string"), None) => self.grammar.until(CLOSE),
                (Some("string"), Some(choices)) => any_of(
                    choices.iter().filter_map(Json::as_str).map(|text| literal(&format!("{text}{CLOSE}"))),
                ),
                (Some("boolean"), _) => format!("{} {}", self.value(property, 0), literal(CLOSE)),
                _ => format!("{} {}", self.json(property), literal(CLOSE)),
            };
            let open = literal(&format!("<parameter={key}>\n"));
            parameters += &format!("({open} {value}){} ", if is_required { "" } else { "?" });
        }
        parameters + &literal("</function>")
    }

    fn members(
        &mut self,
        properties: Vec<Property<'a>>,
        [open, equals, comma, close]: [&str; 4],
        depth: usize,
    ) -> String {
        // The members from some place on: as the first ones, and after another.
        let (mut as_first, mut as_later) = (literal(""), literal(""));
        for (key, property, is_required) in properties.into_iter().rev() {
            let fits = |it: char| it.is_alphanumeric() || it == '_' || it == '-' && self.is_gemma();
            let key = if !key.is_empty() && key.chars().all(fits) { key.into() } else { literal(key) };
            let member =
                format!("{} {}", literal(&format!("{key}{equals}")), self.value(property, depth + 1));
            let present = self.grammar.rule("", format!("{member} {as_later}"));
            let [first, later] = [as_first, as_later]
                .map(|absent| if is_required { String::new() } else { format!("| {absent}") });
            as_first = self.grammar.rule("", format!("{present} {first}"));
            as_later = self.grammar.rule("", format!("{} {present} {later}", literal(comma)));
        }
        format!("{} {as_first} {}", literal(open), literal(close))
    }

    fn value(&mut self, schema: &'a Json, depth: usize) -> String {
        self.plain(schema, depth).unwrap_or_else(|| self.json(schema))
    }

    /// None if only JSON will do.
    fn plain(&mut self, schema: &'a Json, depth: usize) -> Option<String> {
        let keywords = schema.as_object().filter(|_| depth < MAX_DEPTH)?;
        let has_only = |known: &[&str]| {
            keywords.keys().all(|key| known.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str()))
        };
        match &schema["type"] {
            _ if has_only(&["$ref"]) => self.reference(schema["$ref"].as_str()?, depth),
            _ if has_only(&["anyOf"]) => {
                let choices = schema["anyOf"].as_array().filter(|choices| !choices.is_empty())?;
                Some(any_of(choices.iter().map(|choice| self.value(choice, depth + 1))))
            }
            Json::Array(kinds) if has_only(&["type"]) && !kinds.is_empty() => {
                Some(any_of(kinds.iter().map(|kind| self.any_value_of(kind))))
            }
            kind if kind == "string" && has_only(&["type", "enum"]) && keywords.contains_key("enum") => {
                let choices = schema["enum"].as_array().filter(|choices| !choices.is_empty())?;
                let choices: Option<Vec<_>> = choices.iter().map(|it| self.quoted(it.as_str()?)).collect();
                Some(any_of(choices?))
            }
            kind if kind == "array" && has_only(&["type", "items", "minItems", "maxItems"]) => {
                self.array(schema, depth)
            }
            kind if kind == "object"
                && has_only(&["type", "properties", "required", "additionalProperties"]) =>
            {
                self.object(schema, depth)
            }
            kind => has_only(&["type"]).then(|| self.any_value_of(kind)),
        }
    }

    fn reference(&mut self, path: &'a str, depth: usize) -> Option<String> {
        if let Some(name) = self.references.get(path) {
            return Some(name.clone());
        }
        let (target, name) = (self.root.pointer(path.strip_prefix('#')?)?, self.grammar.name("rule"));
        self.references.insert(path, name.clone());
        let body = self.value(target, depth + 1);
        Some(self.grammar.define(name, "", body))
    }

    fn any_value_of(&mut self, kind: &Json) -> String {
        let in_python = match kind.as_str() {
            Some("string") if self.is_gemma() => {
                return format!("{} {}", self.grammar.marker(GEMMA_QUOTE), self.grammar.until(GEMMA_QUOTE));
            }
            Some("string") => r#"| /'([^'\\]|\\['"\\nrt])*'/"#,
            Some("boolean") => r#"| "True" | "False""#,
            Some("null") => r#"| "None""#,
            _ => "",
        };
        format!("({} {in_python})", self.grammar.json(json!({ "type": kind })))
    }

    fn quoted(&self, text: &str) -> Option<String> {
        if self.is_gemma() {
            let quote = self.grammar.marker(GEMMA_QUOTE);
            (!text.contains(GEMMA_QUOTE)).then(|| format!("{quote} {} {quote}", literal(text)))
        } else {
            let spellings = [literal(text), format!("'{text}'")];
            (!text.contains(['\'', '\\'])).then(|| any_of(spellings.iter().map(|it| literal(it))))
        }
    }

    fn array(&mut self, schema: &'a Json, depth: usize) -> Option<String> {
        let bound = |key| schema.get(key).map_or(Some(None), |it| it.as_u64().map(Some));
        let (least, most) = (bound("minItems")?.unwrap_or(0), bound("maxItems")?);
        let items = schema.get("items").filter(|items| items.is_object())?;
        if most.is_some_and(|most| most < least.max(1)) {
            return None;
        }
        let item = self.value(items, depth + 1);
        let (item, comma) = (self.grammar.rule("", item), literal(if self.is_gemma() { "," } else { ", " }));
        let more = match most {
            Some(1) => String::new(),
            Some(most) => format!("({comma} {item}){{{},{}}}", least.saturating_sub(1), most - 1),
            None => format!("({comma} {item}){{{},}}", least.saturating_sub(1)),
        };
        Some(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// Gemma is shown the keys in alphabetical order, and writes them so. Python's objects are JSON's.
    fn object(&mut self, schema: &'a Json, depth: usize) -> Option<String> {
        let mut properties = properties(schema);
        properties.sort_by_cached_key(|(key, ..)| key.to_lowercase());
        let required = properties.iter().filter(|&&(.., is_required)| is_required).count();
        let names_its_keys = required == schema["required"].as_array().map_or(0, Vec::len)
            && (!properties.is_empty() || schema["additionalProperties"] == false);
        (self.is_gemma() && names_its_keys).then(|| self.members(properties, ["{", ":", ",", "}"], depth))
    }

    /// A part of the tool's schema as one of its own, in which its references still resolve.
    fn json(&mut self, schema: &Json) -> String {
        // Such a grammar will be refused, and the copies would grow with the square of the schema.
        if self.grammar.source.len() > GrammarCompiler::MAX_SOURCE_BYTES {
            return literal("");
        }
        let mut part = schema.clone();
        let has_references = redirect(&mut part);
        if let Some(keywords) = part.as_object_mut() {
            keywords
                .extend(self.root.get("x-guidance").map(|options| ("x-guidance".into(), options.clone())));
            if has_references {
                let mut root = self.root.clone();
                // With an id of its own, the copy would be what its references start from.
                root.as_object_mut().and_then(|keywords| keywords.remove("$id"));
                redirect(&mut root);
                keywords.insert("$defs".into(), json!({ "tool": root }));
            }
        }
        self.grammar.json(part)
    }

    fn is_gemma(&self) -> bool {
        self.grammar.syntax == Syntax::Gemma
    }
}

fn any_of(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}

/// Without those that are forbidden.
fn properties(schema: &Json) -> Vec<Property<'_>> {
    let is_required =
        |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
    let allowed =
        schema["properties"].as_object().into_iter().flatten().filter(|(_, property)| **property != false);
    allowed.map(|(key, property)| (key.as_str(), property, is_required(key))).collect()
}

/// Makes references into the tool's schema lead to its copy under `$defs`, and says whether there were any.
fn redirect(schema: &mut Json) -> bool {
    let mut found = false;
    if let Some(Json::String(path)) = schema.get_mut("$ref")
        && (path == "#" || path.starts_with("#/"))
    {
        path.insert_str(1, "/$defs/tool");
        found = true;
    }
    match schema {
        Json::Object(keywords) => keywords.values_mut().for_each(|it| found |= redirect(it)),
        Json::Array(items) => items.iter_mut().for_each(|it| found |= redirect(it)),
        _ => {}
    }
    found
}
