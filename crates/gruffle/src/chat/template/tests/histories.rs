//! Any order of messages gets through any template, and its prompt stays a prefix of the next.

use std::{env, fs};

use serde_json::json;

use super::messages::{LONG_NUMBERS, calling, render, template};
use crate::chat::conversation::{Chat, Ending};
use crate::chat::message::Message;
use crate::chat::template::ChatTemplate;
use crate::chat::tool::Tool;
use crate::tokenizer::testing::{bpe, load};

const BODY: &str =
    "{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{% endfor %}";
/// Like Qwen 3.5's, this refuses a late system message and a chat without the user.
const ONE_SYSTEM: &str = "{{ raise_exception('late') if 'system' in messages[1:] | map(attribute='role') }}\
    {{ raise_exception('no user') if 'user' not in messages | map(attribute='role') }}";
/// Like Mistral's, this counts the turns without the calls, the results and an opening system message.
const ALTERNATING: &str = "{% for m in messages[1 if messages[0].role == 'system' else 0:] if m.role != 'tool' and not m.tool_calls %}\
    {{ raise_exception('turns') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}";
/// Like Gemma 2's, this takes only the user and the assistant, in turn.
const TWO_ROLES: &str = "{% for m in messages %}{{ raise_exception('roles') if m.role != loop.cycle('user', 'assistant') }}\
    {{ m.role }}:{{ m.content }};{% endfor %}";

/// Each letter is a message: from the system, the user or the assistant, a call, or a result.
fn history(letters: &str) -> Vec<Message> {
    let message = |(index, letter)| {
        let text = format!("<{index}>");
        match letter {
            's' => Message::system(text),
            'u' => Message::user(text),
            'a' => Message::assistant(text),
            'c' => calling(&text, LONG_NUMBERS),
            _ => Message::tool("1", text),
        }
    };
    letters.chars().enumerate().map(message).collect()
}

fn with_rule(rule: &str) -> String {
    rule.to_owned() + &template("true", BODY)
}

/// Renders every history of up to `length` messages, and hands each prompt to `check` with the last turn's.
fn each_history(source: &str, length: usize, tools: &[Tool], check: impl Fn(&str, &str, &str)) {
    let (template, tokenizer) = (ChatTemplate::new(source).unwrap(), load(&bpe("gpt-2", &[])));
    let prompt = |letters: &str| {
        let chat = Chat::new(history(letters)).tools(tools.to_vec()).ending(Ending::Closed);
        template.prompt(&tokenizer, &chat).unwrap_or_else(|error| panic!("{letters}: {error}")).text
    };
    let mut open = vec![(String::new(), String::new())];
    while let Some((start, last_turn)) = open.pop() {
        let before = if start.is_empty() { String::new() } else { prompt(&start) };
        for index in 0..start.len() {
            assert_eq!(before.matches(&format!("<{index}>")).count(), 1, "{start}: {before}");
        }
        check(&start, &before, &last_turn);
        for letter in "suacr".chars().filter(|_| start.len() < length) {
            // A request ends where the model answers next.
            let is_answer = "ac".contains(letter) && !start.ends_with(['a', 'c']);
            open.push((format!("{start}{letter}"), if is_answer { &before } else { &last_turn }.clone()));
        }
    }
}

#[test]
fn every_short_history_gets_through_and_extends_the_last_turns_prompt() {
    for source in [with_rule(ONE_SYSTEM), with_rule(ALTERNATING), TWO_ROLES.into()] {
        each_history(&source, 4, &[], |letters, prompt, last_turn| {
            // A template that needs a user gets an empty one only until the real one speaks.
            let gains_user = source.starts_with(ONE_SYSTEM) && last_turn.contains("user:;");
            assert!(prompt.starts_with(last_turn) || gains_user, "{letters}: {prompt} after {last_turn}");
        });
    }
}

#[test]
fn a_history_is_changed_only_as_far_as_the_template_needs() {
    let call = "[TOOL_CALLS]f[ARGS]";
    for (rule, letters, expected) in [
        (ONE_SYSTEM, "suus", "system:<0>;user:<1>;user:<2>\n\n<3>;".into()),
        (ONE_SYSTEM, "ucsr", format!("user:<0>;assistant:<1>{call};tool:<3>\n\n<system>\n<2>\n</system>;")),
        (ONE_SYSTEM, "ucrsu", format!("user:<0>;assistant:<1>{call};tool:<2>;user:<3>\n\n<4>;")),
        (ONE_SYSTEM, "au", "assistant:<0>;user:<1>;".into()),
        (ALTERNATING, "au", "user:;assistant:<0>;user:<1>;".into()),
        (
            ALTERNATING,
            "ucru",
            format!("user:<0>;assistant:<1>{call};tool:<2>;assistant:(interrupted);user:<3>;"),
        ),
    ] {
        assert_eq!(render(&with_rule(rule), history(letters)).unwrap(), expected);
    }
}

#[test]
fn any_text_may_be_the_arguments_of_an_earlier_call() {
    for (arguments, shown) in [
        ("{'a': 1}", r#"{"malformed_json":"{'a': 1}"}"#),
        ("[1]", r#"{"malformed_json":"[1]"}"#),
        (r#"{"a": "#, r#"{"unfinished_json":"{\"a\":"}"#),
        (r#""{\"a\": 1}""#, r#"{"a":1}"#),
        ("null", "{}"),
    ] {
        let text = render(TWO_ROLES, [Message::user("Hi"), calling("", arguments)]).unwrap();
        assert!(text.contains(&format!("\"arguments\": {shown}}}")), "{text}");
    }
}

#[test]
#[ignore = "needs a folder of models' templates in GRUFFLE_TEMPLATES"]
fn every_short_history_gets_through_each_template_in_a_folder() {
    let folder = env::var_os("GRUFFLE_TEMPLATES").expect("GRUFFLE_TEMPLATES is not set");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "jinja")));
    assert!(!paths.is_empty(), "the folder has no .jinja file");
    for path in paths {
        println!("{}", path.display());
        let tools = [Tool::new("f", "Does.", json!({ "properties": {} }))];
        each_history(&fs::read_to_string(&path).unwrap(), 4, &tools, |letters, prompt, _| {
            assert_eq!(
                prompt.matches("0.10000000000000000001").count(),
                letters.matches('c').count(),
                "{letters}"
            );
        });
    }
}
