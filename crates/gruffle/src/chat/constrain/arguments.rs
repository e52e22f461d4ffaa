//! The arguments of one tool's call, in each format.

use super::keywords::constrains;
use super::lark::{Lark, any_of};
use super::values::{Notation, Values};
use super::xml;
use crate::chat::error::Result;
use crate::chat::format::ToolCallFormat;
use crate::chat::schema::{self, Variant};
use crate::chat::tool::Tool;

/// The keywords that the grammar of an object's members enforces.
const OBJECT_KEYWORDS: &[&str] = &["type", "properties", "required", "additionalProperties"];

/// Returns the expression of the arguments.
pub fn arguments(lark: &mut Lark, tool: &Tool, format: ToolCallFormat) -> Result<String> {
    let root = tool.schema();
    let notation = match format {
        ToolCallFormat::Python => Notation::Python,
        ToolCallFormat::Gemma => Notation::Gemma,
        _ => Notation::Json,
    };
    let mut values = Values::new(lark, &root, tool.strict, notation);
    let mut objects = schema::variants(&root, &root).unwrap_or_default();
    objects.retain(|variant| variant.admits("object"));

    let is_unknown =
        |keyword: &&str| constrains(keyword, Some("object"), true) && !OBJECT_KEYWORDS.contains(keyword);
    let unknown = objects.iter().flat_map(Variant::keywords).find(is_unknown);
    let obstacle = if objects.is_empty() { Some("a schema that leads to no object") } else { unknown };
    let takes_json = !matches!(format, ToolCallFormat::Xml | ToolCallFormat::Python);
    match obstacle.filter(|_| tool.strict) {
        Some(_) if takes_json => return Ok(values.json(&root)),
        Some(obstacle) => return Err(xml::unenforceable(obstacle)),
        None if objects.is_empty() => objects.push(Variant::default()),
        None => {}
    }
    let mut choices = Vec::new();
    for object in &objects {
        choices.push(match format {
            _ if values.lark.is_too_large() => break,
            ToolCallFormat::Xml => xml::elements(&mut values, object)?,
            ToolCallFormat::Python => values.keyword_arguments(object),
            _ => values.object(object),
        });
    }
    Ok(any_of(choices))
}
