//! The library's chats, as a program without a server has them.

use gruffle::{Chat, Message, Options, Part, Request, Tool};
use serde_json::json;

use super::rig::TEMPLATE;
use super::scripted::{self, Markers};

#[test]
fn a_tool_loop_gets_reasoning_text_and_calls_apart() {
    let (mut engine, script) = scripted::engine(TEMPLATE, Markers::Control, Options::default().context(2000));
    let tool =
        Tool::new("add", "Adds.", json!({ "properties": { "a": { "type": "integer" } } })).strict(true);
    let mut chat = Chat::new([Message::user("Sum?")]).tools([tool]);
    let said = "<think>Hm.</think>Wait.<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call></s>";
    let tokens = engine.tokenizer().encode(said).unwrap()[1..].to_vec();

    script.say(tokens.clone());
    let message = engine.generate(Request::chat(&chat)).unwrap().message().unwrap();
    let [call] = &message.tool_calls[..] else { panic!("{message:?}") };
    assert_eq!(
        [&message.reasoning, &message.content, &call.name, &call.arguments],
        ["Hm.", "Wait.", "add", r#"{"a":1}"#]
    );

    script.say(tokens);
    let updates = engine.generate(Request::chat(chat.clone().stream_tool_calls(true))).unwrap();
    let updates = Vec::from_iter(updates.map(Result::unwrap));
    assert_eq!(String::from_iter(updates.iter().map(|update| &*update.text)), "<think>Hm.</think>Wait.");
    let pieces = updates.iter().flat_map(|update| &update.parts).filter(|it| matches!(it, Part::ToolCall(_)));
    let pieces = Vec::from_iter(pieces.map(Part::text));
    assert!(pieces.len() > 1 && pieces.concat() == call.arguments, "{pieces:?}");

    chat.messages.extend([message.clone(), Message::tool(&call.id, "1")]);
    let prompt = engine.chat_format().unwrap().render(&chat).unwrap();
    assert!(
        prompt.ends_with("{\"a\":1}}\n</tool_call>;user:<tool_response>\n1\n</tool_response>;"),
        "{prompt}"
    );
}

#[test]
fn channels_read_as_reasoning_and_an_answer_though_their_markers_are_control_tokens() {
    let template = format!("{TEMPLATE}to=functions.probe<|call|>");
    let (mut engine, script) = scripted::engine(&template, Markers::Control, Options::default());
    let said =
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes. No.</s>";
    script.say(engine.tokenizer().encode(said).unwrap()[1..].into());
    let reply = engine.generate(Request::chat([Message::user("Hi")]).stop(".")).unwrap();
    assert_eq!(reply.text().unwrap(), "<think>\nHm.\n</think>\n\nYes");
}
