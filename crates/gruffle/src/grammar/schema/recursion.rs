//! Finds the definitions that can only hold themselves again, and so fit no finite value.

use std::collections::HashSet;

use serde_json::{Map, Value as Json};

use super::subschemas::referred;

/// The names of the endless ones among normalized definitions.
pub fn endless(definitions: &Map<String, Json>) -> Vec<String> {
    let mut finite = HashSet::new();
    // A definition comes after its first use, so this order settles a chain in one pass.
    let mut open = Vec::from_iter(definitions.iter().rev());
    loop {
        let before = open.len();
        open.retain(|(name, schema)| !(can_end(schema, &finite) && finite.insert(name.as_str())));
        if open.len() == before {
            return open.into_iter().map(|(name, _)| name.clone()).collect();
        }
    }
}

fn can_end(schema: &Json, finite: &HashSet<&str>) -> bool {
    let ends = |inner: &Json| can_end(inner, finite);
    let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    let one_ends = |keyword: &str| schema[keyword].is_null() || list(keyword).any(ends);
    let member = |key: &Json| schema["properties"].get(key.as_str()?).or(schema.get("additionalProperties"));
    let items = list("prefixItems").chain(schema.get("items"));
    let least_items = schema["minItems"].as_u64().unwrap_or(0) as usize;
    let may_be_scalar = list("type").any(|kind| kind != "object" && kind != "array");
    referred(schema).is_none_or(|name| finite.contains(name))
        && list("allOf").all(ends)
        && one_ends("anyOf")
        && one_ends("oneOf")
        && (may_be_scalar || list("required").filter_map(member).chain(items.take(least_items)).all(ends))
}
