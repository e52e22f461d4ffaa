//! The grammar of an assistant's turn, in Lark: any reasoning, then tool calls or text of the format asked for.

use gruffle::GrammarCompiler;
use serde_json::{Value as Json, json};

use super::syntax::Syntax;
use super::{Chat, Tool, ToolChoice};
use crate::error::{Result, demand};
use crate::job::Format;

const ANY_TEXT: &str = "/(?s:.*)/";
const SPACE: &str = r"/[ \n]{1,4}/?";

/// Whether an answer starts with reasoning, and between which of the [markers](super::syntax::REASONING).
#[derive(Clone, Copy)]
pub enum Thought {
    None,
    Optional([&'static str; 3]),
    /// The prompt has opened it.
    Begun([&'static str; 3]),
}

/// None if the model is free. `control_token` gives a marker's id, if it is not ordinary text.
pub fn build(
    chat: &Chat,
    format: &Format,
    syntax: Syntax,
    thought: Thought,
    control_token: &dyn Fn(&str) -> Option<u32>,
) -> Result<Option<String>> {
    let named = |tool: &&Tool| !matches!(&chat.choice, ToolChoice::Named(name) if *name != tool.name);
    let tools: Vec<_> = chat.offered().iter().filter(named).collect();
    let must_call = matches!(chat.choice, ToolChoice::Required | ToolChoice::Named(_));
    let is_strict = tools.iter().any(|tool| chat.single_call || tool.strict == Some(true));
    let schema = match format {
        Format::Text if !must_call && !is_strict => return Ok(None),
        Format::Text => None,
        Format::Schema(schema) => Some(schema),
        Format::Lark(source) => {
            return demand(tools.is_empty(), "a grammar cannot be combined with tools")
                .map(|()| Some(source.clone()));
        }
    };
    demand(chat.prefill.is_empty(), "a prefilled answer cannot be held to a schema or to tools")?;

    let mut g = Builder { rules: Vec::new(), syntax, control_token };
    let mut answers = Vec::new();
    if !tools.is_empty() {
        let single =
            chat.single_call || matches!(chat.choice, ToolChoice::Named(_)) || syntax == Syntax::Llama;
        answers.push(g.calls(&tools, single, !must_call && schema.is_none()));
    }
    answers.extend(schema.filter(|_| !must_call).map(|schema| g.json(schema.clone())));
    let thought = match thought {
        Thought::None => String::new(),
        Thought::Optional([open, _, close]) => format!("({} {} {SPACE})?", g.marker(open), g.until(close)),
        Thought::Begun([.., close]) => format!("{} {SPACE}", g.until(close)),
    };
    Ok(Some(format!("start: {thought} ({})\n{}", answers.join(" | "), g.rules.concat())))
}

/// Each method returns an expression.
struct Builder<'a> {
    rules: Vec<String>,
    syntax: Syntax,
    control_token: &'a dyn Fn(&str) -> Option<u32>,
}

fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

impl Builder<'_> {
    fn rule(&mut self, options: &str, body: String) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}\n"));
        name
    }

    fn json(&mut self, schema: Json) -> String {
        self.rule("", GrammarCompiler::json_expression(schema))
    }

    fn marker(&self, marker: &str) -> String {
        (self.control_token)(marker).map_or(literal(marker), |id| format!("<[{id}]>"))
    }

    /// Any text, and then the marker.
    fn until(&mut self, marker: &str) -> String {
        let is_text = (self.control_token)(marker).is_none();
        self.rule(if is_text { "[lazy]" } else { "" }, format!("{ANY_TEXT} {}", self.marker(marker)))
    }

    /// With `or_text`, text may come before the calls or in their place.
    fn calls(&mut self, tools: &[&Tool], single: bool, or_text: bool) -> String {
        let bodies: Vec<_> = tools.iter().map(|tool| self.call(tool)).collect();
        let (body, marker) = (self.rule("", bodies.join(" | ")), self.syntax.markers()[0]);
        let open = self.marker(marker);
        let more = if single { String::new() } else { format!("({SPACE} {open} {body})*") };
        match (or_text, self.syntax) {
            (false, _) => format!("{open} {body} {more}"),
            (true, Syntax::Llama) => format!(r"{open} {body} | /\s*[^{{\s](?s:.*)/"),
            (true, _) => format!("{} {body} {more} | {ANY_TEXT}", self.until(marker)),
        }
    }

    /// What follows the marker that opens a call.
    fn call(&mut self, tool: &Tool) -> String {
        let (name, markers) = (&tool.name, self.syntax.markers());
        let mut schema = tool.schema();
        if tool.strict != Some(true) {
            // A keyword that cannot be enforced is no reason to refuse a tool that did not ask for a guarantee.
            schema["x-guidance"] = json!({ "lenient": true, "coerce_one_of": true });
        }
        let arguments =
            if self.syntax == Syntax::Xml { self.xml_parameters(&schema) } else { self.json(schema) };
        let around =
            |before: String, after: &str| format!("{} {arguments} {}", literal(&before), literal(after));
        let head = |key: &str| format!("\"name\": \"{name}\", \"{key}\": ");
        match self.syntax {
            Syntax::Hermes => {
                format!("{} {}", around(format!("\n{{{}", head("arguments")), "}\n"), self.marker(markers[1]))
            }
            Syntax::Xml => format!(
                "{} {}",
                around(format!("\n<function={name}>\n"), "</function>\n"),
                self.marker(markers[1])
            ),
            Syntax::Llama => around(head("parameters"), "}"),
            Syntax::MistralList => around(format!("[{{{}", head("arguments")), "}]"),
            Syntax::Mistral => {
                let (id, open) = (self.marker(markers[1]), self.marker(markers[2]));
                format!("{} ({id} /[a-zA-Z0-9]{{9}}/)? {open} {arguments}", literal(name))
            }
            Syntax::Gemma => {
                format!("{} {arguments} {}", literal(&format!("call:{name}")), self.marker(markers[1]))
            }
        }
    }

    fn xml_parameters(&mut self, schema: &Json) -> String {
        const CLOSE: &str = "\n</parameter>\n";
        let mut parameters = String::new();
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let value = match (property["type"] == "string", property["enum"].as_array()) {
                (true, None) => self.until(CLOSE),
                (true, Some(choices)) => {
                    let choices = choices
                        .iter()
                        .filter_map(Json::as_str)
                        .map(|text| literal(&format!("{text}{CLOSE}")));
                    format!("({})", choices.collect::<Vec<_>>().join(" | "))
                }
                (false, _) => format!("{} {}", self.json(with_definitions(property, schema)), literal(CLOSE)),
            };
            let is_required =
                schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
            let open = literal(&format!("<parameter={key}>\n"));
            parameters += &format!("({open} {value}){} ", if is_required { "" } else { "?" });
        }
        parameters
    }
}

/// A property as a schema of its own, in which its references still resolve.
fn with_definitions(property: &Json, schema: &Json) -> Json {
    let mut property = property.clone();
    if let Some(keywords) = property.as_object_mut() {
        keywords.extend(
            ["$defs", "definitions", "x-guidance"]
                .into_iter()
                .filter_map(|key| Some((key.into(), schema.get(key)?.clone()))),
        );
    }
    property
}
