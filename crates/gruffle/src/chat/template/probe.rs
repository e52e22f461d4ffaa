//! Learns what a template can do by rendering made-up chats, which is surer than reading its source.

use serde_json::json;

use super::caps::{TemplateCaps, ToolListing};
use super::source::Templates;
use super::variables::{self, Variables};
use crate::chat::format::ToolCallFormat;
use crate::chat::message::Message;
use crate::chat::tool::{Tool, ToolCall};

const DESCRIPTION: &str = "Probes.";
const PREAMBLE: &str = "Let me look.";

pub fn probe(templates: &Templates) -> TemplateCaps {
    let parameters =
        json!({ "type": "object", "properties": { "key": { "type": "string", "description": "A key." } } });
    let tools = [Tool::new("probe", DESCRIPTION, parameters)];
    let render = |messages: &[Message], tools: &[Tool], listing: ToolListing| {
        let mut variables = Variables::new("<s>", "</s>");
        let listed = variables::tools_json(tools);
        if listing == ToolListing::Variable && !tools.is_empty() {
            variables.set_json("tools", &listed, &str::to_owned);
        }
        let field = (listing == ToolListing::SystemField).then(|| variables::tools_field(tools));
        // Mistral's templates are the ones that insist on the form of a call's id.
        variables.set_messages(messages, ToolCallFormat::Mistral, field.as_deref());
        templates.render(variables).unwrap_or_default()
    };
    let with_tools = |messages: &[Message]| render(messages, &tools, ToolListing::Variable);

    let one_call = with_tools(&calling("", &["probe"]));
    let written = ToolCallFormat::of_call(&one_call);
    let opening = [Message::system("Be brief."), Message::user("Hello.")];
    let (native_format, tool_listing) = match written.or_else(|| ToolCallFormat::of_model(&one_call)) {
        Some(format) if one_call.contains(DESCRIPTION) => (Some(format), ToolListing::Variable),
        None if render(&opening, &tools, ToolListing::SystemField).contains("<|tool|>[") => {
            (Some(ToolCallFormat::Phi), ToolListing::SystemField)
        }
        // Chats with tools must meet the fault of an invalid template for them, not go around it.
        None if matches!(templates.for_tools, Some(Err(_))) => (None, ToolListing::Variable),
        format => (format, ToolListing::Nowhere),
    };

    let mut later = calling(PREAMBLE, &["unlisted"]);
    later.extend([Message::assistant("Found."), Message::user("Thanks.")]);
    TemplateCaps {
        native_format,
        tool_listing,
        needs_tools: render(&opening[1..], &[], ToolListing::Variable).is_empty(),
        writes_calls: written.is_some(),
        writes_parallel_calls: with_tools(&calling("", &["probe", "unlisted"])).contains("unlisted"),
        writes_preamble: with_tools(&later).split_once("unlisted").is_some_and(|it| it.0.contains(PREAMBLE)),
    }
}

/// A chat in which the assistant says `text`, calls these tools and gets their results.
fn calling(text: &str, names: &[&str]) -> Vec<Message> {
    let id = |index: usize| format!("call{index}");
    let call = |(index, &name)| ToolCall::new(id(index), name, r#"{"key": "value"}"#);
    let turn =
        Message { tool_calls: names.iter().enumerate().map(call).collect(), ..Message::assistant(text) };
    let results = (0..names.len()).map(|index| Message::tool(id(index), "Done."));
    [Message::user("Hello."), turn].into_iter().chain(results).collect()
}
