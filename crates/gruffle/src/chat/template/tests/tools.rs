//! A tool is listed with all its arguments, whatever a template makes of its schema.

use serde_json::{Value as Json, json};

use super::messages::render;
use crate::chat::conversation::Chat;
use crate::chat::message::Message;
use crate::chat::tool::Tool;

/// Lists a tool in a notation of its own, with `more` after each property `p` for which `filter` holds.
fn list(filter: &str, more: &str, schemas: &[Json]) -> String {
    let source = format!(
        "{{% macro show(s) %}}{{% for key, p in (s.properties or {{}}) | items if {filter} %}}\
         {{{{ key }}}}:{{{{ p.type }}}}{more}({{{{ p.description }}}}{{{{ show(p) }}}}){{% endfor %}}{{% endmacro %}}\
         {{% for t in tools %}}{{{{ t.function.description }}}}|{{{{ show(t.function.parameters) }}}};{{% endfor %}}\
         #{{{{ messages }}}}<function=probe>"
    );
    let tools =
        (0..).zip(schemas).map(|(index, schema)| Tool::new(format!("f{index}"), "Does.", schema.clone()));
    let text = render(&source, Chat::new([Message::user("Hi")]).tools(tools)).unwrap();
    text.rsplit_once('#').unwrap().0.into()
}

#[test]
fn only_the_tool_that_trips_a_template_is_simplified() {
    let with_default =
        |value: Json| json!({ "properties": { "a": { "type": ["integer", "null"], "default": value } } });
    assert_eq!(
        list(
            "true",
            "{{ '=' + p.default if p.default }}",
            &[with_default(2.into()), with_default("2".into())]
        ),
        r#"Does.|a:integer(Also in its schema: {"default":2});Does.|a:['integer', 'null']=2();"#
    );
}

#[test]
fn a_schema_that_trips_a_template_in_every_form_goes_into_the_description() {
    assert_eq!(
        list("true", "{{ 'a ' + p.type }}", &[json!({ "properties": { "a": true } })]),
        r#"Does. Its arguments fit this JSON schema: {"properties":{"a":true}}|;"#
    );
}

#[test]
fn references_are_written_out_for_a_template_that_shows_no_definitions() {
    let optional = json!({ "anyOf": [{ "$ref": "#/$defs/node" }, { "type": "null" }] });
    let node = json!({ "type": "object", "properties": { "next": optional } });
    assert_eq!(
        list("true", "", &[json!({ "properties": { "a": optional }, "$defs": { "node": node } })]),
        r##"Does.|a:object(next:(Also in its schema: {"$ref":"#/$defs/node"}));"##
    );
}

#[test]
fn a_property_that_a_template_takes_for_a_keyword_is_described() {
    let schema = json!({ "properties": { "a": { "type": "string" }, "description": { "type": "string" } } });
    assert_eq!(
        list("key != 'description'", "", &[schema]),
        r#"Does. Also in its schema: {"properties":{"description":{"type":"string"}}}|a:string();"#
    );
}

#[test]
fn the_objects_in_an_array_are_described_for_a_template_that_leaves_them_out() {
    let item = json!({ "properties": { "b": {} } });
    assert_eq!(
        list("true", "", &[json!({ "properties": { "a": { "type": "array", "items": item } } })]),
        r#"Does.|a:array(Also in its schema: {"items":{"properties":{"b":{}}}});"#
    );
}

#[test]
fn choices_are_described_for_a_template_that_leaves_them_out() {
    for value in [
        json!({ "anyOf": [{ "properties": { "b": {} } }, { "type": "string" }] }),
        json!({ "const": "b" }),
        json!({ "enum": [1, 2] }),
        json!({ "additionalProperties": { "type": "integer" } }),
    ] {
        let schema = json!({ "properties": { "a": value } });
        assert_eq!(list("true", "", &[schema]), format!("Does.|a:(Also in its schema: {value});"));
    }
    assert_eq!(list("true", "", &[json!({ "properties": { "a": { "enum": ["b"] } } })]), "Does.|a:string();");
}
