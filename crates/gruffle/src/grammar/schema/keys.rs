//! Normalizes the keywords that say which keys an object may have.

use serde_json::{Map, Value as Json, json};

use super::context::Context;
use super::keyword::{is_assertion, within};
use super::pattern;
use super::variants::variants;

type Keywords = Map<String, Json>;

/// Adds what `given` says of its keys to `kept`, which has its other keywords.
pub fn settle<'a>(context: &mut Context<'a>, given: &'a Json, kept: &mut Keywords, place: &str) {
    for (pattern, schema) in given["patternProperties"].as_object().into_iter().flatten() {
        let reference = context.refer_to(schema, &within(&within(place, "patternProperties"), pattern));
        let pattern = context.pattern(pattern, place, "patternProperties");
        // With a pattern that no value fits, a comma could lead to no key at all.
        if schema == false || add_pattern(context, kept, &pattern, json!({ "$ref": reference })).is_none() {
            context.pass_over(place, "patternProperties");
        }
    }
    if !given["propertyNames"].is_null() && hold_names(context, given, kept, place).is_none() {
        context.pass_over(place, "propertyNames");
    }
    if !free_required(kept) {
        context.pass_over(place, "required");
    }
}

/// Lets each required key have any value where it could have none, and says whether there was no need.
fn free_required(kept: &mut Keywords) -> bool {
    let others = kept.get("additionalProperties").filter(|_| !kept.contains_key("patternProperties"));
    let schema_of = |key: &str| kept.get("properties").and_then(|properties| properties.get(key)).or(others);
    let required =
        kept.get("required").and_then(Json::as_array).into_iter().flatten().filter_map(Json::as_str);
    let forbidden = required.filter(|key| schema_of(key).is_some_and(|schema| schema == false));
    let forbidden = Vec::from_iter(forbidden.map(String::from));
    for key in &forbidden {
        kept.entry("properties").or_insert(json!({}))[key] = json!({});
    }
    forbidden.is_empty()
}

/// A pattern that matches only named keys becomes their properties. llguidance would offer a further key for it,
/// and find none. Returns None if the fuel has run out.
fn add_pattern(context: &Context, kept: &mut Keywords, pattern: &str, schema: Json) -> Option<()> {
    context.spend(16 + context.named_keys().len() / 16).then_some(())?;
    let Some(keys) = pattern::only_matches(pattern, context.named_keys()) else {
        kept.entry("patternProperties").or_insert(json!({}))[pattern] = schema;
        return Some(());
    };
    context.spend(keys.len()).then_some(())?;
    for key in keys {
        let own = &mut kept.entry("properties").or_insert(json!({}))[key];
        if *own != false {
            *own = if own.is_null() { schema.clone() } else { json!({ "allOf": [own.take(), schema] }) };
        }
    }
    Some(())
}

/// Spells out the `propertyNames` of a dictionary. Returns None unless all of it is held.
fn hold_names<'a>(
    context: &mut Context<'a>,
    given: &'a Json,
    kept: &mut Keywords,
    place: &str,
) -> Option<()> {
    context.spend(1).then_some(())?;
    let [names] = <[_; 1]>::try_from(variants(&given["propertyNames"], context.root)?).ok()?;
    let conditions = Vec::from_iter(names.keywords().filter(|&it| it != "type" && is_assertion(it)));
    let values = &given["additionalProperties"];
    if conditions.is_empty() || kept.contains_key("properties") || kept.contains_key("patternProperties") {
        return conditions.is_empty().then_some(());
    } else if values == false {
        return Some(());
    }
    let values = match values {
        Json::Object(_) => {
            json!({ "$ref": context.refer_to(values, &within(place, "additionalProperties")) })
        }
        _ => json!({}),
    };
    let length = |keyword| names.values(keyword).find_map(Json::as_u64).map(|count| count.to_string());
    let held: &[&str] = if let Some(choices) = names.choices() {
        context.spend(choices.len()).then_some(())?;
        let keys = choices.into_iter().map(|key| key.as_str().map_or(key.to_string(), String::from));
        kept.insert("properties".into(), keys.map(|key| (key, values.clone())).collect());
        &["enum", "const"]
    } else if let Some(pattern) = names.values("pattern").find_map(Json::as_str) {
        let pattern = context.pattern(pattern, place, "propertyNames");
        add_pattern(context, kept, &pattern, values)?;
        &["pattern"]
    } else if let bounds @ ([Some(_), _] | [_, Some(_)]) = ["minLength", "maxLength"].map(length) {
        let [least, most] = bounds.map(Option::unwrap_or_default);
        add_pattern(context, kept, &format!("^(?s:.){{{least:0>1},{most}}}$"), values)?;
        &["minLength", "maxLength"]
    } else {
        return None;
    };
    kept.insert("additionalProperties".into(), false.into());
    conditions.iter().all(|condition| held.contains(condition)).then_some(())
}
