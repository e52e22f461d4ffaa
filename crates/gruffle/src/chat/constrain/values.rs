//! Values that fit a tool's schema, in JSON or in a model's own notation.
//!
//! Objects, arrays and unions are spelled out here, so that keys may come in any order. A value with a keyword that
//! is not known here is left to llguidance as JSON, which the parser takes in every notation.

use std::collections::HashMap;

use serde_json::{Map, Value as Json, json};

use super::keywords::{beyond_members, constrains, is_exclusive};
use super::lark::{Lark, any_of};
use super::members::{self, Member, Punctuation};
use crate::chat::format::GEMMA_QUOTE;
use crate::grammar::literal;
use crate::grammar::schema::{self, COMBINATORS, KINDS, Variant};

/// A chain of references can be of any length, and each link takes stack.
const MAX_DEPTH: usize = 32;
/// The white space after a bracket or a comma is enough to indent, and too little for a model to lose itself in.
const SPACE: &str = r"(\x20|\n[\x20\t]{0,24})?";
const JSON_KEY: &str = r#"/"([^"\\\x00-\x1F]|\\["\\\/bfnrt])*":/"#;
const PYTHON_ESCAPE: &str = r"\\([^xuU]|x[0-9a-fA-F]{2}|u[0-9a-cefA-CEF][0-9a-fA-F]{3})";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notation {
    Json,
    Python,
    Gemma,
}

/// The values of one tool. Each method that returns a string returns an expression.
pub struct Values<'a, 'b> {
    pub lark: &'a mut Lark<'b>,
    /// The tool's schema, normalized.
    pub root: &'a Json,
    pub is_strict: bool,
    notation: Notation,
    /// The rules that may refer to themselves, by the text of their reference or their schema.
    rules: HashMap<String, String>,
    depth: usize,
}

impl<'a, 'b> Values<'a, 'b> {
    pub fn new(lark: &'a mut Lark<'b>, root: &'a Json, is_strict: bool, notation: Notation) -> Self {
        Self { lark, root, is_strict, notation, rules: HashMap::new(), depth: 0 }
    }

    pub fn value(&mut self, schema: &Json) -> String {
        if self.lark.is_too_large() {
            return literal("");
        }
        self.depth += 1;
        let spelled = if self.depth < MAX_DEPTH { self.spell_out(schema) } else { None };
        self.depth -= 1;
        spelled.unwrap_or_else(|| self.json(schema))
    }

    /// Returns None if only llguidance's JSON will do.
    fn spell_out(&mut self, schema: &Json) -> Option<String> {
        let empty = Map::new();
        let keywords = if schema == true { &empty } else { schema.as_object()? };
        let kind = schema["type"].as_str().or(keywords.get("properties").map(|_| "object"));
        let is_strict = self.is_strict;
        // Keys have no order to lose where none is named.
        let holds_all = is_strict || !keywords.contains_key("properties");
        let constraints =
            Vec::from_iter(keywords.keys().filter(|keyword| constrains(keyword, kind, holds_all)));
        let has_only = |known: &[&str]| constraints.iter().all(|keyword| known.contains(&keyword.as_str()));
        let list = |keyword: &str| schema[keyword].as_array().filter(|list| !list.is_empty());

        if constraints.is_empty() {
            return self.any_value();
        } else if has_only(&["$ref"]) {
            return self.reference(schema["$ref"].as_str()?);
        } else if has_only(&["allOf"]) && list("allOf")?.len() == 1 {
            return Some(self.value(&schema["allOf"][0]));
        } else if has_only(&["anyOf"]) || has_only(&["oneOf"]) && !is_strict {
            let choices = list("anyOf").or(list("oneOf"))?.iter().filter(|&choice| choice != false);
            return Some(any_of(choices.map(|choice| self.value(choice))));
        } else if COMBINATORS.iter().any(|&keyword| keywords.contains_key(keyword)) {
            return self.combined_objects(schema);
        } else if let Some(choices) = Variant::of(keywords).choices() {
            return self
                .choices(&choices, Variant::of(keywords))
                .filter(|_| has_only(&["type", "enum", "const"]));
        } else if let Some(kinds) = list("type") {
            let of_kind = |kind: &Json| {
                let mut narrowed = schema.clone();
                narrowed["type"] = kind.as_str()?.into();
                Some(self.value(&narrowed))
            };
            return kinds.iter().map(of_kind).collect::<Option<Vec<_>>>().map(any_of);
        }
        match kind? {
            "object" if has_only(&["type", "properties", "required", "additionalProperties"]) => {
                Some(self.object(&Variant::of(keywords)))
            }
            "array" if has_only(&["type", "items", "minItems", "maxItems"]) => self.array(schema),
            kind if has_only(&["type"]) => self.scalar(kind),
            _ => None,
        }
    }

    fn any_value(&mut self) -> Option<String> {
        (self.notation != Notation::Json)
            .then(|| self.recursive("true", |this| this.value(&json!({ "type": KINDS }))))
    }

    fn reference(&mut self, path: &str) -> Option<String> {
        let target = schema::resolve(path, self.root)?;
        Some(self.recursive(path, |this| this.value(target)))
    }

    /// An object whose properties lie in several subschemas, as those of a class and its base do.
    fn combined_objects(&mut self, schema: &Json) -> Option<String> {
        let objects = schema::object_variants(schema, self.root);
        let is_plain = |object: &Variant| {
            object.values("properties").next().is_some()
                && beyond_members(object, self.is_strict).is_none()
                && !is_exclusive(object, self.is_strict)
        };
        let are_all = objects.len() == schema::variants(schema, self.root)?.len();
        if objects.is_empty() || !are_all || !objects.iter().all(is_plain) {
            return None;
        }
        Some(self.recursive(&schema.to_string(), |this| any_of(objects.iter().map(|it| this.object(it)))))
    }

    /// A rule that may be met again while it is being written.
    fn recursive(&mut self, key: &str, write: impl FnOnce(&mut Self) -> String) -> String {
        if let Some(name) = self.rules.get(key) {
            return name.clone();
        }
        let name = self.lark.reserve();
        self.rules.insert(key.into(), name.clone());
        let body = write(self);
        self.lark.define(&name, &body);
        name
    }

    fn scalar(&mut self, kind: &str) -> Option<String> {
        let own = match (self.notation, kind) {
            (Notation::Gemma, "string") => {
                return Some(format!("({} {})", self.lark.marker(GEMMA_QUOTE), self.lark.until(GEMMA_QUOTE)));
            }
            (Notation::Python, "string") => {
                let quoted = |quote| format!(r"/{quote}([^{quote}\\]|{PYTHON_ESCAPE})*{quote}/");
                self.lark.terminal(&any_of(['"', '\''].map(quoted)))
            }
            (Notation::Python, "boolean") => r#""True" | "False""#.into(),
            (Notation::Python, "null") => r#""None""#.into(),
            _ => return None,
        };
        Some(any_of([self.json(&json!({ "type": kind })), own]))
    }

    /// The values of an `enum`, in a notation that spells strings otherwise than JSON does.
    fn choices(&self, choices: &[&Json], variant: Variant) -> Option<String> {
        let quote = self.lark.marker(GEMMA_QUOTE);
        let spell = |choice: &&Json| match (self.notation, choice) {
            (Notation::Gemma, Json::String(text))
                if variant.admits("string") && !text.contains(GEMMA_QUOTE) =>
            {
                Some(format!("{quote} {} {quote}", literal(text)))
            }
            (Notation::Python, Json::String(text))
                if variant.admits("string") && !text.contains(['\'', '\\']) =>
            {
                Some(any_of([literal(&choice.to_string()), literal(&format!("'{text}'"))]))
            }
            (Notation::Gemma, Json::Null) if variant.admits("null") => Some(literal("null")),
            (Notation::Python, Json::Null) if variant.admits("null") => Some(r#""null" | "None""#.into()),
            _ => None,
        };
        choices.iter().map(spell).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()).map(any_of)
    }

    fn array(&mut self, schema: &Json) -> Option<String> {
        let bound = |keyword| schema.get(keyword).map_or(Some(None), |bound| bound.as_u64().map(Some));
        let least = bound("minItems")?.unwrap_or(0);
        let most = bound("maxItems")?;
        let items = schema.get("items").unwrap_or(&Json::Bool(true));
        if most.is_some_and(|most| most < least.max(1)) || !items.is_object() && items != true {
            return None;
        }
        let item = self.value(items);
        let item = self.lark.rule(&item);
        let more = match most {
            Some(1) => String::new(),
            Some(most) => format!("(/,{SPACE}/ {item}){{{},{}}}", least.saturating_sub(1), most - 1),
            None => format!("(/,{SPACE}/ {item}){{{},}}", least.saturating_sub(1)),
        };
        let optional = if least == 0 { "?" } else { "" };
        Some(self.lark.rule(&format!(r"/\[{SPACE}/ ({item} {more}){optional} /{SPACE}\]/")))
    }

    /// An object in braces.
    pub fn object(&mut self, variant: &Variant) -> String {
        let notation = self.notation;
        let key = |key: &str| {
            let quoted = literal(&format!("{}:", Json::from(key)));
            match notation {
                Notation::Gemma if is_bare(key, "_-") => literal(&format!("{key}:")),
                Notation::Python if is_bare(key, "_- ") => any_of([quoted, literal(&format!("'{key}':"))]),
                _ => quoted,
            }
        };
        let any_key = match notation {
            Notation::Json => JSON_KEY.into(),
            Notation::Python => format!(r"({JSON_KEY} | /'[^'\\\n]*':/)"),
            Notation::Gemma => format!(r"({JSON_KEY} | /[\w\-]+:/)"),
        };
        self.members(variant, [r"\{", r"\}"], &key, &any_key)
    }

    /// An object as Python's keyword arguments.
    pub fn keyword_arguments(&mut self, variant: &Variant) -> String {
        let key = |key: &str| match is_bare(key, "_") {
            true => literal(&format!("{key}=")),
            false => literal(&format!("{}=", Json::from(key))),
        };
        self.members(variant, [r"\(", r"\)"], &key, r"/\w+=/")
    }

    /// `key` gives the expression of a key with its colon, and `any_key` matches all of those.
    fn members(
        &mut self,
        variant: &Variant,
        [open, close]: [&str; 2],
        key: &dyn Fn(&str) -> String,
        any_key: &str,
    ) -> String {
        let properties = variant.properties();
        let member = |key: &str, value: String, is_required| Member {
            expression: format!(r#"{key} " "? {value}"#),
            is_required,
            is_open_text: false,
        };
        let named = properties.iter().map(|it| member(&key(it.key), self.value(&it.schema), it.is_required));
        let named = Vec::from_iter(named);
        let additional = additional_schema(variant, self.notation == Notation::Json).map(|schema| {
            let other_key = self.lark.terminal(&other_than(any_key, variant.named_keys().map(key)));
            member(&other_key, self.value(schema), false)
        });
        let punctuation = Punctuation {
            open: format!("/{open}{SPACE}/"),
            first: String::new(),
            comma: format!("/,{SPACE}/"),
            close: format!("/{SPACE}{close}/"),
            more_text: None,
        };
        members::any_order(self.lark, named, additional, &punctuation)
    }

    /// A part of the tool's schema as JSON, with references that still resolve.
    pub fn json(&mut self, schema: &Json) -> String {
        self.lark.json(schema::with_definitions(schema, self.root))
    }
}

/// The schema of the keys that an object does not name, if it takes any. A schema that names some and is silent
/// about others takes them only if `by_default`.
pub fn additional_schema<'a>(variant: &Variant<'a>, by_default: bool) -> Option<&'a Json> {
    const ANY: &Json = &Json::Bool(true);
    let stated = Vec::from_iter(variant.values("additionalProperties"));
    let names_none = variant.values("properties").next().is_none();
    match stated.first() {
        _ if variant.values("patternProperties").next().is_some() => Some(ANY),
        Some(_) if stated.contains(&&Json::Bool(false)) => None,
        Some(&schema) => Some(schema),
        None => (by_default || names_none).then_some(ANY),
    }
}

/// The body of a terminal for what matches `any` but none of `taken`.
pub fn other_than(any: &str, taken: impl Iterator<Item = String>) -> String {
    let mut taken = taken.peekable();
    if taken.peek().is_none() { any.into() } else { format!("{any} & ~{}", any_of(taken)) }
}

fn is_bare(key: &str, punctuation: &str) -> bool {
    !key.is_empty()
        && key.chars().all(|character| character.is_alphanumeric() || punctuation.contains(character))
}
