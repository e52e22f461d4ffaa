//! Tools as a template is given them.

use serde_json::{Map, Value as Json, json};

use crate::chat::tool::Tool;
use crate::grammar::schema::{self, COMBINATORS};

/// The variable `tools`.
pub fn tools_json(tools: &[Tool]) -> Json {
    tools.iter().map(|tool| json!({ "type": "function", "function": function_json(tool) })).collect()
}

/// The tools as Phi-4-mini's system message holds them.
pub fn tools_field(tools: &[Tool]) -> String {
    Json::from_iter(tools.iter().map(function_json)).to_string()
}

/// A tool always gets a description and parameters, since many templates fail without either.
pub fn function_json(tool: &Tool) -> Json {
    json!({ "name": tool.name, "description": tool.description, "parameters": parameters(tool) })
}

pub fn parameters(tool: &Tool) -> Json {
    let mut parameters = match &tool.parameters {
        Json::Null => json!({ "type": "object", "properties": {} }),
        given => given.clone(),
    };
    if COMBINATORS.iter().any(|&keyword| parameters.get(keyword).is_some()) {
        lift_properties(&tool.parameters, &mut parameters);
    }
    parameters
}

/// Many templates list only the root's own `properties`, so it gets those behind `$ref`, `anyOf` and the like too.
fn lift_properties(root: &Json, lifted: &mut Json) {
    let mut properties = Map::new();
    let mut always_required: Option<Vec<&str>> = None;
    for variant in schema::object_variants(root, root) {
        let mut required = Vec::new();
        for property in variant.properties() {
            required.extend(property.is_required.then_some(property.key));
            let schema = property.schema.as_ref();
            let known = properties.entry(property.key).or_insert_with(|| schema.clone());
            if known != schema {
                let mut choices = match known.get("anyOf").and_then(Json::as_array) {
                    Some(choices) => choices.clone(),
                    None => vec![known.take()],
                };
                if !choices.contains(schema) {
                    choices.push(schema.clone());
                }
                *known = json!({ "anyOf": choices });
            }
        }
        always_required.get_or_insert_with(|| required.clone()).retain(|key| required.contains(key));
    }
    lifted["type"] = "object".into();
    lifted["properties"] = properties.into();
    if let Some(required) = always_required.filter(|required| !required.is_empty()) {
        lifted["required"] = required.into();
    }
}
