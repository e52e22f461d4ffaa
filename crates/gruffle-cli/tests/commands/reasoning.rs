//! The flags for reasoning, which `run` and `serve` share.

use crate::serve::Server;
use crate::{Folder, TEMPLATE};

const RUN: &str = "run -m m.gguf --temp 0 -n 24 --ignore-eos -p Hi --chat-template-file chat.jinja";

#[test]
fn the_flags_reach_the_template() {
    let folder = Folder::new();
    let shown = "[enable_thinking, reasoning_effort, preserve_thinking, mood] | map('default', '-') | map('lower') | join(',')";
    folder.write("chat.jinja", format!("{{{{ raise_exception('<' ~ {shown} ~ '>') }}}}"));
    for (flags, expected) in [
        ("--reasoning auto --reasoning-effort default --reasoning-budget -1", "<-,-,-,->"),
        ("-rea off --reasoning-preserve", "<false,-,true,->"),
        ("--reasoning-budget 0 --reasoning-effort low", "<false,low,-,->"),
        (
            r#"--reasoning --chat-template-kwargs {"mood":1} --chat-template-kwargs {"enable_thinking":false}"#,
            "<true,-,-,1>",
        ),
    ] {
        folder.refuses(&format!("{RUN} {flags}"), 1, expected);
    }
    folder.refuses(&format!("{RUN} --chat-template-kwargs [1]"), 2, "must be a JSON object");
    folder.refuses(&format!("{RUN} --reasoning-format xml"), 2, "deepseek-legacy or none");
}

#[test]
fn reasoning_ends_at_its_budget_in_run_and_in_serve() {
    let folder = Folder::new();
    folder.write("chat.jinja", format!("{TEMPLATE}<think>"));
    let budget = "--reasoning-budget 2 --reasoning-budget-message Enough.";
    let whole = folder.stdout(&format!("{RUN} {budget}"));
    let (_, answer) = whole.split_once("</think>").filter(|it| it.0.contains("Enough.")).expect(&whole);
    assert_eq!(folder.stdout(&format!("{RUN} {budget} --reasoning-format deepseek")), answer.trim_start());
    assert!(folder.stdout(&format!("{RUN} --reasoning off")).trim_start_matches('▁').starts_with("</think>"));

    let variables = [
        ("LLAMA_ARG_THINK_BUDGET", "2"),
        ("LLAMA_ARG_THINK_BUDGET_MESSAGE", "Enough."),
        ("LLAMA_ARG_THINK", "none"),
    ];
    let server = Server::start(&folder, "--chat-template-file chat.jinja -n 24 --ignore-eos", &variables);
    let reply = server.post("/v1/chat/completions", r#"{"messages": [{"role": "user", "content": "Hi"}]}"#);
    assert!(reply.contains(r#""content":"<think>\n"#) && reply.contains(r"Enough.▁\n</think>"), "{reply}");
}
