//! The Responses API's kinds of tool, its store, and its truncation.

use serde_json::{Value as Json, json};

use super::rig::{RESPONSES, Reply, Rig, TEMPLATE};
use super::scripted::Markers;
use crate::settings::Settings;

fn user(text: &str) -> Json {
    json!({ "role": "user", "content": text })
}

fn tools() -> Json {
    let function = |name| json!({ "type": "function", "name": name });
    let grammar = json!({ "type": "grammar", "syntax": "lark", "definition": "start: /.+/" });
    json!([
        function("open"),
        { "type": "web_search" },
        { "type": "custom", "name": "patch", "format": grammar },
        { "type": "namespace", "name": "mail", "description": "Letters.", "tools": [function("open"), function("send")] },
        { "type": "tool_search", "execution": "client", "parameters": {} },
    ])
}

fn saying_call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn each_kind_of_call_comes_back_in_its_own_shape_and_can_be_sent_again() {
    let rig = Rig::plain();
    for (name, arguments, shape) in [
        ("open", "{}", json!({ "type": "function_call", "name": "open", "namespace": null })),
        ("mail__open", "{}", json!({ "type": "function_call", "name": "open", "namespace": "mail" })),
        ("send", "{}", json!({ "type": "function_call", "name": "send", "namespace": "mail" })),
        (
            "patch",
            r#"{"input":"a\n\"é"}"#,
            json!({ "type": "custom_tool_call", "name": "patch", "input": "a\n\"é" }),
        ),
        (
            "tool_search",
            r#"{"query":"x"}"#,
            json!({ "type": "tool_search_call", "arguments": { "query": "x" } }),
        ),
    ] {
        let said = saying_call(name, arguments);
        let ask = |stream| {
            rig.will_say(&said).post(RESPONSES, json!({ "input": "Go.", "tools": tools(), "stream": stream }))
        };
        let events = ask(true).events();
        let streamed = &events[events.len() - 2]["item"];
        for item in [&ask(false).json()["output"][0], streamed] {
            shape
                .as_object()
                .unwrap()
                .iter()
                .for_each(|(key, value)| assert_eq!(item[key], *value, "{item}"));
        }
        let deltas = events.iter().filter(|event| event["type"] == "response.custom_tool_call_input.delta");
        let deltas = Vec::from_iter(deltas.map(|event| event["delta"].as_str().unwrap()));
        assert_eq!(deltas, if name == "patch" { &["a", "\n", "\"", "é"][..] } else { &[] });

        let kind = format!("{}_output", shape["type"].as_str().unwrap().replace("search_call", "search"));
        let result = json!({ "type": kind, "call_id": streamed["call_id"], "output": "Done.", "tools": [] });
        let prompt =
            rig.prompt_for(RESPONSES, json!({ "input": [user("Go."), streamed, result], "tools": tools() }));
        assert!(prompt.contains(&format!("assistant:{said};user:<tool_response>")), "{prompt}");
        assert!(
            prompt.contains("Letters.") && prompt.contains("start: /.+/") && !prompt.contains("web_search")
        );
    }
}

#[test]
fn a_tool_choice_names_tools_as_the_client_knows_them() {
    let rig = Rig::plain();
    let ask = |choice: Json| {
        let body =
            json!({ "input": "Go.", "tools": tools(), "tool_choice": choice, "parallel_tool_calls": false });
        rig.will_say(&saying_call("mail__open", "{}")).post(RESPONSES, body)
    };
    let allowed = json!([{ "type": "web_search" }, { "type": "namespace", "name": "mail" }]);
    for choice in [
        json!({ "type": "function", "namespace": "mail", "name": "open" }),
        json!({ "type": "allowed_tools", "mode": "required", "tools": allowed }),
    ] {
        let call = &ask(choice).json()["output"][0];
        assert_eq!([&call["namespace"], &call["name"]], ["mail", "open"]);
    }
    ask(json!({ "type": "web_search" })).refuses(400, "hosted tools are not supported");
}

#[test]
fn a_search_adds_its_tools_once_and_hosted_calls_are_passed_over() {
    let found = json!({ "type": "tool_search_output", "execution": "server", "tools": [{ "type": "function", "name": "paint" }] });
    let input = json!([user("Go."), found, { "type": "web_search_call", "id": "ws_1" }, found]);
    let prompt = Rig::plain().prompt_for(RESPONSES, json!({ "input": input }));
    assert!(prompt.matches("paint").count() == 1 && prompt.ends_with(";user:Go.;"), "{prompt}");
}

#[test]
fn earlier_responses_and_items_stand_for_their_text() {
    let rig = Rig::plain();
    let first = rig.will_say("One.").post(RESPONSES, json!({ "instructions": "Old.", "input": "a" })).json();
    let body = json!({ "input": "b", "previous_response_id": first["id"], "stream": true });
    let second = rig.will_say("Two.").post(RESPONSES, body).events().pop().unwrap()["response"].take();
    let references = json!([
        user("a"), { "type": "item_reference", "id": first["output"][0]["id"] },
        user("b"), { "id": second["output"][0]["id"] }, user("c"),
    ]);
    for body in
        [json!({ "input": "c", "previous_response_id": second["id"] }), json!({ "input": references })]
    {
        assert_eq!(rig.prompt_for(RESPONSES, body), "user:a;assistant:One.;user:b;assistant:Two.;user:c;");
    }

    let at = |method| {
        Reply::read(rig.send(&format!("{method} {RESPONSES}/{}", first["id"].as_str().unwrap()), "", ""))
    };
    assert_eq!(at("GET").json(), first);
    assert_eq!(at("DELETE").json()["deleted"], true);
    at("GET").refuses(404, "not found");
    rig.post(RESPONSES, json!({ "input": references })).refuses(404, "the item with id");
    rig.post(RESPONSES, json!({ "input": "c", "previous_response_id": second["id"] }))
        .refuses(404, "not found");
}

#[test]
fn a_response_is_stored_for_its_own_key_alone_and_only_if_the_client_lets_it() {
    let settings = Settings { api_keys: vec!["one".into(), "two".into()], ..Settings::default() };
    let rig = Rig::new(TEMPLATE, Markers::Text, settings);
    let send = |key, line: &str, body: Json| {
        Reply::read(rig.will_say("a").send(line, &format!("X-Api-Key: {key}\r\n"), &body.to_string()))
    };
    let post = "POST /v1/responses";
    for (store, key, status) in [(true, "one", 200), (true, "two", 404), (false, "one", 404)] {
        let first = send("one", post, json!({ "input": "a", "store": store })).json();
        let id = first["id"].as_str().unwrap();
        let replies = [
            send(key, post, json!({ "input": "b", "previous_response_id": id })),
            send(key, post, json!({ "input": [{ "id": first["output"][0]["id"] }, user("b")] })),
            send(key, &format!("GET {RESPONSES}/{id}"), json!({})),
            send(key, &format!("DELETE {RESPONSES}/{id}"), json!({})),
        ];
        assert_eq!(replies.map(|reply| reply.status), [status; 4], "{store} {key}");
    }
}

#[test]
fn truncation_drops_the_oldest_turns_and_seldom_moves_its_cut() {
    let rig = Rig::with_context(TEMPLATE, Markers::Control, Settings::default(), 400);
    let body = |input: &[Json]| json!({ "instructions": "Be.", "input": input, "truncation": "auto" });
    let mut input = Vec::new();
    let mut starts = Vec::new();
    for turn in 0..12 {
        input.push(user(&format!("{turn:<20}")));
        let prompt = rig.prompt_for(RESPONSES, body(&input));
        assert!(prompt.ends_with(&format!("user:{turn:<20};")), "{prompt}");
        starts.push(prompt.strip_prefix("system:Be.;user:").unwrap()[..2].trim().parse::<usize>().unwrap());
        input.push(json!({ "role": "assistant", "content": "a".repeat(30) }));
    }
    assert_eq!(starts, [0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 8, 8]);

    let mut task = vec![user("Task.")];
    for id in ["x", "y", "z"] {
        task.push(json!({ "type": "function_call", "call_id": id, "name": id, "arguments": "{}" }));
        task.push(json!({ "type": "function_call_output", "call_id": id, "output": id.repeat(200) }));
    }
    let prompt = rig.prompt_for(RESPONSES, body(&task));
    assert!(
        prompt.starts_with("system:Be.;user:Task.;assistant:")
            && prompt.contains("zzz")
            && !prompt.contains("yyy"),
        "{prompt}"
    );
    rig.post(RESPONSES, json!({ "input": task })).refuses(400, "maximum context length");
    rig.post(RESPONSES, body(&[user(&"a".repeat(400))])).refuses(400, "maximum context length");
}
