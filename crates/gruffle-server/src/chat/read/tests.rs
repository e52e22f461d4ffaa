//! What the reader makes of a text does not depend on how the text is cut.

use serde_json::{Value as Json, json};

use super::Parser;
use crate::chat::syntax::Syntax::{self, *};
use crate::chat::{Call, Part, Thought, Tool};

/// The parts as one line, in which an open call ends with `…`.
fn outline(syntax: Syntax, streams: bool, pieces: &[&str]) -> String {
    let parameters = json!({ "properties": { "s": { "type": "string" } } }).as_object().cloned();
    let tools = [Tool { name: "f".into(), description: None, parameters, strict: None }];
    let thought = if syntax == Harmony { Thought::Channel } else { Thought::None };
    let mut parser = Parser::new(thought, syntax, &tools).stream_calls(streams);
    let mut parts = Vec::from_iter(pieces.iter().flat_map(|piece| parser.push(piece, false)));
    parts.extend(parser.push("", true));
    parts.dedup_by(|next, last| last.absorb(next));
    let show = |part: &Part| match part {
        Part::Reasoning(text) => format!("({text})"),
        Part::Text(text) => text.clone(),
        Part::Call(call) => {
            format!("{} {}{}", call.name, call.arguments, if call.is_whole { "" } else { "…" })
        }
    };
    Vec::from_iter(parts.iter().map(show)).join("¦")
}

#[track_caller]
fn read(syntax: Syntax, streams: bool, text: &str) -> String {
    let expected = outline(syntax, streams, &Vec::from_iter(text.split_inclusive(|_| true)));
    for (at, _) in text.char_indices() {
        assert_eq!(
            outline(syntax, streams, &[&text[..at], &text[at..]]),
            expected,
            "cut after {:?}",
            &text[..at]
        );
    }
    expected
}

#[test]
fn each_way_to_write_a_call_is_read() {
    for (syntax, text, expected) in [
        (Hermes, r#"A <tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> B"#, r#"A¦f {"a":1}¦B"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}"#, r#"f {"a":1}"#),
        (Hermes, r#"<tool_call>[{"name": "g"}, {'name': 'f', 'arguments': {}}]</tool_"#, "g {}¦f {}"),
        (
            Hermes,
            r#"<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}"#,
            r#"f {"a":"</tool_call>"}"#,
        ),
        (Llama, r#"{"type": "function", "name": "f", "parameters": {"a": -1.5e3}}"#, r#"f {"a":-1.5e3}"#),
        (
            MistralList,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "1"}, {"name": "g"}]"#,
            "f {}¦g {}",
        ),
        (
            Mistral,
            r#"[TOOL_CALLS]f[ARGS]{"a": "\ud83d\ude42\u00e9\/"}[TOOL_CALLS]g[ARGS]{}"#,
            r#"f {"a":"🙂é/"}¦g {}"#,
        ),
        (
            Gemma,
            r#"<|tool_call>call:f{a b:[{c:<|"|>\n"<|<|"|>}],d:true}<tool_call|>"#,
            r#"f {"a b":[{"c":"\\n\"<|"}],"d":true}"#,
        ),
        (
            Python,
            "<|tool_call_start|>[f(a='it\\'s \"\\d\\x41', b=(True, None,), c={'d': \"\"}), g(e='''\n'x''')]<|tool_call_end|>So.",
            r#"f {"a":"it's \"\\dA","b":[true,null],"c":{"d":""}}¦g {"e":"\n'x"}¦So."#,
        ),
        (
            Xml,
            "<tool_call><function=f><parameter=s>\n\n1 </p>\n\n</parameter><parameter=n>\n1\n</parameter></function>",
            r#"f {"s":"\n1 </p>\n","n":1}"#,
        ),
        (
            Python,
            r#"<|tool_call_start|>[{"name": "f", "arguments": {"a": 1}}]<|tool_call_end|>"#,
            r#"f {"a":1}"#,
        ),
        (Phi, r#"<|tool_call|>{"name": "f", "arguments": {"a": 1}}"#, r#"f {"a":1}"#),
        (Xml, "<tool_call><function=f><parameter=s>\n</parameter></function>", r#"f {"s":""}"#),
        (
            Harmony,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>\
             <|start|>assistant to=functions.f<|channel|>commentary json<|message|>{\"a\": 1}",
            r#"(Hm.)¦Wait.¦f {"a":1}"#,
        ),
        (Harmony, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|chan", "(Hm.)"),
        (Harmony, "<|channel|>final<|message|>to=functions.f <|", "to=functions.f <|"),
    ] {
        assert_eq!([read(syntax, false, text), read(syntax, true, text)], [expected; 2]);
    }
}

#[test]
fn text_that_only_looks_like_a_call_stays_as_it_is() {
    let deep = format!("{{\"a\": {}", "[".repeat(200));
    for (syntax, text) in [
        (Hermes, "Use <tool_call> tags, as in <tool_call>{..}</tool_call>. "),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": 7}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f"}, "arguments": {"a": 1}}</tool_call>"#),
        (Llama, r#"{"name": "Ada", "parameters": {}} {"#),
        (Llama, r#"{"name": "f"}"#),
        (Llama, &deep),
        (Python, "<|tool_call_start|>[1]"),
        (Harmony, "to me"),
    ] {
        assert_eq!([read(syntax, false, text), read(syntax, true, text)], [text; 2]);
    }
}

#[test]
fn a_broken_call_is_text_unless_a_stream_has_begun_it() {
    for (arguments, streamed) in [
        (r#"{"a": "cut of"#, r#"f {"a":"cut of…"#),
        (r#"{"a": 12"#, r#"f {"a":…¦ 12"#),
        (r#"{"a": 1 2}}</tool_call>"#, r#"f {"a":1…¦ 2}}</tool_call>"#),
        (r#"{"a": "\ud83d!"}}"#, r#"f {"a":"…¦\ud83d!"}}"#),
    ] {
        let text = format!(r#"<tool_call>{{"name": "f", "arguments": {arguments}"#);
        assert_eq!([read(Hermes, false, &text), read(Hermes, true, &text)], [&*text, streamed]);
    }
}

#[test]
fn calls_are_read_back_as_they_were_written_and_stream_before_their_end() {
    let arguments = json!({ "s": "a \"long\"\n\\ text é", "n": [1.5, { "t": true, "u": null }] });
    let call = |name: &str, arguments: Json| Call { id: String::new(), name: name.into(), arguments };
    let calls = [call("f", arguments.clone()), call("f", json!({}))];
    for syntax in [Hermes, Xml, Llama, Mistral, MistralList, Gemma, Python, Nemotron, Phi, DeepSeek, Harmony]
    {
        let (count, more) = if syntax == Harmony { (1, "") } else { (2, "¦f {}") };
        let text = syntax.write(&calls[..count], &str::to_owned);
        assert_eq!(read(syntax, true, &text), format!("f {arguments}{more}"), "{text}");
        let start = &text[..text.find("text").unwrap()];
        assert_eq!(read(syntax, true, start), r#"f {"s":"a \"long\"\n\\ …"#, "{start}");
    }
}
