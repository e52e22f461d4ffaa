//! llama.cpp's way of writing flags, which clap does not know: long flags with one dash, values that start
//! with a dash, and a later flag overriding an earlier one.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, Command, Parser};

use super::llama_flags::{self, LlamaFlag};

/// Each single-dash flag, with the long flag that it stands for.
const SINGLE_DASH: &[(&str, &str)] = &[
    ("-cmoe", "cpu-moe"),
    ("-cnv", "conversation"),
    ("-ctk", "cache-type-k"),
    ("-ctv", "cache-type-v"),
    ("-dev", "device"),
    ("-hf", "hf-repo"),
    ("-hfr", "hf-repo"),
    ("-jf", "json-schema-file"),
    ("-ncmoe", "n-cpu-moe"),
    ("-ngl", "gpu-layers"),
    ("-no-cnv", "no-conversation"),
    ("-np", "sequences"),
    ("-npl", "parallel"),
    ("-sys", "system-prompt"),
    ("-ts", "tensor-split"),
    ("-ub", "ubatch-size"),
];

/// Parses the program's arguments, or exits with 2. Also returns the flags that were given to no effect.
pub fn parse<T: Parser>() -> (T, Vec<String>) {
    try_parse(std::env::args_os()).unwrap_or_else(|error| shorten(error).exit())
}

fn try_parse<T: Parser>(words: impl IntoIterator<Item = OsString>) -> Result<(T, Vec<String>), clap::Error> {
    let command = adapt(T::command());
    let mut ignored = Vec::new();
    let words = respell(&command, words, &mut ignored)?;
    Ok((T::from_arg_matches(&command.try_get_matches_from(words)?)?, ignored))
}

/// Puts clap's complaint and its tip on one line, and drops the usage that follows them.
fn shorten(error: clap::Error) -> clap::Error {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return error;
    }
    let text = error.to_string();
    let mut paragraphs = text.trim_start_matches("error: ").split("\n\n").map(str::trim);
    let complaint = paragraphs.next().into_iter();
    let tips = paragraphs.flat_map(str::lines).filter_map(|line| line.trim().strip_prefix("tip: "));
    let parts =
        complaint.chain(tips.take(1)).map(|part| part.lines().map(str::trim).collect::<Vec<_>>().join(" "));
    usage_error(parts.collect::<Vec<_>>().join("; "))
}

fn usage_error(sentence: String) -> clap::Error {
    clap::Error::raw(ErrorKind::UnknownArgument, sentence + "\n")
}

/// Lets later flags override earlier ones and values start with a dash, and lists single-dash spellings in the help.
pub fn adapt(command: Command) -> Command {
    let adapt_flag = |mut flag: Arg| {
        if let Some((spelling, _)) = SINGLE_DASH.iter().find(|(_, long)| flag.get_long() == Some(long)) {
            let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
            flag = flag.help(format!("({spelling}) {help}"));
        }
        if needs_value(&flag) { flag.allow_hyphen_values(true) } else { flag }
    };
    command.args_override_self(true).mut_args(adapt_flag).mut_subcommands(adapt)
}

fn needs_value(flag: &Arg) -> bool {
    let optional = flag.get_num_args().is_some_and(|count| count.min_values() == 0);
    !flag.is_positional() && flag.get_action().takes_values() && !optional
}

/// Rewrites single-dash long flags, moves those without effect to `ignored`, and leaves values alone.
fn respell(
    mut command: &Command,
    words: impl IntoIterator<Item = OsString>,
    ignored: &mut Vec<String>,
) -> Result<Vec<OsString>, clap::Error> {
    let mut words = words.into_iter().peekable();
    let mut result = Vec::from_iter(words.next());
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        if text == "--" {
            result.push(word);
            break;
        }
        command = command.find_subcommand(text).unwrap_or(command);
        let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        match llama_flags::find(name).filter(|_| find(command, name).is_none()) {
            Some(LlamaFlag::Unsupported(feature)) => {
                return Err(usage_error(format!("{name} asks for {feature}, which is not supported")));
            }
            Some(LlamaFlag::Ignored(is_value)) => {
                ignored.push(name.into());
                words.next_if(|next| value.is_empty() && next.to_str().is_some_and(is_value));
            }
            None => {
                let respelled = long_form(command, name)?.map(|long| long + value);
                let takes_next = find(command, respelled.as_deref().unwrap_or(text)).is_some_and(needs_value);
                result.push(respelled.map_or(word, OsString::from));
                result.extend(takes_next.then(|| words.next()).flatten());
            }
        }
    }
    result.extend(words);
    Ok(result)
}

/// Finds the long flag for a single-dash one. An unknown one is an error, since clap would read `-mg` as `-m g`.
fn long_form(command: &Command, name: &str) -> Result<Option<String>, clap::Error> {
    if !matches!(name.as_bytes(), [b'-', a, b, ..] if a.is_ascii_alphabetic() && b.is_ascii_alphabetic()) {
        return Ok(None);
    }
    let long =
        SINGLE_DASH.iter().find(|(spelling, _)| *spelling == name).map(|(_, long)| format!("--{long}"));
    match long.filter(|long| find(command, long).is_some()) {
        None => Err(usage_error(format!("`{}` has no flag {name}: see --help", command.get_name()))),
        found => Ok(found),
    }
}

fn find<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| match word.strip_prefix("--") {
        Some(long) => {
            flag.get_long() == Some(long) || flag.get_all_aliases().is_some_and(|all| all.contains(&long))
        }
        None => flag.get_short().is_some_and(|short| word == format!("-{short}")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, Parser)]
    struct Flags {
        #[arg(short)]
        prompt: Option<String>,
        #[arg(long)]
        gpu_layers: Option<i32>,
        #[arg(long)]
        no_conversation: bool,
    }

    fn parse(line: &str) -> Result<Flags, clap::Error> {
        try_parse(line.split(' ').map(OsString::from)).map(|(flags, _)| flags)
    }

    #[test]
    fn a_flag_without_effect_takes_its_value_along() {
        let words = "x -fa on --jinja -fa -p on --threads-batch=3 -tb 4".split(' ').map(OsString::from);
        let (flags, ignored) = try_parse::<Flags>(words).unwrap();
        assert_eq!(flags, Flags { prompt: Some("on".into()), ..Flags::default() });
        assert_eq!(ignored, ["-fa", "--jinja", "-fa", "--threads-batch", "-tb"]);
    }

    #[test]
    fn single_dash_flags_stand_for_long_ones_and_the_last_wins() {
        let expected = Flags { gpu_layers: Some(-1), no_conversation: true, ..Flags::default() };
        assert_eq!(parse("x -ngl=7 -no-cnv -ngl -1").unwrap(), expected);
    }

    #[test]
    fn a_value_that_looks_like_a_flag_stays_as_it_is() {
        assert_eq!(parse("x -p -ngl").unwrap(), Flags { prompt: Some("-ngl".into()), ..Flags::default() });
    }

    #[test]
    fn an_unknown_flag_is_not_read_as_a_short_one_with_a_value() {
        for flag in ["-pg", "-hf"] {
            let error = parse(&format!("x {flag}")).unwrap_err();
            assert!(error.to_string().contains(flag) && error.exit_code() == 2, "{error}");
        }
    }
}
