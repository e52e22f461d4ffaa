//! Tool calls and reasoning, in each format that templates use.

use serde_json::{Value as Json, json};

use super::rig::{CHAT, Rig, TEMPLATE, chat};
use super::scripted::Markers;
use crate::settings::Settings;

/// A format's name, how its template writes the call `c`, and a call as its model writes it.
pub const FORMATS: &[(&str, &str, &str)] = &[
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
        r#"<|tool_call>call:paint{coats:[2],shade:<|"|>7<|"|>}<tool_call|>"#,
    ),
    (
        "python",
        "<|tool_call_start|>[{{ c.name }}()]<|tool_call_end|>",
        r#"<|tool_call_start|>[paint(shade="7", coats=[2])]<|tool_call_end|>"#,
    ),
    (
        "deepseek",
        "function<｜tool▁sep｜>{{ c.name }}\n```json",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>paint\n```json\n\
         {\"shade\": \"7\", \"coats\": [2]}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "nemotron",
        "<TOOLCALL>[{{ c | tojson }}]</TOOLCALL>",
        r#"<TOOLCALL>[{"name": "paint", "arguments": {"shade": "7", "coats": [2]}}]</TOOLCALL>"#,
    ),
];

pub fn rig(call: &str, ending: &str, markers: Markers) -> Rig {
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
    let both = |&(name, call, text): &(&'static str, &'static str, &'static str)| {
        // SentencePiece takes the ▁ in DeepSeek's markers for a space, unless they are control tokens.
        let kinds =
            [Markers::Control, Markers::Text].into_iter().take(if name == "deepseek" { 1 } else { 2 });
        kinds.map(move |markers| (name, rig(call, "", markers), text))
    };
    FORMATS.iter().flat_map(both)
}

pub fn tools(strict: bool) -> Json {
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
pub fn parts(rig: &Rig, said: &str, mut fields: Json) -> (String, String, Vec<(String, Json)>) {
    let collect = |messages: Vec<&Json>| {
        let text =
            |key: &str| messages.iter().filter_map(|message| message[key].as_str()).collect::<String>();
        (text("reasoning_content"), text("content"), calls(&messages))
    };
    let whole =
        collect(vec![&rig.will_say(said).post(CHAT, chat(fields.clone())).json()["choices"][0]["message"]]);
    fields["stream"] = true.into();
    let chunks = rig.will_say(said).post(CHAT, chat(fields)).events();
    assert_eq!(collect(chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]).collect()), whole);
    whole
}

/// From a message, or from deltas, whose strings are joined as clients join them.
fn calls(messages: &[&Json]) -> Vec<(String, Json)> {
    let mut calls = Vec::<[String; 2]>::new();
    for piece in messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten() {
        calls.extend(piece["id"].is_string().then(Default::default));
        assert!(piece["index"].is_null() || piece["index"] == calls.len() - 1, "{piece}");
        for (text, key) in calls.last_mut().unwrap().iter_mut().zip(["name", "arguments"]) {
            *text += piece["function"][key].as_str().unwrap_or_default();
        }
    }
    calls.into_iter().map(|[name, arguments]| (name, serde_json::from_str(&arguments).unwrap())).collect()
}

fn painted(times: usize) -> Vec<(String, Json)> {
    vec![("paint".into(), json!({ "shade": "7", "coats": [2] })); times]
}

#[test]
fn each_format_is_recognised_and_read() {
    for (name, rig, call) in each_format() {
        assert_eq!(super::rig::Reply::read(rig.send("GET /props", "", "")).json()["tool_format"], name);
        let free = || json!({ "tools": tools(false) });
        let said = format!("<think>\nHm <b.\n</think>\n\n{call}\n{call}");
        assert_eq!(parts(&rig, &said, free()), ("Hm <b.".into(), "".into(), painted(2)), "{name}");
        assert_eq!(
            parts(&rig, " a <tool [ { \n", free()),
            ("".into(), " a <tool [ { \n".into(), vec![]),
            "{name}"
        );
        let broken = call.replace("paint", "paint\"}{").replace("</parameter>", "").replace("[2]", "[2");
        let answer = rig.will_say(&broken).post(CHAT, chat(free())).json();
        assert_eq!(
            answer["choices"][0]["message"],
            json!({ "content": broken, "role": "assistant" }),
            "{name}"
        );
    }
}

#[test]
fn a_grammar_lets_the_model_say_what_it_would_anyway() {
    for (name, rig, call) in each_format() {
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
        // A model that wants to write on after a call must not be pushed into a second call.
        if ["generic", "hermes", "xml", "mistral", "gemma"].contains(&name) {
            for (rest, calls) in [(String::new(), 1), (format!("\n{call}"), 2)] {
                let said = format!("{call}\n\nWait.{rest}");
                let required = || json!({ "tools": tools(false), "tool_choice": "required" });
                assert_eq!(parts(&rig, &said, required()), ("".into(), "".into(), painted(1)), "{name}");
                assert_eq!(parts(&rig, &format!("{call}{rest}"), required()).2, painted(calls), "{name}");
                assert_eq!(
                    parts(&rig, &said, strict()),
                    ("".into(), "Wait.".into(), painted(calls)),
                    "{name}"
                );
            }
        }
    }
}

#[test]
fn a_call_within_open_reasoning_counts_with_or_without_a_grammar() {
    for index in [2, 6] {
        let (name, template, call) = FORMATS[index];
        for markers in [Markers::Control, Markers::Text] {
            let (rig, said) = (rig(template, "<think>", markers), format!("Hm.\n{call}"));
            for (strict, parallel) in [(false, true), (false, false), (true, true)] {
                let fields = json!({ "tools": tools(strict), "parallel_tool_calls": parallel });
                assert_eq!(parts(&rig, &said, fields), ("Hm.".into(), "".into(), painted(1)), "{name}");
            }
            // Reasoning that may end the reply must not free what follows it from the grammar.
            let unfit = format!("Hm.</think>{}", call.replace("[2]", "[9]"));
            let answer = rig.will_say(&unfit).post(CHAT, chat(json!({ "tools": tools(true) }))).json();
            let held = calls(&[&answer["choices"][0]["message"]]);
            assert!(held[0].1["coats"][0].as_u64() <= Some(3), "{name}: {answer}");
            // A model that is stopped there might have gone on to reject its draft.
            let whole = rig.will_say(&said).post(CHAT, chat(json!({ "tools": tools(false) }))).json();
            let count = whole["usage"]["completion_tokens"].as_u64().unwrap();
            let fields = json!({ "tools": tools(false), "max_tokens": count - 1 });
            assert_eq!(parts(&rig, &said, fields), (said, "".into(), vec![]), "{name}");
        }
    }
}

#[test]
fn a_call_without_its_opener_is_held_to_all_that_the_request_asks() {
    let rig = rig(FORMATS[2].1, "", Markers::Text);
    let bare = FORMATS[2].2.strip_prefix("<tool_call>\n").unwrap();
    let (twice, unfit) = (format!("{bare}\n{bare}"), bare.replace('7', "8"));
    let only_rest =
        json!({ "type": "allowed_tools", "allowed_tools": { "mode": "auto", "tools": [tools(false)[1]] } });
    for (said, fields, calls) in [
        (&twice, json!({ "tools": tools(true) }), 2),
        (&twice, json!({ "tools": tools(false), "parallel_tool_calls": false }), 1),
        (&twice, json!({ "tools": tools(false), "tool_choice": only_rest }), 0),
        (&unfit, json!({ "tools": tools(true) }), 0),
    ] {
        let text = if calls == 0 { said.clone() } else { String::new() };
        assert_eq!(parts(&rig, said, fields), ("".into(), text, painted(calls)));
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
            let [(called, arguments)] = &calls(&[&answer["choices"][0]["message"]])[..] else {
                panic!("{name}: {answer}")
            };
            assert_eq!((called.as_str(), arguments.as_object().unwrap().len()), (tool, keys), "{name}");
            assert!(keys == 0 || arguments["shade"].is_string() && arguments["coats"][0].as_u64() <= Some(3));
            assert_eq!(answer["choices"][0]["finish_reason"], "tool_calls");
        }
    }
}

#[test]
fn allowed_tools_are_the_only_ones_that_can_be_called_though_all_are_shown() {
    for (name, rig, call) in each_format() {
        let ask = |mode: &str, names: &[&str]| {
            let allowed = Json::from_iter(
                names.iter().map(|name| json!({ "type": "function", "function": { "name": name } })),
            );
            let choice =
                json!({ "type": "allowed_tools", "allowed_tools": { "mode": mode, "tools": allowed } });
            chat(
                json!({ "tools": tools(false), "tool_choice": choice, "parallel_tool_calls": false, "max_tokens": 200 }),
            )
        };
        for (mode, names) in [("required", &["rest"][..]), ("auto", &["rest"]), ("auto", &[])] {
            let answer = rig.will_say(call).post(CHAT, ask(mode, names)).json();
            let called =
                Vec::from_iter(calls(&[&answer["choices"][0]["message"]]).into_iter().map(|call| call.0));
            assert_eq!(called, names, "{name}");
        }
        assert_eq!(parts(&rig, "No.", ask("auto", &["rest"])).1, "No.", "{name}");
        let prompt = rig.post("/apply-template", ask("auto", &["rest"])).json();
        assert!(prompt["prompt"].as_str().unwrap().contains("paint"), "{name}");
    }
}

#[test]
fn keyword_arguments_may_be_left_out_and_are_python() {
    let rig = rig(FORMATS[7].1, "", Markers::Control);
    let properties =
        json!({ "a": { "type": "integer" }, "b": { "type": "boolean" }, "c-d": { "type": "string" } });
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": { "properties": properties } } }]);
    let said = r#"<|tool_call_start|>[f(), f(b=True), f(a=1, "c-d"="e")]<|tool_call_end|>"#;
    let calls = parts(&rig, said, json!({ "tools": tools, "tool_choice": "required" })).2;
    assert_eq!(
        Json::from_iter(calls.into_iter().map(|call| call.1)),
        json!([{}, { "b": true }, { "a": 1, "c-d": "e" }])
    );
}

#[test]
fn gemma_is_held_to_a_schema_in_its_own_notation_or_else_in_json() {
    let rig = rig(FORMATS[6].1, "", Markers::Control);
    let (string, integer) = (json!({ "type": "string" }), json!({ "type": "integer" }));
    let tree =
        json!({ "type": "object", "properties": { "left": { "$ref": "#/properties/a" }, "Top": integer } });
    let pair = json!({ "type": "array", "items": integer, "minItems": 2, "maxItems": 3 });
    let unions = json!({ "anyOf": [tree, { "type": "object" }] });
    for (property, allowed, forbidden) in [
        (json!({ "anyOf": [string, { "type": "null" }] }), &["'b'", "null"][..], &["1"][..]),
        (json!({ "type": ["string", "boolean"] }), &["''", "true"], &["null"]),
        (json!({ "type": "string", "enum": ["b", "bc", ""] }), &["'b'", "'bc'", "''"], &["'c'"]),
        (json!({ "type": "string", "pattern": "^b$" }), &[r#""b""#], &[r#""c""#, "'c'"]),
        (pair, &["[1,2]", "[1,2,3]"], &["[]", "[1]", "[1,2,3,4]"]),
        (json!({ "type": "array", "items": string }), &["[]", "['b','c']"], &["[1]"]),
        (tree.clone(), &["{}", "{Top:2,left:{left:{},Top:1}}"], &["{right:1}", "{Top:'b'}"]),
        (unions, &["{Top:1}"], &["1"]),
        (json!({ "type": "object", "required": ["b"] }), &["{b:'c'}"], &["{}"]),
        (json!({ "$ref": "#/properties/y", "minimum": 2 }), &["2"], &["1", "2.5"]),
    ] {
        let properties = json!({ "z": integer, "y": { "$ref": "#/properties/z" }, "a": property });
        let parameters = json!({ "$id": "urn:f", "properties": properties, "required": ["a"] });
        let tool = json!({ "type": "function", "function": { "name": "f", "parameters": parameters } });
        for value in allowed.iter().chain(forbidden) {
            let said = format!("<|tool_call>call:f{{a:{}}}<tool_call|>", value.replace('\'', "<|\"|>"));
            let [free, held] = ["auto", "required"].map(|choice| {
                let fields = json!({ "tools": [tool], "tool_choice": choice, "max_tokens": 60 });
                let answer = rig.will_say(&said).post(CHAT, chat(fields)).json();
                answer["choices"][0]["message"]["tool_calls"][0]["function"].clone()
            });
            assert!(
                free.is_object() && (free == held) == allowed.contains(value),
                "{property} {value} {held}"
            );
        }
    }
}

#[test]
fn channels_are_sorted_with_or_without_tools_and_grammars() {
    for markers in [Markers::Control, Markers::Text] {
        let rig = rig("to=functions.{{ c.name }}<|call|>", "", markers);
        let after_thought =
            |rest: &str| format!("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{rest}");
        let schema = json!({ "type": "integer" });
        for fields in [json!({}), json!({ "json_schema": schema }), json!({ "tools": tools(true) })] {
            let said = after_thought("<|channel|>final<|message|>42");
            assert_eq!(parts(&rig, &said, fields), ("Hm.".into(), "42".into(), vec![]));
        }
        for header in [
            "<|channel|>commentary to=functions.paint <|constrain|>json",
            " to=functions.paint<|channel|>commentary json",
        ] {
            let said =
                after_thought(&format!(r#"{header}<|message|>{{"shade": "7", "coats": [2]}}<|call|>More"#));
            for (strict, choice) in [(false, "auto"), (true, "auto"), (false, "required")] {
                let fields = json!({ "tools": tools(strict), "tool_choice": choice });
                assert_eq!(parts(&rig, &said, fields), ("Hm.".into(), "".into(), painted(1)));
            }
        }
        let answer = rig.post(CHAT, chat(json!({ "grammar": "root ::= \"a\"" }))).json();
        assert_eq!(answer["choices"][0]["message"]["content"], "a");
        assert_eq!(answer["usage"]["prompt_tokens"], 1 + "nulluser:Hi<final>".len());
    }
}

#[test]
fn a_stop_string_applies_to_the_answer_alone() {
    for (name, rig, call) in each_format() {
        let fields = || json!({ "tools": tools(false), "stop": ["7", "."] });
        let said = format!("<think>Hm. 7.</think>{call}");
        assert_eq!(parts(&rig, &said, fields()), ("Hm. 7.".into(), "".into(), painted(1)), "{name}");
        let said = "<think>Hm. So.</think>Blue. Always.";
        assert_eq!(parts(&rig, said, fields()), ("Hm. So.".into(), "Blue".into(), vec![]), "{name}");
    }
}

#[test]
fn numbers_keep_their_digits_in_each_protocol_and_on_the_way_back() {
    const ARGUMENTS: &str = r#"{"a":123456789012345678901234567890,"b":0.10000000000000000001}"#;
    let rig =
        rig(FORMATS[1].1, "{{ raise_exception(messages[1].tool_calls | tojson) if show }}", Markers::Text);
    let said = format!(r#"<tool_call>{{"name": "f", "arguments": {ARGUMENTS}}}</tool_call>"#);
    let tool = json!({ "type": "function", "name": "f", "input_schema": {}, "function": { "name": "f" } });
    let escaped = json!(ARGUMENTS).to_string();
    for (path, expected) in [(CHAT, &*escaped), ("/v1/responses", &escaped), ("/v1/messages", ARGUMENTS)] {
        let body = rig.will_say(&said).post(path, chat(json!({ "tools": [tool], "input": "Hi" }))).body;
        assert!(body.contains(expected), "{body}");
    }
    let call = format!(r#"{{"type": "tool_use", "id": "1", "name": "f", "input": {ARGUMENTS}}}"#);
    let body = format!(
        r#"{{"messages": [{{"role": "user", "content": "Hi"}}, {{"role": "assistant", "content": [{call}]}}],
            "chat_template_kwargs": {{"show": true}}}}"#
    );
    let shown = ARGUMENTS.replace(':', ": ").replace(',', ", ");
    super::rig::Reply::read(rig.send("POST /v1/messages", "", &body)).refuses(400, &shown);
}

#[test]
fn a_stream_that_ends_within_a_call_says_so_and_its_chat_can_go_on() {
    let (rig, said) = (Rig::plain(), r#"<tool_call>{"name": "rest", "arguments": {"a": "b"#);
    let tool = json!({ "type": "function", "name": "rest", "input_schema": {} });
    let fields = chat(json!({ "tools": [tool], "input": "Hi", "stream": true }));
    let events = rig.will_say(said).post("/v1/messages", fields.clone()).events();
    assert_eq!(events[events.len() - 2]["delta"]["stop_reason"], "end_turn");
    let events = rig.will_say(said).post("/v1/responses", fields).events();
    let call = &events.last().unwrap()["response"]["output"][0];
    assert_eq!([&call["status"], &call["arguments"]], ["incomplete", r#"{"a":"b"#]);
    assert_eq!(rig.post("/v1/responses", json!({ "input": [call], "max_output_tokens": 1 })).status, 200);
}

#[test]
fn only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced() {
    for call in [FORMATS[1].1, FORMATS[2].1] {
        let rig = rig(call, "", Markers::Text);
        let ask = |strict| {
            let mut tools = tools(strict);
            tools[0]["function"]["parameters"]["properties"]["coats"] =
                json!({ "type": "array", "uniqueItems": true });
            rig.post(CHAT, chat(json!({ "tools": tools, "tool_choice": "required", "max_tokens": 1 })))
        };
        assert_eq!(ask(false).status, 200);
        ask(true).refuses(400, r#"strict tool "paint" has uniqueItems: true at #/properties/coats"#);
    }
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
fn an_argument_in_xml_gets_a_type_that_its_schema_allows() {
    let rig = rig(FORMATS[2].1, "", Markers::Text);
    let optional = |kind| json!({ "anyOf": [{ "type": kind }, { "type": "null" }] });
    for (property, text, expected) in [
        (optional("string"), "10115", json!("10115")),
        (optional("string"), "True", json!("True")),
        (optional("string"), "None", json!(null)),
        (optional("string"), r#""C:\new""#, json!(r#""C:\new""#)),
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
