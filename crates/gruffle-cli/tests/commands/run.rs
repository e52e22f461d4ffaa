use std::fs::File;
use std::process::{Command, Stdio};

use crate::{Folder, text};

const GREEDY: &str = "run -m m.gguf --temp 0 -n 8 --ignore-eos";

#[test]
fn a_prompt_reads_the_same_from_a_flag_a_file_and_a_pipe() {
    let folder = Folder::new();
    let expected = folder.stdout(&format!(r"{GREEDY} -p a\nb"));
    folder.write("prompt", "\u{FEFF}a\r\nb\r\n");
    assert_eq!(folder.stdout(&format!("{GREEDY} -f prompt")), expected);
    assert_cmd::Command::from_std(folder.command(GREEDY))
        .write_stdin("a\nb\n")
        .assert()
        .stdout(expected.clone());
    assert_ne!(folder.stdout(&format!("{GREEDY} -p other")), expected);
}

/// A command whose template gives its messages back in an error.
fn showing(folder: &Folder, flags: &str) -> Command {
    let template = "{% set all = messages | map(attribute='content') | join('|') %}\
        {% if 'SHOW' in all %}{{ raise_exception('<' ~ all ~ '>') }}{% endif %}x";
    folder.write("show.jinja", template);
    folder.command(&format!("{GREEDY} --chat-template-file show.jinja {flags}"))
}

fn shown(command: &mut Command) -> String {
    let log = text(command.output().unwrap().stderr);
    log[log.find("<SHOW").expect(&log) + 1..log.rfind('>').unwrap()].into()
}

/// The messages that a command hands to the template.
fn messages(folder: &Folder, flags: &str, stdin: impl Into<Stdio>) -> String {
    shown(showing(folder, flags).stdin(stdin))
}

#[test]
fn a_pipe_a_file_and_a_flag_all_reach_the_model() {
    let folder = Folder::new();
    folder.write("piped", "SHOW\n");
    folder.write("file", "file\n");
    for (flags, expected) in [
        ("-p flag", "SHOW\n\nflag"),
        ("-f file", "SHOW\n\nfile"),
        ("-p flag -f file", "SHOW\n\nfile\n\nflag"),
        ("-p flag -f -", "SHOW\n\nflag"),
    ] {
        assert_eq!(messages(&folder, flags, File::open(folder.path("piped")).unwrap()), expected);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_slow_pipeline_is_awaited_and_a_pipe_that_the_caller_left_open_is_not() {
    use std::os::unix::process::CommandExt;

    let folder = Folder::new();
    let mut slow = Command::new("sh");
    let mut slow = slow.args(["-c", "sleep 7; echo SHOW"]).stdout(Stdio::piped()).spawn().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let folder = Folder::new();
            let run = showing(&folder, "-p SHOW");
            // A shell holds the pipe, since the other tests' children share this process's descriptors until they exec.
            let script = r#"mkfifo open && exec 3<>open 4>open 3<&- && (exec "$@" <open 4>&-); :"#;
            let mut caller = Command::new("sh");
            // In this process's group, any process with hidden descriptors would count as a writer.
            caller
                .process_group(0)
                .current_dir(&folder.0)
                .args(["-c", script, "sh"])
                .arg(run.get_program())
                .args(run.get_args());
            caller.envs(run.get_envs().map(|(name, value)| (name, value.unwrap())));
            assert_eq!(shown(&mut caller), "SHOW");
        });
        assert_eq!(messages(&folder, "-p flag", slow.stdout.take().unwrap()), "SHOW\n\nflag");
    });
    slow.wait().unwrap();
}

#[test]
fn a_chat_keeps_its_backslashes_unless_asked() {
    let folder = Folder::new();
    for (flags, expected) in
        [("", r"SHOW\n|C:\table"), ("-e", "SHOW\n|C:\table"), ("-e --no-escape", r"SHOW\n|C:\table")]
    {
        assert_eq!(messages(&folder, &format!(r"-sys SHOW\n -p C:\table {flags}"), Stdio::null()), expected);
    }
}

#[test]
fn sampling_comes_from_the_flags_and_then_from_the_file() {
    let folder = Folder::new();
    let run = |flags| folder.output(&format!("run -m m.gguf -p a -n 30 --ignore-eos -s 1 {flags}"));
    let (greedy, usual) = (run("--top-k 1").stdout, run("").stdout);
    assert_ne!(greedy, usual);
    folder.edit_model(|metadata| {
        metadata.insert("general.sampling.top_k", 1);
        metadata.insert("general.sampling.mirostat", 2);
    });
    let output = run("");
    assert_eq!([output.stdout, run("--top-k 40").stdout], [greedy, usual]);
    assert!(
        text(output.stderr).contains("warning: the model's general.sampling.mirostat of 2 is not applied")
    );
}

#[test]
fn a_template_wraps_the_prompt_and_the_system_prompt() {
    let folder = Folder::new();
    let chat = folder.output(&format!("{GREEDY} --chat-template-file chat.jinja -sys a -p b"));
    assert_eq!(text(chat.stdout), folder.stdout(&format!("{GREEDY} -no-cnv -p system:a;user:b;")));
    assert!(text(chat.stderr).contains("prompt: 20 tokens"));
}

#[test]
fn a_schema_or_a_grammar_decides_the_answer() {
    let folder = Folder::new();
    folder.write("schema", "\u{FEFF}{\r\n\"const\": \"é\"}\r\n");
    folder.write("lark", "\u{FEFF}start: word\r\nword: \"yes\"\r\n");
    folder.write("gbnf", "\u{FEFF}root ::= word\r\nword ::= \"no\"\r\n");
    for (flags, answer) in [
        ("--grammar-file gbnf", "no"),
        (r#"-j {"const":7}"#, "7"),
        ("-jf schema", "\"é\""),
        ("--grammar-file lark", "yes"),
    ] {
        assert_eq!(folder.stdout(&format!("run -m m.gguf -p a {flags}")), answer);
    }
    folder.refuses("run -m m.gguf -p a -j {", 1, "the schema is not JSON");
}

#[test]
fn a_system_prompt_reaches_a_template_that_has_no_such_role() {
    let folder = Folder::new();
    folder.write("users.jinja", "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}");
    let run = |flags: &str| folder.stdout(&format!("{GREEDY} -e --chat-template-file users.jinja {flags}"));
    assert_eq!(run("-sys Rhyme. -p a"), run(r"-p Rhyme.\n\na"));
    assert_ne!(run("-sys Rhyme. -p a"), run("-p a"));
}

#[test]
fn only_a_seed_repeats_an_answer() {
    let folder = Folder::new();
    let answer = |seed| folder.stdout(&format!("run -m m.gguf -p a -n 30 --ignore-eos -s {seed}"));
    assert_eq!(answer(7), answer(7));
    assert_ne!(answer(-1), answer(-1));
}

#[test]
fn an_answer_that_the_context_cuts_off_says_so() {
    let log = text(Folder::new().output(&format!("{GREEDY} -q -p a -c 8")).stderr);
    assert!(log.contains("warning: the answer was cut off, since the context of 8 tokens is full"), "{log}");
}

#[test]
fn the_end_of_input_ends_the_program_quietly() {
    assert_eq!(Folder::new().stdout(GREEDY), "");
}

#[test]
fn bad_prompts_and_files_are_named() {
    let folder = Folder::new();
    folder.write("binary", b"\xFF\x00\xC3");
    folder.write("broken.jinja", "{{ messages");
    for (flags, cause) in [
        ("-p abcdef -c 5", "the prompt has 10 tokens, but the context holds 5: raise it with -c"),
        ("-f absent", "cannot read absent"),
        ("-f binary", "not UTF-8"),
        ("-p a -sys b", "no chat template: give one with --chat-template-file"),
        ("-p a --chat-template-file broken.jinja", "the chat template is invalid"),
        ("-p a --top-p 2", "top-p must be from 0 to 1"),
        ("-p a -m absent.gguf", "absent.gguf"),
    ] {
        folder.refuses(&format!("{GREEDY} {flags}"), 1, cause);
    }
}
