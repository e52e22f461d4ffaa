//! Walks a normalized schema, whose references all lead into the root's `$defs`.

use serde_json::{Map, Value as Json};

use super::keyword::within;

pub const DEFINITIONS: &str = "#/$defs/";

/// The schema and all within it, each with its JSON pointer, from the outermost on.
pub fn subschemas(root: &Json) -> Vec<(String, &Json)> {
    let mut all = vec![(String::new(), root)];
    let mut next = 0;
    while let Some((place, schema)) = all.get(next).cloned() {
        next += 1;
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let place = within(&place, keyword);
            match (keyword.as_str(), value) {
                ("properties" | "patternProperties" | "$defs", Json::Object(members)) => {
                    all.extend(members.iter().map(|(key, inner)| (within(&place, key), inner)));
                }
                ("allOf" | "anyOf" | "oneOf" | "prefixItems", Json::Array(items)) => {
                    all.extend((0..).zip(items).map(|(index, inner)| (format!("{place}/{index}"), inner)));
                }
                ("items" | "additionalProperties", inner) => all.push((place, inner)),
                _ => {}
            }
        }
    }
    all
}

/// The name of the definition that a schema refers to.
pub fn referred(schema: &Json) -> Option<&str> {
    schema["$ref"].as_str()?.strip_prefix(DEFINITIONS)
}

/// A part of `root` as a schema of its own, with the definitions that it needs.
pub fn with_definitions(part: &Json, root: &Json) -> Json {
    let mut whole = part.clone();
    let Some(keywords) = whole.as_object_mut() else { return whole };
    keywords.shift_remove("$defs");
    let mut needed = Map::new();
    let mut unread = vec![&whole];
    while let Some(schema) = unread.pop() {
        for name in subschemas(schema).into_iter().filter_map(|(_, inner)| referred(inner)) {
            if !needed.contains_key(name) {
                needed.insert(name.into(), root["$defs"][name].clone());
                unread.push(&root["$defs"][name]);
            }
        }
    }
    if !needed.is_empty() {
        whole["$defs"] = needed.into();
    }
    whole
}
