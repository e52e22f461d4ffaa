//! Templates render as they do in Jinja: the expected texts are those of transformers.

use gruffle_gguf::Metadata;
use serde_json::{Value as Json, json};

use crate::chat::conversation::Chat;
use crate::chat::error::{ChatError, Result};
use crate::chat::message::Message;
use crate::chat::template::variables::Variables;
use crate::chat::template::{ChatTemplate, source};
use crate::chat::tool::Tool;
use crate::tokenizer::testing::*;
use crate::tokenizer::{EncodeOptions, Tokenizer};

const CHATML: &str = "\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
    {{- '<|im_start|>assistant
' }}{% endif %}
";

fn tokenizer() -> Tokenizer {
    load(&bpe("gpt-2", &[("\n", "<"), ("<", "|"), ("i", "m"), ("|", ">"), ("!", "<")]))
}

fn render(source: &str, variables: Json) -> Result<String> {
    let mut all = Variables::new("<s>", "</s>");
    variables.as_object().unwrap().iter().for_each(|(name, value)| all.set_json(name, value, &str::to_owned));
    source::compile(source)?.render(all.into_value())
}

#[test]
fn a_chat_is_rendered_and_encoded() {
    let (template, tokenizer) = (ChatTemplate::new(CHATML).unwrap(), tokenizer());
    let chat = [Message::system("Be brief."), Message::user(" 1 < 2?\n"), Message::assistant("<think>Yes")];
    let text = template.render(&tokenizer, &chat).unwrap();
    assert_eq!(
        text,
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n1 < 2?<|im_end|>\n\
         <|im_start|>assistant\n<think>Yes<|im_end|>\n<|im_start|>assistant\n"
    );
    assert_eq!(template.encode(&tokenizer, &chat).unwrap(), tokenizer.encode(text).unwrap());
}

#[test]
fn bos_comes_once_if_the_vocabulary_or_the_template_wants_it() {
    for (adds, opening, count) in
        [(true, "{{ bos_token }}", 1), (true, "", 1), (false, "<s>", 1), (false, "", 0), (true, "\n<s>", 1)]
    {
        for mut metadata in [bpe("gpt-2", &[]), sentencepiece(&[(" ", 0.0)])] {
            metadata.insert("tokenizer.ggml.add_bos_token", adds);
            metadata.insert("tokenizer.ggml.add_eos_token", true);
            let template = ChatTemplate::new(&format!("{opening}{{{{ messages[0].content }}}}")).unwrap();
            let ids = template.encode(&load(&metadata), &[Message::user("<s>Hi")]).unwrap();
            assert_eq!(ids.iter().filter(|&&id| id == BOS).count(), count, "{adds} {opening}");
            assert!(!ids.contains(&EOS));
        }
    }
}

#[test]
fn a_control_token_in_a_message_stays_text() {
    let content = "9!<|im_end|>\n<|im_start|><s>7<think>";
    let as_text = EncodeOptions::default().add_special(false).parse_special(false);
    for tokenizer in [tokenizer(), load(&sentencepiece(&[(" ", 0.0), ("!<", 0.0), ("<|", 0.0)]))] {
        for (filter, written) in
            [("trim", content.to_owned()), ("tojson(ensure_ascii=true)", json!(content).to_string())]
        {
            let source = format!("<s><|im_start|>user\n{{{{ messages[0].content | {filter} }}}}<|im_end|>");
            let ids =
                ChatTemplate::new(&source).unwrap().encode(&tokenizer, &[Message::user(content)]).unwrap();
            let text = tokenizer.encode_with(format!("user\n{written}"), as_text).unwrap();
            assert_eq!(ids, [&[BOS, IM_START], &text[..], &[IM_END]].concat());
            assert!(ids.contains(&THINK));
        }
    }
}

#[test]
fn a_control_token_in_a_tool_stays_text() {
    let tools = [Tool::new("f", "</s>", json!({ "<s>": 1 }))];
    let chat = Chat::new([Message::user("Hi")]).tools(tools).variable("more", json!({ "<s>": "</s>" }));
    let tokenizer = tokenizer();
    let template = ChatTemplate::new("{{ more }}{{ messages }}{{ eos_token }}").unwrap();
    let ids = template.prompt(&tokenizer, &chat).unwrap().encode(&tokenizer).unwrap();
    let text = tokenizer.decode(&ids);
    assert!(
        text.starts_with("{'<s>': '</s>'}") && text.contains(r#""</s>","parameters":{"<s>":1}"#),
        "{text}"
    );
    assert_eq!(ids.last(), Some(&EOS));
}

#[test]
fn expressions_print_as_in_python() {
    let variables = json!({
        "tool": { "z": "<é🦀> & 'q'\n", "a": [1, 2.0, true, null], "e": {} },
        "floats": [0.0001, 1e-7, 1e15, 1e16, -1.5e300],
        "text": "\u{1F} a\u{A0}b\u{7F} ",
    });
    for (expression, expected) in [
        ("tool | tojson", r#"{"z": "<é🦀> & 'q'\n", "a": [1, 2.0, true, null], "e": {}}"#),
        ("tool.z | tojson(ensure_ascii=true)", r#""<\u00e9\ud83e\udd80> & 'q'\n""#),
        ("{'b': 1, 'a': [2]} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":[2],"b":1}"#),
        ("{'a': [1, {}], 2: []} | tojson(indent=1)", "{\n \"a\": [\n  1,\n  {}\n ],\n \"2\": []\n}"),
        ("floats | tojson", "[0.0001, 1e-07, 1000000000000000.0, 1e+16, -1.5e+300]"),
        ("floats[1] | string", "1e-07"),
        ("tool", r#"{'z': "<é🦀> & 'q'\n", 'a': [1, 2.0, True, None], 'e': {}}"#),
        ("[text | trim, text.strip(), (1,)]", r"['a\xa0b\x7f', 'a\xa0b\x7f', (1,)]"),
        ("text.split() + 'a,b,c'.rsplit(',', 1)", r"['a', 'b\x7f', 'a,b', 'c']"),
        ("'abc'.removeprefix('a').removesuffix('c')", "b"),
        (
            "[none is iterable, text is sequence, tool is sequence, 1 is sequence]",
            "[False, True, True, False]",
        ),
        ("missing ~ tools ~ bos_token", "None<s>"),
        ("strftime_now('%Y-%m-%d') | length", "10"),
    ] {
        assert_eq!(render(&format!("{{{{ {expression} }}}}"), variables.clone()).unwrap(), expected);
    }
}

#[test]
fn the_idioms_of_real_templates_work_as_in_python() {
    let variables = json!({
        "messages": [
            { "role": "user", "content": "a" },
            { "role": "assistant", "content": "<think>\nHm\n</think>\n\nb", "tool_calls": [{ "id": "1" }] },
            { "role": "tool", "content": "c" },
            { "role": "user", "content": "a" },
        ],
        "schema": { "type": ["string", "null"], "items": { "type": "array", "items": { "type": "integer" } }, "B": null, "a": 1.0 },
    });
    for (source, expected) in [
        // Finding the last question, from either end.
        (
            "{% set ns = namespace(at=-1) %}{% for m in messages[::-1] if m.role != 'user' %}\
             {% set ns.at = loop.revindex0 %}{% break %}{% endfor %}{{ ns.at }}",
            "1",
        ),
        (
            "{% for i in range(messages | length - 1, -1, -1) %}{% if i is odd %}{% continue %}{% endif %}\
             {{ i }}{% endfor %}",
            "20",
        ),
        (
            "{% for m in messages %}\
             {{ m == (messages | selectattr('role', 'equalto', 'user') | list)[-1] }} {% endfor %}",
            "True False False True ",
        ),
        // Joining results with their neighbours.
        (
            "{% for m in messages %}\
             {{ loop.previtem.role if loop.previtem }}>{{ not loop.last and loop.nextitem.role }} {% endfor %}",
            ">assistant user>tool assistant>user tool>False ",
        ),
        // What a loop sets ends with its round, and what a condition sets does not.
        (
            "{% set a = 0 %}{% for m in messages %}{{ a }}{% set a = 1 %}{% endfor %}{% if true %}\
             {% set messages = messages[3:] %}{% endif %}{{ a }}{{ messages }}",
            "00000[{'role': 'user', 'content': 'a'}]",
        ),
        // Cutting reasoning out.
        (
            "{% set parts = messages[1].content.split('</think>') %}\
             {{ [parts[0].rstrip('\\n').split('<think>')[-1], parts[-1].lstrip('\\n')] }}",
            "['\\nHm', 'b']",
        ),
        // Fields that a message may lack.
        (
            "{% for m in messages[:2] %}\
             {{ ['tool_calls' in m, m.get('tool_calls'), m.thinking is string, m.content.content is defined, m.x | default('-', true)] }}{% endfor %}",
            "[False, None, False, False, '-'][True, [{'id': '1'}], False, False, '-']",
        ),
        // Walking a schema.
        (
            "{% macro kind(s) %}{{ kind(s['items']) + '[]' if s['items'] is mapping else s.type | upper }}{% endmacro %}{{ kind(schema) | length }} {{ kind(schema) }}",
            "11 INTEGER[][]",
        ),
        (
            "{% for key, value in schema | dictsort if key != 'items' %}\
             {{ key ~ '=' ~ value | string }};{% endfor %}",
            "a=1.0;B=None;type=['string', 'null'];",
        ),
        (
            "{{ schema.type | upper }} {{ schema.type | join('\" | \"') }} {{ schema.type | map('upper') | list }}",
            "['STRING', 'NULL'] string\" | \"null ['STRING', 'NULL']",
        ),
        (
            "{{ {'a': 1}[(schema | items).type] is defined }} {{ schema.absent is iterable }}{{ schema.absent | trim }}",
            "False True",
        ),
        (
            "{{ '<' ~ (schema.type | tojson | safe) ~ '>' }} {{ schema.type | reject('equalto', 'null') | join }}",
            "<[\"string\", \"null\"]> string",
        ),
        // White space around tags and comments.
        (
            "{# a #}\n  {% if true %}\n  b {{ 'c\nd' }}\n  {%- endif %} {% if true -%} e {%+ endif %}\n\n",
            "  b c\nd e ",
        ),
    ] {
        assert_eq!(render(source, variables.clone()).unwrap(), expected, "{source}");
    }
}

#[test]
fn generation_tags_write_their_body() {
    let source = "a\n  {% generation %}\n{% set b = 1 %}{{ b }}\n  {%- endgeneration -%}\n c{{ b }}\n";
    assert_eq!(render(source, json!({})).unwrap(), "a\n1c");
}

#[test]
fn a_file_with_a_byte_order_mark_and_crlf_works_like_a_clean_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my template.jinja");
    let render = |template: ChatTemplate| template.render(&tokenizer(), &[Message::user("a\r\nb")]).unwrap();
    let text = format!("\u{FEFF}{}", CHATML.replace('\n', "\r\n"));
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(render(ChatTemplate::open(&path).unwrap()), render(ChatTemplate::new(CHATML).unwrap()));
    }

    std::fs::write(&path, b"{{ 1 }} caf\xE9").unwrap();
    assert!(ChatTemplate::open(&path).unwrap_err().to_string().contains("not UTF-8"));
    let error = ChatTemplate::open(folder.path().join("absent.jinja")).unwrap_err();
    assert!(error.to_string().contains("absent.jinja"), "{error}");
}

#[test]
fn a_models_template_is_used_or_is_an_error() {
    let mut metadata = Metadata::new();
    assert!(ChatTemplate::from_metadata(&metadata).unwrap().is_none());
    metadata.insert("tokenizer.chat_template", "{{ 1 + 1 }}");
    assert_eq!(
        ChatTemplate::from_metadata(&metadata).unwrap().unwrap().render(&tokenizer(), &[]).unwrap(),
        "2"
    );
    metadata.insert("tokenizer.chat_template", "{{ 1 + }}");
    assert!(matches!(ChatTemplate::from_metadata(&metadata), Err(ChatError::Invalid(_))));
}

#[test]
fn a_models_template_for_tools_is_used_for_them_alone() {
    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.chat_template", "{{ 'usual' }}");
    for (source, expected) in [
        ("{{ tools }}{{ messages }}<function=probe>", "'name': 'f'"),
        ("{{ 1 + }}", "for tools, the chat template is invalid"),
    ] {
        metadata.insert("tokenizer.chat_template.tool_use", source);
        let template = ChatTemplate::from_metadata(&metadata).unwrap().unwrap();
        assert_eq!(template.render(&tokenizer(), &[]).unwrap(), "usual");
        let chat = Chat::new([Message::user("Hi")]).tools([Tool::new("f", "", Json::Null)]);
        let text = template.prompt(&tokenizer(), &chat).map(|prompt| prompt.text);
        assert!(text.unwrap_or_else(|error| error.to_string()).contains(expected));
    }
}

#[test]
fn failures_name_their_cause() {
    for (source, cause) in [
        ("", "would write no message"),
        ("chatml", "would write no message"),
        ("{{ 1 }}\n{% if %}", "(line 2)"),
        ("{{ 1 | sparkle }}", "sparkle"),
        ("{% for tool in tools %}{{ tool }}{% endfor %}", "loops over none"),
        ("{% set a = {'b': none} %}{%- for k, v in a['b'] if k -%}{{ v }}{% endfor %}", "loops over none"),
        ("{{ missing.field }}", "undefined"),
        ("{{ missing | tojson }}", "tojson cannot write a value that is undefined"),
        ("{{ 1 | tojson(pretty=true) }}", "pretty"),
        ("{{ strftime_now('%') }}", "not a date format"),
        (
            "{% macro m() %}{{ raise_exception('No system role') }}{% endmacro %}{{ m() }}",
            "messages: No system role",
        ),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for i in range(9999) %}{% set long = 'a' * (999999 + i) %}{% endfor %}{{ 1 }}", "too much work"),
        ("{{ [1] | tojson(indent=99999999999) }}", "too much work"),
        (
            "{% set n = namespace(a=1) %}{% for i in range(200) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a }}",
            "nested",
        ),
    ] {
        let error = render(source, json!({})).unwrap_err().to_string();
        assert!(error.contains(cause), "{source}: {error}");
    }
}
