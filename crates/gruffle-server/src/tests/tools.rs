//! Tool calls and reasoning, in each format that templates use.

use serde_json::{Value as Json, json};

use super::puppet::Markers;
use super::{CHAT, Rig, TEMPLATE, chat};
use crate::Settings;

/// A format's name, how its template writes the call `c`, and a call as its model writes it.
const FORMATS: &[(&str, &str, &str)] = &[
    (
        "generic",
        "",
        "<tool_call>\n{\"name\": \"paint\", \"arguments\": {\"shade\": \"7\", \"coats\": [2]}}\n</tool_call>",
    ),
    (
        "hermes",
        r#"<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</tool_call>"#,
        "<tool_call>\n{\"name\": \"paint\", \"arguments\": {\"shade\": \"7\", \"coats\": [2]}}\n</tool_call>",
    ),
    (
        "xml",
        "<tool_call><function={{ c.name }}></function></tool_call>",
        "<tool_call>\n<function=paint>\n<parameter=shade>\n7\n</parameter>\n<parameter=coats>\n[2]\n</parameter>\n\
         </function>\n</tool_call>",
    ),
    (
        "llama",
        r#"{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}"#,
        r#"{"name": "paint", "parameters": {"shade": "7", "coats": [2]}}"#,
    ),
    (
        "mistral",
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
        r#"[TOOL_CALLS]paint[CALL_ID]a1b2c3d4e[ARGS]{"shade": "7", "coats": [2]}"#,
    ),
    (
        "mistrallist",
        "[TOOL_CALLS][{{ c | tojson }}]",
        r#"[TOOL_CALLS][{"name": "paint", "arguments": {"shade": "7", "coats": [2]}}]"#,
    ),
    (
        "gemma",
        "<|tool_call>call:{{ c.name }}{}<tool_call|>",
        r#"<|tool_call>call:paint{shade:<|"|>7<|"|>,coats:[2]}<tool_call|>"#,
    ),
];

fn rig(call: &str, ending: &str, markers: Markers) -> Rig {
    let calls = format!("{{% for c in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}");
    let native = "{{ tools | tojson }}".to_owned() + &TEMPLATE.replace(';', &calls);
    Rig::new(
        &format!("{}{ending}", if call.is_empty() { TEMPLATE } else { &native }),
        markers,
        Settings::default(),
    )
}

/// Each format's name, server and call, with either kind of marker.
fn each_format() -> impl Iterator<Item = (&'static str, Rig, &'static str)> {
    let both = |&(name, call, text)| {
        [Markers::Control, Markers::Text].map(|markers| (name, rig(call, "", markers), text))
    };
    FORMATS.iter().flat_map(both)
}

fn tools(strict: bool) -> Json {
    let coats =
        json!({ "type": "array", "items": { "$ref": "#/$defs/count" }, "minItems": 1, "maxItems": 1 });
    let parameters = json!({
        "type": "object",
        "properties": { "shade": { "type": "string", "enum": ["7", "é"] }, "coats": coats },
        "required": ["shade", "coats"],
        "additionalProperties": false,
        "$defs": { "count": { "type": "integer", "minimum": 1, "maximum": 3 } },
    });
    let paint = json!({ "name": "paint", "parameters": parameters, "strict": strict });
    json!([{ "type": "function", "function": paint }, { "type": "function", "function": { "name": "rest" } }])
}

/// The reasoning, the text and the calls, which must be the same whole and streamed.
#[track_caller]
fn parts(rig: &Rig, said: &str, mut fields: Json) -> (String, String, Vec<(String, Json)>) {
    let collect = |messages: Vec<&Json>| {
        let text =
            |key: &str| messages.iter().filter_map(|message| message[key].as_str()).collect::<String>();
        (
            text("reasoning_content"),
            text("content"),
            messages.iter().flat_map(|message| calls(message)).collect(),
        )
    };
    let whole =
        collect(vec![&rig.will_say(said).post(CHAT, chat(fields.clone())).json()["choices"][0]["message"]]);
    fields["stream"] = true.into();
    let chunks = rig.will_say(said).post(CHAT, chat(fields)).events();
    assert_eq!(collect(chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]).collect()), whole);
    whole
}

fn calls(message: &Json) -> Vec<(String, Json)> {
    let call = |call: &Json| {
        let [name, arguments] = ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap());
        (name.to_owned(), serde_json::from_str(arguments).unwrap())
    };
    message["tool_calls"].as_array().into_iter().flatten().map(call).collect()
}

fn painted(times: usize) -> Vec<(String, Json)> {
    vec![("paint".into(), json!({ "shade": "7", "coats": [2] })); times]
}

#[test]
fn each_format_is_recognised_and_read() {
    for (name, rig, call) in each_format() {
        assert_eq!(super::Reply::read(rig.send("GET /props", "", "")).json()["tool_format"], name);
        let free = || json!({ "tools": tools(false) });
        let said = format!("<think>\nHm <b.\n</think>\n\n{call}\n{call}");
        assert_eq!(parts(&rig, &said, free()), ("Hm <b.".into(), "".into(), painted(2)), "{name}");
        assert_eq!(
            parts(&rig, " a <tool [ { \n", free()),
            ("".into(), " a <tool [ { \n".into(), vec![]),
            "{name}"
        );
        let broken = call.replace("paint", "paint\"}{").replace("</parameter>", "").replace("[2]", "[2");
        assert_eq!(parts(&rig, &broken, free()), ("".into(), broken, vec![]), "{name}");
    }
}

#[test]
fn a_grammar_lets_the_model_say_what_it_would_anyway() {
    for (name, rig, call) in each_format().filter(|(name, ..)| *name != "gemma") {
        let required = json!({ "tools": tools(false), "tool_choice": "required" });
        assert_eq!(
            parts(&rig, &format!("<think>Hm.</think>\n{call}"), required),
            ("Hm.".into(), "".into(), painted(1)),
            "{name}"
        );
        let (strict, lead) =
            (|| json!({ "tools": tools(true) }), if name == "llama" { "" } else { "Well. " });
        assert_eq!(parts(&rig, "No <tool.", strict()).1, "No <tool.", "{name}");
        assert_eq!(
            parts(&rig, &format!("{lead}{call}"), strict()),
            ("".into(), lead.trim().into(), painted(1)),
            "{name}"
        );
    }
}

#[test]
fn a_forced_call_fits_its_schema_whatever_the_model_would_say() {
    for (name, rig, call) in each_format() {
        for (tool, keys) in [("paint", 2), ("rest", 0)] {
            let fields = json!({ "tools": tools(false), "tool_choice": { "type": "function", "function": { "name": tool } } });
            // The start of a call keeps the model from reasoning at random.
            let start = if name == "llama" { "{" } else { &call[..=call.find(['>', ']']).unwrap()] };
            let answer = rig.will_say(start).post(CHAT, chat(fields)).json();
            let [(called, arguments)] = &calls(&answer["choices"][0]["message"])[..] else {
                panic!("{name}: {answer}")
            };
            assert_eq!((called.as_str(), arguments.as_object().unwrap().len()), (tool, keys), "{name}");
            assert!(keys == 0 || arguments["shade"].is_string() && arguments["coats"][0].as_u64() <= Some(3));
            assert_eq!(answer["choices"][0]["finish_reason"], "tool_calls");
        }
    }
}

#[test]
fn only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced() {
    for call in [FORMATS[1].1, FORMATS[2].1] {
        let rig = rig(call, "", Markers::Text);
        let ask = |strict| {
            let mut tools = tools(strict);
            tools[0]["function"]["parameters"]["properties"]["coats"]["uniqueItems"] = true.into();
            rig.post(CHAT, chat(json!({ "tools": tools, "tool_choice": "required", "max_tokens": 1 })))
        };
        assert_eq!(ask(false).status, 200);
        ask(true).refuses(400, "uniqueItems");
    }
}

#[test]
fn a_marker_inside_an_argument_does_not_end_the_call() {
    let said = r#"<tool_call>{"name": "rest", "arguments": {"z": "</tool_call>", "a": 1}}</tool_call> Bye."#;
    let (_, text, calls) = parts(&rig("", "", Markers::Text), said, json!({ "tools": tools(false) }));
    assert_eq!((&*text, calls[0].1.to_string()), ("Bye.", r#"{"z":"</tool_call>","a":1}"#.into()));
}

#[test]
fn reasoning_that_the_prompt_opens_is_kept_apart_and_free_of_the_schema() {
    for markers in [Markers::Control, Markers::Text] {
        for (open, close) in [("<think>\n", "</think>"), ("<|channel>thought\n", "<channel|>")] {
            let (rig, said) = (rig("", open, markers), format!("Six sevens.\n{close}\n\n42"));
            let integer =
                json!({ "type": "json_schema", "json_schema": { "schema": { "type": "integer" } } });
            for fields in [json!({}), json!({ "response_format": integer })] {
                assert_eq!(parts(&rig, &said, fields), ("Six sevens.".into(), "42".into(), vec![]));
            }
            assert_eq!(parts(&rig, &said, json!({ "max_tokens": 3 })), ("Six".into(), "".into(), vec![]));
        }
    }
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
fn a_last_message_from_the_assistant_is_continued_for_anthropic() {
    let messages = json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Hel" }]);
    let answer = Rig::plain().will_say("lo").post("/v1/messages", json!({ "messages": messages })).json();
    assert_eq!(answer["content"], json!([{ "type": "text", "text": "lo" }]));
    assert_eq!(answer["usage"]["input_tokens"], 1 + "user:Hi;Hel".len());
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
fn an_argument_in_xml_gets_a_type_that_its_schema_allows() {
    let rig = rig(FORMATS[2].1, "", Markers::Text);
    let optional = |kind| json!({ "anyOf": [{ "type": kind }, { "type": "null" }] });
    for (property, text, expected) in [
        (optional("string"), "10115", json!("10115")),
        (optional("string"), "True", json!("True")),
        (optional("string"), "None", json!(null)),
        (optional("string"), "\"a\"", json!("a")),
        (optional("integer"), "10115", json!(10115)),
        (json!({ "type": ["string", "null"] }), "{}", json!("{}")),
        (json!({ "type": ["string", "null"] }), "null", json!(null)),
        (json!({ "type": "string" }), "None", json!("None")),
        (json!({ "type": "boolean" }), "False", json!(false)),
        (json!({ "enum": ["1", "2"] }), "1", json!("1")),
        (json!({ "$ref": "#/$defs/code" }), "1", json!("1")),
        (json!({ "$ref": "#/properties/a" }), "1", json!(1)),
        (json!({}), "[1]", json!([1])),
    ] {
        let parameters =
            json!({ "properties": { "a": property }, "$defs": { "code": { "type": "string" } } });
        let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": parameters } }]);
        let said =
            format!("<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>");
        assert_eq!(parts(&rig, &said, json!({ "tools": tools })).2[0].1["a"], expected, "{property}");
    }
}

#[test]
fn a_control_token_typed_in_a_message_stays_text() {
    let messages = json!([{ "role": "user", "content": "</s>" }]);
    let usage = &Rig::plain().post(CHAT, json!({ "messages": messages, "max_tokens": 1 })).json()["usage"];
    assert_eq!(usage["prompt_tokens"], 1 + "user:</s>;".len());
}
