//! What becomes of the parts of a message, in each protocol.

use serde_json::{Value as Json, json};

use super::rig::{CHAT, MESSAGES, RESPONSES, Reply, Rig};

const NOTE: &str = "[Left out: image content, which this model cannot read.]";

fn message(role: &str, content: Json) -> Json {
    json!({ "role": role, "content": content })
}

fn image() -> Json {
    json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo=" } })
}

#[test]
fn a_document_of_text_reaches_the_prompt() {
    let rig = Rig::plain();
    let document = |source: Json| json!({ "type": "document", "title": "Cats", "source": source });
    let file = json!({ "filename": "Cats", "file_data": "data:text/plain;base64,77u/UHVyci4=" });
    let text = json!([{ "type": "text", "text": "Purr." }]);
    for (route, part) in [
        (MESSAGES, document(json!({ "type": "text", "media_type": "text/plain", "data": "Purr." }))),
        (MESSAGES, document(json!({ "type": "base64", "media_type": "text/csv", "data": "UHVyci4=" }))),
        (MESSAGES, document(json!({ "type": "content", "content": text }))),
        (MESSAGES, json!({ "type": "search_result", "source": "Cats", "content": text })),
        (CHAT, json!({ "type": "file", "file": file })),
        (RESPONSES, json!({ "type": "input_file", "filename": "Cats", "file_data": file["file_data"] })),
    ] {
        let messages = [message("user", json!([part]))];
        assert_eq!(
            rig.prompt_for(route, json!({ "messages": messages, "input": messages })),
            "user:Cats\nPurr.;"
        );
    }
    let pdf = document(json!({ "type": "base64", "media_type": "application/pdf", "data": "JVBERi0x" }));
    rig.post(MESSAGES, json!({ "messages": [message("user", json!([pdf]))] }))
        .refuses(400, "document content");
}

#[test]
fn what_the_model_cannot_take_is_a_note_unless_the_user_has_just_attached_it() {
    let rig = Rig::plain();
    let question = message("user", json!("Look."));
    let parts = json!([{ "type": "tool_reference", "tool_name": "g" }, image()]);
    let call = json!({ "id": "1", "function": { "name": "f", "arguments": "{}" } });
    let by_chat = [
        question.clone(),
        json!({ "role": "assistant", "tool_calls": [call] }),
        json!({ "role": "tool", "tool_call_id": "1", "content": parts }),
        message("user", json!([image()])),
    ];
    let by_messages = [
        question.clone(),
        message("assistant", json!([{ "type": "tool_use", "id": "1", "name": "f", "input": {} }])),
        message("user", json!([{ "type": "tool_result", "tool_use_id": "1", "content": parts }, image()])),
    ];
    let by_responses = [
        question.clone(),
        json!({ "type": "function_call", "call_id": "1", "name": "f", "arguments": "{}" }),
        json!({ "type": "function_call_output", "call_id": "1", "output": parts }),
        message("user", json!([image()])),
    ];
    for (route, items) in [(CHAT, &by_chat[..]), (MESSAGES, &by_messages), (RESPONSES, &by_responses)] {
        let body = |items: &[Json]| json!({ "messages": items, "input": items });
        let prompt = rig.prompt_for(route, body(items));
        assert!(prompt.contains(&format!("[The tool g can now be called.]\n{NOTE}")), "{prompt}");
        assert_eq!(prompt.matches(NOTE).count(), 2, "{prompt}");

        let chat = [message("user", json!([image()])), message("assistant", json!("Hm.")), question.clone()];
        assert_eq!(rig.prompt_for(route, body(&chat)), format!("user:{NOTE};assistant:Hm.;user:Look.;"));
        let after_refusal = [chat[0].clone(), question.clone()];
        assert_eq!(rig.prompt_for(route, body(&after_refusal)), format!("user:{NOTE};user:Look.;"));
        let two_images = [items, &chat[..1]].concat();
        assert_eq!(rig.prompt_for(route, body(&two_images)).matches(NOTE).count(), 3);
        for unanswered in [&chat[..1], &chat[..2], &[&chat[..], &chat[..1]].concat()] {
            rig.post(route, body(unanswered))
                .refuses(400, "Could not process image: image content is not supported");
        }
    }
}

#[test]
fn a_history_may_be_looser_than_its_protocol() {
    let rig = Rig::plain();
    let prompt = |text: Json, arguments: Json, result: Json| {
        let call = json!({ "id": "1", "function": { "name": "f", "arguments": arguments } });
        let turn = json!({ "role": "assistant", "content": text, "tool_calls": [call] });
        let result = json!({ "role": "tool", "tool_call_id": "1", "content": result });
        rig.prompt_for(CHAT, json!({ "messages": [message("user", json!("Hi")), turn, result] }))
    };
    let thought = json!([{ "type": "thinking", "thinking": "Hm." }, "Well."]);
    let results = json!(["a", { "type": "resource", "resource": { "text": "b" } }]);
    assert_eq!(
        prompt(thought, json!({ "a": 1 }), results),
        prompt(json!("Well."), json!(r#"{"a":1}"#), json!("a\nb"))
    );
    assert_eq!(prompt(Json::Null, Json::Null, Json::Null), prompt(json!(""), json!("{}"), json!("")));
}

#[test]
fn a_result_in_no_protocols_form_is_shown_as_json() {
    let rig = Rig::plain();
    for (result, shown) in [(json!({ "a": 1 }), r#"{"a":1}"#), (json!([{ "a": 1 }, 2]), "{\"a\":1}\n2")] {
        for (route, item) in [
            (CHAT, json!({ "role": "tool", "tool_call_id": "1", "content": result })),
            (
                MESSAGES,
                message("user", json!([{ "type": "tool_result", "tool_use_id": "1", "content": result }])),
            ),
            (RESPONSES, json!({ "type": "function_call_output", "call_id": "1", "output": result })),
        ] {
            let items = [message("user", json!("Hi")), item];
            let prompt = rig.prompt_for(route, json!({ "messages": items, "input": items }));
            assert!(prompt.contains(shown), "{prompt}");
        }
    }
}

#[test]
fn claude_codes_billing_line_is_left_out_however_it_is_joined() {
    let rig = Rig::plain();
    let line = "x-anthropic-billing-header: cc_version=2.1.0.a; cch=1a2b3;";
    let blocks = json!([{ "type": "text", "text": line }, { "type": "text", "text": "Be brief." }]);
    for system in [blocks, json!(format!("{line}Be brief.")), json!(format!("{line}\r\nBe brief."))] {
        let user = message("user", json!(line));
        let expected = format!("system:Be brief.;user:{line};");
        assert_eq!(rig.prompt_for(MESSAGES, json!({ "system": system, "messages": [user] })), expected);
        let messages = [message("system", system), user];
        assert_eq!(rig.prompt_for(CHAT, json!({ "messages": messages })), expected);
        assert_eq!(rig.prompt_for(RESPONSES, json!({ "instructions": "", "input": messages })), expected);
    }
}

#[test]
fn half_an_emoji_reads_as_the_replacement_character() {
    let rig = Rig::plain();
    let call = r#"{"id": "1", "function": {"name": "f", "arguments": "{\"a\": \"\\ude00\"}"}}"#;
    let body = format!(
        r#"{{"messages": [{{"role": "user", "content": "cut \ud83d"}}, {{"role": "assistant", "tool_calls": [{call}]}}]}}"#
    );
    let reply = Reply::read(rig.send("POST /apply-template", "", &body)).json();
    assert_eq!(reply["prompt"].as_str().unwrap().matches('\u{FFFD}').count(), 2, "{reply}");
}

#[test]
fn anthropics_server_tools_are_passed_over_unless_a_request_has_no_others() {
    let rig = Rig::plain();
    let search = json!({ "type": "web_search_20250305", "name": "web_search" });
    let body = |tools: Json| json!({ "messages": [message("user", json!("Hi"))], "tools": tools });
    let prompt = rig.prompt_for(MESSAGES, body(json!([search, { "name": "paint", "input_schema": {} }])));
    assert!(prompt.contains("paint") && !prompt.contains("web_search"), "{prompt}");
    rig.post(MESSAGES, body(json!([search]))).refuses(400, "only server tools");
}
