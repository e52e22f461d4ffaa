//! A chat as its template's variables.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Map, Value as Json, json};

use super::syntax::Syntax;
use super::{Call, Chat, Message, Role, Tool};

/// What a template can do by itself.
#[derive(Clone, Copy)]
pub struct Style {
    /// None if it has no tools, or writes their calls in a way that no [`Syntax`] reads.
    pub native: Option<Syntax>,
    pub has_system: bool,
}

pub fn variables(chat: &Chat, style: Style) -> Map<String, Json> {
    let mut variables = chat.variables.clone();
    variables.entry("add_generation_prompt").or_insert(true.into());
    variables.remove("tools");
    let tools = chat.offered();
    let messages = match style.native {
        Some(syntax) => {
            variables
                .extend((!tools.is_empty()).then(|| ("tools".into(), tools.iter().map(tool_json).collect())));
            chat.messages.iter().map(|message| message_json(message, syntax)).collect()
        }
        None => {
            let messages = spell_out_tools(&chat.messages, tools, style.has_system);
            messages.iter().map(|message| message_json(message, Syntax::Hermes)).collect()
        }
    };
    variables.insert("messages".into(), messages);
    variables
}

/// Many templates fail on a tool that lacks a description or parameters.
fn tool_json(Tool { name, description, parameters, .. }: &Tool) -> Json {
    let parameters = parameters.clone().map_or(json!({ "type": "object", "properties": {} }), Json::from);
    let function = json!({ "name": name, "description": description.as_deref().unwrap_or(""), "parameters": parameters });
    json!({ "type": "function", "function": function })
}

fn message_json(Message { role, content, reasoning, calls, call_id }: &Message, syntax: Syntax) -> Json {
    let id = |id: &str| match syntax {
        // These templates refuse any id but nine letters and digits.
        Syntax::Mistral | Syntax::MistralList if id.len() != 9 => {
            format!("{:09x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(id) >> 28)
        }
        _ => id.to_owned(),
    };
    let call_json = |call: &Call| json!({ "id": id(&call.id), "type": "function", "function": { "name": call.name, "arguments": call.arguments } });
    let mut message = json!({ "role": role, "content": content });
    if let Some(reasoning) = reasoning {
        message["reasoning_content"] = reasoning.as_str().into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.iter().map(call_json).collect();
    }
    if let Some(call_id) = call_id {
        message["tool_call_id"] = id(call_id).into();
    }
    message
}

/// Writes the tools, their calls and their results into ordinary messages.
fn spell_out_tools(messages: &[Message], tools: &[Tool], has_system: bool) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut after_result = false;
    for message in messages {
        let is_result = message.role == Role::Tool;
        let mut next = if is_result {
            Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content))
        } else {
            Message { calls: Vec::new(), ..message.clone() }
        };
        for Call { name, arguments, .. } in &message.calls {
            let name = Json::from(name.as_str());
            append(
                &mut next.content,
                &format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>"),
            );
        }
        // Many templates insist that the user and the assistant take turns.
        match plain.last_mut().filter(|_| after_result && next.role == Role::User) {
            Some(results) => append(&mut results.content, &next.content),
            None => plain.push(next),
        }
        after_result = is_result;
    }
    if !tools.is_empty() {
        match plain.first_mut().filter(|first| first.role == Role::System || !has_system) {
            Some(first) => first.content = format!("{}\n\n{}", instructions(tools), first.content),
            None => plain.insert(0, Message::new(Role::System, instructions(tools))),
        }
    }
    plain
}

fn append(text: &mut String, line: &str) {
    text.extend([if text.is_empty() { "" } else { "\n" }, line]);
}

fn instructions(tools: &[Tool]) -> String {
    let list: String = tools.iter().map(|tool| format!("{}\n", tool_json(tool)["function"])).collect();
    format!(
        "You can use these tools:\n{list}\nTo use one, write:\n<tool_call>\n\
         {{\"name\": \"the tool's name\", \"arguments\": {{\"a parameter\": \"its value\"}}}}\n</tool_call>\n\
         Its result comes back in a <tool_response>."
    )
}
