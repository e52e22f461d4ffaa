//! What a template is given, and what is spelled out for one that lacks it.

use serde_json::{Value as Json, json};

use super::rig::{CHAT, Rig, TEMPLATE, chat};
use super::scripted::Markers;
use super::tools::{FORMATS, rig, tools};
use crate::settings::Settings;

pub fn prompt(rig: &Rig, fields: Json) -> String {
    rig.post("/apply-template", chat(fields)).json()["prompt"].as_str().unwrap().into()
}

/// The assistant has called two tools, whose results have come in the other order.
fn after_two_calls(content: Option<&str>) -> Json {
    let call =
        |id, name, arguments| json!({ "id": id, "function": { "name": name, "arguments": arguments } });
    let calls = [call("1", "paint", r#"{"dry": [true, null, "é"]}"#), call("2", "rest", "{}")];
    let result = |id, text| json!({ "role": "tool", "tool_call_id": id, "content": text });
    let turn =
        json!({ "role": "assistant", "content": content, "reasoning_content": "Hm.", "tool_calls": calls });
    json!({ "messages": [{ "role": "user", "content": "Hi" }, turn, result("2", "b"), result("1", "a")], "tools": tools(false) })
}

#[test]
fn calls_that_a_template_drops_are_written_in_its_models_format_with_real_control_tokens() {
    let template = format!("List of tools: [{{{{ tools[0].function.description }}}}]{TEMPLATE}");
    let first_release =
        Rig::new(&template.replace(": [", ": <|tool_list_start|>["), Markers::Control, Settings::default());
    let rig = Rig::new(&template, Markers::Control, Settings::default());
    let mut fields = after_two_calls(Some("<|tool_call_end|>"));
    let expected = "List of tools: []user:Hi;assistant:<|tool_call_end|>\n\
        <|tool_call_start|>[paint(dry=[True, None, \"é\"]), rest()]<|tool_call_end|>;tool:b;tool:a;";
    assert_eq!(prompt(&rig, fields.clone()), expected);
    assert_eq!(prompt(&first_release, fields.clone()).replace("<|tool_list_start|>", ""), expected);
    fields["max_tokens"] = 1.into();
    let bytes_saved = "<|tool_call_start|><|tool_call_end|>".len() - 2;
    assert_eq!(rig.post(CHAT, fields).json()["usage"]["prompt_tokens"], 1 + expected.len() - bytes_saved);
}

#[test]
fn tools_that_a_template_drops_are_described_with_its_own_format() {
    let template = "{% for m in messages %}{{ m.content }};{% for c in m.tool_calls %}\
        function<｜tool▁sep｜>{{ c.function.name }}```json{% endfor %}{% endfor %}";
    let rig = Rig::new(template, Markers::Control, Settings::default());
    let text = prompt(&rig, after_two_calls(None));
    let (system, rest) = text.split_once(";Hi;").unwrap();
    assert!(
        system.contains(r#"{"name":"paint""#)
            && system.contains("```<｜tool▁call▁end｜><｜tool▁calls▁end｜>")
    );
    assert_eq!(rest, "None;function<｜tool▁sep｜>paint```jsonfunction<｜tool▁sep｜>rest```jsonb;a;");
}

#[test]
fn a_template_that_writes_one_call_in_a_message_gets_each_with_its_result() {
    let template = "{{ tools[0].function.description }}{% for m in messages %}{{ m.thinking }}|{{ m.content }}\
        {% if m.tool_calls %}<|start|>to=functions.{{ m.tool_calls[0].function.name }}{% endif %};{% endfor %}";
    let text = prompt(&Rig::new(template, Markers::Control, Settings::default()), after_two_calls(None));
    assert_eq!(text, "|Hi;Hm.|<|start|>to=functions.paint;|a;|<|start|>to=functions.rest;|b;");
}

#[test]
fn phi_gets_tools_in_the_system_message_and_results_in_a_role_of_their_own() {
    let template = TEMPLATE.replace(';', "{% if m.tools %}<|tool|>{{ m.tools }}{% endif %};");
    let rig = Rig::new(&template, Markers::Control, Settings::default());
    let text = prompt(&rig, after_two_calls(None));
    let (system, rest) = text.split_once(";user:Hi;").unwrap();
    let listed: Json = serde_json::from_str(system.split_once("<|tool|>").unwrap().1).unwrap();
    assert_eq!([&listed[0]["name"], &listed[1]["name"]], ["paint", "rest"]);
    let calls =
        r#"[{"name": "paint", "arguments": {"dry":[true,null,"é"]}}, {"name": "rest", "arguments": {}}]"#;
    assert_eq!(
        rest,
        format!("assistant:<|tool_call|>{calls}<|/tool_call|>;tool_response:b;tool_response:a;")
    );
    assert_eq!(prompt(&rig, json!({})), "user:Hi;");
}

#[test]
fn a_speakers_name_reaches_the_prompt() {
    let messages = json!([{ "role": "developer", "name": "Bo", "content": "Hm" }, { "role": "user", "name": "Ada", "content": "Hi" }]);
    assert_eq!(prompt(&Rig::plain(), json!({ "messages": messages })), "system:Bo: Hm;user:Ada: Hi;");
}

#[test]
fn a_template_that_needs_tools_gets_an_empty_list_where_none_are_offered() {
    let rig = rig(FORMATS[1].1, "{% for tool in tools %}{% endfor %}", Markers::Text);
    assert_eq!(prompt(&rig, json!({})), "[]user:Hi");
    assert_eq!(prompt(&rig, json!({ "tools": tools(false), "tool_choice": "none" })), "[]user:Hi");
}

#[test]
fn a_refusal_is_what_the_assistant_said() {
    let part = json!({ "role": "assistant", "content": [{ "type": "refusal", "refusal": "No." }] });
    let messages = json!([part, { "role": "assistant", "content": null, "refusal": "Never." }]);
    assert_eq!(prompt(&Rig::plain(), json!({ "messages": messages })), "assistant:No.;Never.");
}

#[test]
fn a_template_gets_tools_and_variables_as_they_were_sent() {
    let rig = rig(FORMATS[1].1, "{{ mood }}", Markers::Text);
    let tools = r#"[{"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"z": 1, "a": 2}}}]"#;
    let fields = json!({ "tools": serde_json::from_str::<Json>(tools).unwrap(), "chat_template_kwargs": { "mood": "!" } });
    assert_eq!(rig.post("/apply-template", chat(fields)).json()["prompt"], format!("{tools}user:Hi!"));
}

#[test]
fn a_template_without_tools_gets_them_spelled_out_in_alternating_turns() {
    let call = json!({ "id": "1", "type": "function", "function": { "name": "rest", "arguments": "" } });
    let result = |text| json!({ "role": "tool", "tool_call_id": "1", "content": text });
    let messages = json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "tool_calls": [call] }, result("a"), result("b")]);
    let prompt =
        Rig::plain().post("/apply-template", json!({ "messages": messages, "tools": tools(false) })).json();
    let (system, rest) = prompt["prompt"].as_str().unwrap().split_once(";user:Hi;").unwrap();
    assert!(system.starts_with("system:") && system.contains(r#"{"name":"paint""#), "{system}");
    assert!(!system.contains("<tool_response>"), "{system}");
    let expected = "assistant:<tool_call>\n{\"name\": \"rest\", \"arguments\": {}}\n</tool_call>;\
        user:<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>;";
    assert_eq!(rest, expected);
}

#[test]
fn mistral_gets_call_ids_of_nine_characters_that_still_match() {
    let rig = rig(
        FORMATS[4].1,
        "|{{ messages[1].tool_calls[0].id }}|{{ messages[2].tool_call_id }}",
        Markers::Text,
    );
    let call = json!({ "id": "call_1", "function": { "name": "rest", "arguments": "{}" } });
    let result = json!({ "role": "tool", "tool_call_id": "call_1", "content": "" });
    let messages =
        json!([{ "role": "user", "content": "" }, { "role": "assistant", "tool_calls": [call] }, result]);
    let prompt = rig.post("/apply-template", json!({ "messages": messages })).json();
    let ids: Vec<_> = prompt["prompt"].as_str().unwrap().split('|').skip(1).collect();
    assert!(ids[0].len() == 9 && ids[0] == ids[1], "{ids:?}");
}

#[test]
fn a_last_message_from_the_assistant_is_continued_on_each_route() {
    let rig = Rig::plain();
    let messages = json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Say" }]);
    for (path, text, count) in [
        (CHAT, "/choices/0/message/content", "prompt_tokens"),
        ("/v1/messages", "/content/0/text", "input_tokens"),
        ("/v1/responses", "/output/0/content/0/text", "input_tokens"),
    ] {
        let answer =
            rig.will_say(" so").post(path, json!({ "messages": messages, "input": messages })).json();
        assert_eq!(answer.pointer(text).unwrap(), " so");
        assert_eq!(answer["usage"][count], 1 + "user:Hi;Say".len());
    }
}

#[test]
fn two_switches_choose_how_the_prompt_ends() {
    let rig = rig("", "{{ '>' if add_generation_prompt }}", Markers::Text);
    let fields = |continues: Option<bool>, opens: Option<bool>| {
        let messages =
            json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Say" }]);
        json!({ "messages": messages, "continue_final_message": continues, "add_generation_prompt": opens })
    };
    for (continues, opens, expected) in [
        (None, None, "user:Hi;>Say"),
        (Some(true), Some(false), "user:Hi;>Say"),
        (Some(false), None, "user:Hi;assistant:Say;>"),
        (None, Some(true), "user:Hi;assistant:Say;>"),
        (None, Some(false), "user:Hi;assistant:Say;"),
    ] {
        assert_eq!(prompt(&rig, fields(continues, opens)), expected);
    }
    rig.post(CHAT, fields(Some(true), Some(true))).refuses(400, "cannot both be true");
    rig.post(CHAT, chat(json!({ "continue_final_message": true }))).refuses(400, "needs a last message");
}

#[test]
fn a_schema_holds_a_continued_answer_as_a_whole() {
    let rig = Rig::plain();
    let ask = |start: &str| {
        let messages =
            json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": start }]);
        rig.post(CHAT, json!({ "messages": messages, "json_schema": { "enum": ["north", "south"] } }))
    };
    assert_eq!(ask("\"so").json()["choices"][0]["message"]["content"], "uth\"");
    ask("West").refuses(400, "no start of the schema's JSON");
}

#[test]
fn a_continued_answer_is_text_even_if_the_template_opens_reasoning() {
    let messages = json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Hel" }]);
    for markers in [Markers::Control, Markers::Text] {
        let rig = rig("", "{{ '<think>\n' }}", markers);
        let answer = rig.will_say("lo").post("/v1/messages", json!({ "messages": messages })).json();
        assert_eq!(answer["content"], json!([{ "type": "text", "text": "lo" }]));
        assert_eq!(answer["usage"]["input_tokens"], 1 + "user:Hi;<\n\n>\n\nHel".len());
    }
}

#[test]
fn a_control_token_typed_in_a_message_stays_text() {
    let messages = json!([{ "role": "user", "content": "</s>" }]);
    let usage = &Rig::plain().post(CHAT, json!({ "messages": messages, "max_tokens": 1 })).json()["usage"];
    assert_eq!(usage["prompt_tokens"], 1 + "user:</s>;".len());
}
