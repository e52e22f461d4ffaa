//! Which keywords of a normalized schema apply to a value.

use crate::grammar::schema::Variant;

/// The keywords about values of any type that llguidance enforces.
const GENERAL: &[&str] = &["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"];
/// The keywords about values of one type that llguidance enforces.
const BY_TYPE: &[(&str, &[&str])] = &[
    ("string", &["minLength", "maxLength", "pattern", "format"]),
    ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
    ("array", &["items", "minItems", "maxItems", "prefixItems"]),
    ("object", MEMBERS),
];
/// The keywords that a grammar of members in any order enforces.
const MEMBERS: &[&str] = &["properties", "required", "additionalProperties"];
/// llguidance enforces these only with the keys in a fixed order, so a tool that is not strict may pass them over.
const STRICT_ONLY: &[&str] = &["patternProperties", "minProperties", "maxProperties"];

/// Whether a keyword must be enforced on values of the type `kind`, or of any type if that is None.
pub fn constrains(keyword: &str, kind: Option<&str>, is_strict: bool) -> bool {
    let kind = kind.map(|kind| if kind == "integer" { "number" } else { kind });
    let mut typed = BY_TYPE.iter().filter(|(name, _)| kind.is_none_or(|kind| kind == *name));
    GENERAL.contains(&keyword)
        || typed.any(|(_, keywords)| keywords.contains(&keyword))
        || is_strict && STRICT_ONLY.contains(&keyword)
}

/// A keyword of an object that must be enforced, and that a grammar of members in any order would not enforce.
pub fn beyond_members<'a>(object: &Variant<'a>, is_strict: bool) -> Option<&'a str> {
    let is_enforced = |keyword: &str| keyword == "type" || MEMBERS.contains(&keyword);
    object.keywords().find(|keyword| constrains(keyword, Some("object"), is_strict) && !is_enforced(keyword))
}

/// Whether an object must fit no second choice of a `oneOf`, which only llguidance can prove.
pub fn is_exclusive(object: &Variant, is_strict: bool) -> bool {
    is_strict && object.values("oneOf").next().is_some()
}
