//! A chat as its template's variables. What the template cannot write is spelled out in the messages.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Map, Value as Json, json};

use super::style::{Listing, Style};
use super::syntax::Syntax;
use super::{Call, Chat, Message, Role, Tool};

/// Makes the control tokens in a text of our own count as such, unlike those that a client typed.
pub type Markup<'a> = &'a dyn Fn(&str) -> String;

pub fn variables(chat: &Chat, style: Style, markup: Markup) -> Map<String, Json> {
    let mut variables = chat.variables.clone();
    variables.entry("add_generation_prompt").or_insert(true.into());
    variables.remove("tools");
    let (tools, syntax, mut messages) = (chat.offered(), style.syntax(), chat.messages.clone());
    if !style.writes_calls {
        for message in &mut messages {
            append(&mut message.content, &syntax.write(&message.calls, markup));
            message.calls.clear();
        }
    } else if !style.writes_several_calls {
        messages = one_call_at_a_time(messages);
    }
    if style.native.is_none() {
        messages = results_from_the_user(messages);
    }
    let mut field = None;
    match style.listing {
        Listing::Variable if !tools.is_empty() || style.needs_tools && !chat.tools.is_empty() => {
            variables.insert("tools".into(), tools.iter().map(tool_json).collect());
        }
        Listing::SystemField if !tools.is_empty() => {
            if messages.first().is_none_or(|first| first.role != Role::System) {
                messages.insert(0, Message::new(Role::System, "You are an assistant with tools."));
            }
            field = Some(Json::from_iter(tools.iter().map(function_json)).to_string());
        }
        Listing::Nowhere if !tools.is_empty() => {
            let instructions = instructions(tools, syntax, markup);
            match messages.first_mut().filter(|first| first.role == Role::System || !style.has_system) {
                Some(first) => first.content = format!("{instructions}\n\n{}", first.content),
                None => messages.insert(0, Message::new(Role::System, instructions)),
            }
        }
        _ => {}
    }
    let mut messages = Json::from_iter(messages.iter().map(|message| message_json(message, syntax)));
    if let Some(tools) = field {
        messages[0]["tools"] = tools.into();
    }
    variables.insert("messages".into(), messages);
    variables
}

fn tool_json(tool: &Tool) -> Json {
    json!({ "type": "function", "function": function_json(tool) })
}

/// Many templates fail on a tool that lacks a description or parameters.
fn function_json(Tool { name, description, parameters, .. }: &Tool) -> Json {
    let parameters = parameters.clone().map_or(json!({ "type": "object", "properties": {} }), Json::from);
    json!({ "name": name, "description": description.as_deref().unwrap_or(""), "parameters": parameters })
}

fn message_json(
    Message { role, content, reasoning, calls, call_id, keeps_empty_content }: &Message,
    syntax: Syntax,
) -> Json {
    let id = |id: &str| match syntax {
        // These templates refuse any id but nine letters and digits.
        Syntax::Mistral | Syntax::MistralList if id.len() != 9 => {
            format!("{:09x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(id) >> 28)
        }
        _ => id.to_owned(),
    };
    let call_json = |call: &Call| json!({ "id": id(&call.id), "type": "function", "function": { "name": call.name, "arguments": call.arguments } });
    let mut message = json!({ "role": role, "content": content });
    let mut reasoning = reasoning.clone();
    // Beside a call gpt-oss's template takes reasoning or text, but not both. Gemma's would write the text after the
    // results and end the turn there, so that the model could not go on.
    if matches!(syntax, Syntax::Harmony | Syntax::Gemma) && !calls.is_empty() && !content.is_empty() {
        append(reasoning.get_or_insert_default(), content);
        message["content"] = "".into();
    }
    if let Some(reasoning) = reasoning {
        // Under both names, as transformers gives it.
        message["thinking"] = reasoning.as_str().into();
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.iter().map(call_json).collect();
        // This template would write an empty text as a turn of its own.
        if syntax == Syntax::DeepSeek && content.is_empty() && !keeps_empty_content {
            message["content"] = Json::Null;
        }
    }
    if let Some(call_id) = call_id {
        message["tool_call_id"] = id(call_id).into();
    }
    // This template makes a token of the role, and `<|tool|>` is the one that opens the list of tools.
    if syntax == Syntax::Phi && *role == Role::Tool {
        message["role"] = "tool_response".into();
    }
    message
}

/// Gives each call a message of its own, which its result follows.
fn one_call_at_a_time(messages: Vec<Message>) -> Vec<Message> {
    let (mut spread, mut rest) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = rest.next() {
        if message.calls.len() < 2 {
            spread.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)));
        for call in std::mem::take(&mut message.calls) {
            let result = results.iter().position(|result| result.call_id.as_ref() == Some(&call.id));
            spread.push(Message { calls: vec![call], ..message });
            spread.extend(result.map(|index| results.remove(index)));
            message = Message::new(Role::Assistant, "");
        }
        spread.extend(results);
    }
    spread
}

fn results_from_the_user(messages: Vec<Message>) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut after_result = false;
    for mut message in messages {
        let is_result = message.role == Role::Tool;
        if is_result {
            message =
                Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        // Many templates insist that the user and the assistant take turns.
        match plain.last_mut().filter(|_| after_result && message.role == Role::User) {
            Some(results) => append(&mut results.content, &message.content),
            None => plain.push(message),
        }
        after_result = is_result;
    }
    plain
}

fn append(text: &mut String, line: &str) {
    text.extend([if text.is_empty() || line.is_empty() { "" } else { "\n" }, line]);
}

/// The tag of results goes unnamed, since a small model then writes its calls in that.
fn instructions(tools: &[Tool], syntax: Syntax, markup: Markup) -> String {
    let list: String = tools.iter().map(|tool| format!("{}\n", function_json(tool))).collect();
    let (name, arguments) = ("the tool's name".into(), json!({ "a parameter": "its value" }));
    let example = syntax.write(&[Call { id: String::new(), name, arguments }], markup);
    format!(
        "Answer in plain words, unless you need one of these tools:\n{list}\nTo use one, write:\n{example}\n\
         Once you have its result, tell the user in plain words."
    )
}
