//! The grammar of an assistant's turn, in Lark: any reasoning, then tool calls or text of the format asked for.

mod arguments;

use gruffle::GrammarCompiler;
use serde_json::{Value as Json, json};

use super::syntax::{Form, Grouping, MISTRAL_ID, Syntax, harmony};
use super::{Chat, Thought, Tool, ToolChoice};
use crate::error::{Result, demand};
use crate::job::Format;
use arguments::Arguments;

const ANY_TEXT: &str = "/(?s:.*)/";
const SPACE: &str = r"/[ \n]{1,4}/?";
const CALL_ID: &str = "/[a-zA-Z0-9]{9}/";

/// None if the model is free. `control_token` gives a marker's id, if it is not ordinary text.
pub fn build(
    chat: &Chat,
    format: &Format,
    syntax: Syntax,
    thought: Thought,
    control_token: &dyn Fn(&str) -> Option<u32>,
) -> Result<Option<String>> {
    let (tools, must_call) = (chat.callable(), chat.choice.is_required());
    let is_strict = tools.len() < chat.offered().len()
        || tools.iter().any(|tool| chat.single_call || tool.strict == Some(true));
    let schema = match format {
        Format::Text if !must_call && !is_strict => return Ok(None),
        Format::Text => None,
        Format::Schema(schema) => Some(schema),
        Format::Grammar(source) => {
            return demand(tools.is_empty(), "a grammar cannot be combined with tools")
                .map(|()| Some(source.clone()));
        }
    };
    demand(chat.prefill.is_empty(), "a prefilled answer cannot be held to a schema or to tools")?;

    let mut g = Builder { source: String::new(), names: 0, syntax, form: syntax.form(), control_token };
    let single = chat.single_call || matches!(chat.choice, ToolChoice::Named(_));
    let calls = (!tools.is_empty()).then(|| g.calls(&tools, single));
    let opened = calls.as_ref().map(|calls| format!("{} {calls}", g.text(g.form.open)));
    let answer = match schema {
        _ if must_call => None,
        Some(schema) => Some(format!("{} {}", g.answer_header(), g.json(schema.clone()))),
        None => Some(g.free_text(calls)),
    };
    // Free text that may lead to a marker covers the marker alone too.
    let is_covered = !must_call && schema.is_none() && !g.form.open.is_empty();
    let answers = Vec::from_iter(opened.filter(|_| !is_covered).into_iter().chain(answer)).join(" | ");
    Ok(Some(format!("start: {} ({answers})\n{}", g.thought(thought), g.source)))
}

/// Each method returns an expression.
struct Builder<'a> {
    /// The rules so far.
    source: String,
    names: usize,
    syntax: Syntax,
    form: Form,
    control_token: &'a dyn Fn(&str) -> Option<u32>,
}

fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

impl Builder<'_> {
    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn define(&mut self, name: String, options: &str, body: String) -> String {
        self.source += &format!("{name}{options}: {body}\n");
        name
    }

    fn rule(&mut self, options: &str, body: String) -> String {
        let name = self.name("rule");
        self.define(name, options, body)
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

    /// The format's own text, with the markers in it.
    fn text(&self, text: &str) -> String {
        let first = self.form.markers.iter().filter_map(|&marker| Some((text.find(marker)?, marker))).min();
        match first {
            Some((at, marker)) => {
                let (before, after) = (&text[..at], &text[at + marker.len()..]);
                format!("{} {} {}", literal(before), self.marker(marker), self.text(after))
            }
            None => literal(text),
        }
    }

    fn thought(&mut self, thought: Thought) -> String {
        match thought {
            Thought::None => String::new(),
            Thought::Optional([open, _, close]) => {
                format!("({} {} {SPACE})?", self.marker(open), self.until(close))
            }
            Thought::Begun([.., close]) => format!("{} {SPACE}", self.until(close)),
            Thought::Channel => format!("({})?", self.message("analysis")),
        }
    }

    /// A message in [`harmony`] that another follows.
    fn message(&mut self, channel: &str) -> String {
        use harmony::*;
        let (header, next) = (format!("{CHANNEL}{channel}{MESSAGE}"), format!("{START}assistant"));
        format!("{} {} {}", self.text(&header), self.until(END), self.text(&next))
    }

    fn answer_header(&self) -> String {
        self.text(if self.syntax == Syntax::Harmony { harmony::FINAL } else { "" })
    }

    /// Any text that holds no call, or that leads to these.
    fn free_text(&mut self, calls: Option<String>) -> String {
        match (self.syntax, calls) {
            (Syntax::Llama, _) => r"/\s*[^{\s](?s:.*)/".into(),
            (Syntax::Harmony, calls) => {
                let announced = calls.map(|calls| format!("| {} {calls}", self.message("commentary")));
                format!("{} {ANY_TEXT} {}", self.answer_header(), announced.unwrap_or_default())
            }
            (_, Some(calls)) => format!("{} {calls} | {ANY_TEXT}", self.until(self.form.open)),
            (_, None) => {
                let (name, open) = (self.name("TEXT"), literal(self.form.open));
                self.define(name, "", format!("{ANY_TEXT} & ~({ANY_TEXT} {open} {ANY_TEXT})"))
            }
        }
    }

    /// What follows the marker that opens the first call.
    fn calls(&mut self, tools: &[&Tool], single: bool) -> String {
        let Form { open, grouping, close, .. } = self.form;
        let call = Vec::from_iter(tools.iter().map(|tool| self.call(tool))).join(" | ");
        let (call, [first, between, last]) = (self.rule("", call), grouping.punctuation().map(literal));
        let (close, reopen) = (self.text(close), self.text(open));
        let first = if grouping == Grouping::List { format!("{SPACE} {first}") } else { first };
        let calls = match grouping {
            // Without a marker, a call is the whole answer.
            _ if single || open.is_empty() => format!("{first} {call} {last} {close}"),
            Grouping::Single => format!("{call} {close} ({SPACE} {reopen} {call} {close})*"),
            Grouping::List | Grouping::Lines => format!("{first} {call} ({between} {call})* {last} {close}"),
        };
        // Some models end the last call's line too, which must not commit them to another call.
        self.rule("", format!("{calls} {SPACE}"))
    }

    fn call(&mut self, tool: &Tool) -> String {
        let (name, mut schema) = (&tool.name, tool.schema());
        if tool.strict != Some(true) {
            // A keyword that cannot be enforced is no reason to refuse a tool that did not ask for a guarantee.
            schema["x-guidance"] = json!({ "lenient": true, "coerce_one_of": true });
        }
        let arguments = Arguments::of(self, &schema);
        let Form { before_name, before_arguments, after_arguments, .. } = self.form;
        let usual = self.text(&format!("{before_name}{name}{before_arguments}"));
        let other = match self.syntax {
            Syntax::Mistral => {
                let id = self.text(&format!("{name}{MISTRAL_ID}"));
                format!("| {id} {CALL_ID} {}", self.text(before_arguments))
            }
            // As the template writes it.
            Syntax::Harmony => {
                use harmony::*;
                format!("| {}", self.text(&format!(" {RECIPIENT}{name}{CHANNEL}commentary json{MESSAGE}")))
            }
            _ => String::new(),
        };
        let id = match self.syntax {
            Syntax::MistralList => format!(r#"({} {CALL_ID} "\"")?"#, literal(r#", "id": ""#)),
            _ => String::new(),
        };
        format!("({usual} {other}) {arguments} {id} {}", self.text(after_arguments))
    }
}
