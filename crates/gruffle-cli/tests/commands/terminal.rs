//! Text from a model or its file, on a pseudo-terminal.

use rexpect::session::spawn_command;

use crate::Folder;

const COMMANDS: &str = "\x1b]0;title\x07\u{9b}2J";

#[test]
fn no_command_passes_control_characters_to_a_terminal() {
    let folder = Folder::new();
    folder.write("lark", format!("start: {}", serde_json::json!(COMMANDS)));
    folder.write("raise.jinja", format!("{{{{ raise_exception('{COMMANDS}') }}}}"));
    let screen = |line: &str| spawn_command(folder.command(line), Some(120_000)).unwrap().exp_eof().unwrap();
    let assert_inert = |line: &str| {
        // The terminal's reader turns each byte into a character.
        let shown = String::from_utf8(screen(line).chars().map(|byte| byte as u8).collect()).unwrap();
        assert!(shown.contains('J') && !shown.contains(['\x1b', '\x07', '\u{9b}']), "{line}: {shown:?}");
    };

    // The vocabulary spells the answer byte by byte, so the sequences are split across tokens.
    let answer = "run -m m.gguf -p a --grammar-file lark -q";
    assert_eq!(screen(answer).trim_end(), r"\u001b]0;title\u0007\u009b2J");
    assert_eq!(folder.stdout(answer), COMMANDS);
    assert_inert("run -m m.gguf -p a --chat-template-file raise.jinja");

    folder.edit_model(|metadata| drop(metadata.insert("general.name", COMMANDS)));
    assert_inert("bench -m m.gguf -p 2 -n 0 -r 1 -o csv");
    folder.edit_model(|metadata| drop(metadata.insert("general.architecture", COMMANDS)));
    for line in ["inspect -m m.gguf", "inspect -m m.gguf -o json", "run -m m.gguf -p a"] {
        assert_inert(line);
    }
}
