//! The keywords of JSON schemas.

use std::fmt;

use serde_json::Value as Json;

/// The keywords that only say something of values of one type.
const BY_TYPE: &[(&str, &str)] = &[
    ("string", "minLength maxLength pattern format"),
    ("number", "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"),
    ("array", "items prefixItems additionalItems minItems maxItems uniqueItems contains unevaluatedItems"),
    ("object", "properties required additionalProperties patternProperties propertyNames"),
    (
        "object",
        "minProperties maxProperties dependencies dependentRequired dependentSchemas unevaluatedProperties",
    ),
];
const MAX_SHOWN_BYTES: usize = 80;

/// A keyword in its place.
pub struct Keyword {
    /// The JSON pointer to the subschema that has it.
    pub place: String,
    pub name: String,
}

impl Keyword {
    /// The keyword with its place, and with its value in `root` if that is short.
    pub fn show(&self, root: &Json) -> impl fmt::Display {
        let Self { place, name } = self;
        match root.pointer(place).and_then(|schema| schema.get(name)).map(Json::to_string) {
            Some(value) if value.len() <= MAX_SHOWN_BYTES => format!("{name}: {value} at #{place}"),
            _ => format!("{name} at #{place}"),
        }
    }
}

/// The JSON pointer to a member of what `place` points to.
pub fn within(place: &str, key: &str) -> String {
    format!("{place}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The only type whose values a keyword says something of, if there is one.
pub fn kind_for(keyword: &str) -> Option<&'static str> {
    BY_TYPE.iter().find(|(_, keywords)| is_among(keyword, keywords)).map(|&(kind, _)| kind)
}

/// Whether a keyword is one that rules values out. All others, such as `description`, are annotations.
pub fn is_assertion(keyword: &str) -> bool {
    is_among(keyword, "type enum const $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if")
        || kind_for(keyword).is_some()
}

pub fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|known| known == word)
}
