use crate::serve::Server;
use crate::{Folder, Json, text};

#[test]
fn drafts_change_no_text_and_the_summary_counts_them() {
    let folder = Folder::new();
    folder.stdout("synthetic tiny:q4_0 draft.gguf");
    let run = |flags: &str| {
        let output = folder.output(&format!("run -m m.gguf -p a -n 60 --temp 0 -l 100+99 {flags}"));
        (text(output.stdout), text(output.stderr).contains("drafts accepted"))
    };
    let (plain, drafted) = run("--spec-type none -md missing.gguf");
    assert!(!drafted && !run("--spec-draft-n-max 0").1);
    for flags in ["", "--spec-type ngram-mod,draft-simple -md draft.gguf --draft-max 999"] {
        assert_eq!(run(flags), (plain.clone(), true), "{flags}");
    }
}

#[test]
fn drafters_that_cannot_be_had_are_refused() {
    let folder = Folder::new();
    folder.refuses("run -m m.gguf -p a -md missing.gguf", 1, "missing.gguf");
    folder.refuses("run -m m.gguf -p a --spec-type draft-simple", 1, "no draft model");
    folder.refuses("run -m m.gguf -p a --spec-type draft-mtp", 1, "no drafting head");
    folder.refuses("run -m m.gguf -p a --spec-type draft-eagle3", 2, "not supported");
    folder.refuses("run -m m.gguf -p a --spec-type guess", 2, "the types are");
    for kept in ["0.5", "4.5", "NaN"] {
        folder.refuses(&format!("bench -m m.gguf --spec-accept {kept}"), 1, "from 1 to 4");
    }
}

#[test]
fn a_benchmark_says_that_its_acceptance_is_set() {
    let (folder, line) = (Folder::new(), "bench -m m.gguf -p 0 -n 9 -npl 2 -r 1 --spec-accept 2.5");
    assert!(folder.stdout(line).contains("tg9 x2, set to keep 2.5"));
    assert_eq!(folder.json(&format!("{line} -md m.gguf"))[0]["spec_accept"], 2.5);
}

#[test]
fn the_server_reports_its_drafts() {
    let folder = Folder::new();
    let server = Server::start(&folder, "--spec-draft-n-max 3", &[]);
    let reply =
        server.post("/v1/completions", r#"{"prompt": "a", "max_tokens": 50, "logit_bias": {"100": 100}}"#);
    let body: Json = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    let accepted = body["timings"]["draft_n_accepted"].as_u64().unwrap();
    assert!(accepted >= 30 && body["timings"]["draft_n"] == accepted, "{body}");
    let metrics = server.get("/metrics", "");
    for name in ["drafted_tokens", "accepted_draft_tokens"] {
        assert!(metrics.contains(&format!("\ngruffle_{name}_total {accepted}\n")), "{metrics}");
    }
    assert!(server.get("/slots", "").contains(r#""speculative":true"#));
}
