//! The arguments of one tool's call, in each format.

use super::keywords::{beyond_members, is_exclusive};
use super::lark::{Lark, any_of};
use super::values::{Notation, Values};
use super::xml;
use crate::chat::error::Result;
use crate::chat::format::ToolCallFormat;
use crate::chat::schema::{self, Variant};
use crate::chat::tool::Tool;

/// Returns the expression of the arguments.
pub fn arguments(lark: &mut Lark, tool: &Tool, format: ToolCallFormat) -> Result<String> {
    let root = tool.schema();
    let notation = match format {
        ToolCallFormat::Python => Notation::Python,
        ToolCallFormat::Gemma => Notation::Gemma,
        _ => Notation::Json,
    };
    let mut values = Values::new(lark, &root, tool.strict, notation);
    let mut objects = schema::object_variants(&root, &root);
    let obstacle = match &objects[..] {
        [] => Some("a schema whose objects cannot be listed"),
        all => all.iter().find_map(|object| beyond_members(object, tool.strict)),
    };
    let takes_json = !matches!(format, ToolCallFormat::Xml | ToolCallFormat::Python);
    if takes_json && (obstacle.is_some() || objects.iter().any(|object| is_exclusive(object, tool.strict))) {
        return Ok(values.json(&root));
    } else if let Some(obstacle) = obstacle.filter(|_| tool.strict) {
        return Err(xml::unenforceable(obstacle));
    } else if objects.is_empty() {
        objects.push(Variant::default());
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
