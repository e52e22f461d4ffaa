//! `gruffle run`: answers one prompt, or chats.

mod answer;
mod chat;
mod shape;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};
use gruffle::{ChatTemplate, Engine, Error, Message, Model, Request};
use gruffle_server::Channels;
use tracing::info;

use crate::common::engine::EngineFlags;
use crate::common::input;
use crate::common::source::SourceFlags;
use shape::{Shape, ShapeFlags};

#[derive(clap::Args)]
pub struct Args {
    /// The prompt, in which \n, \t and \\ are escapes [default: piped input, or a chat on a terminal]
    #[arg(short, long, value_name = "TEXT")]
    prompt: Option<String>,
    /// A file that holds the prompt
    #[arg(short, long, value_name = "FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Instructions for the whole chat
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Continue raw text, as a model without a chat template does anyway
    #[arg(long, conflicts_with_all = ["system_prompt", "chat_template_file", "conversation"])]
    no_conversation: bool,
    /// Fail if there is no chat template
    #[arg(long)]
    conversation: bool,
    /// A Jinja template that replaces the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// Take backslashes in -p and -sys literally
    #[arg(long)]
    no_escape: bool,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    answer: ShapeFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: Args) -> Result<()> {
    // Whatever can be wrong without the model is found before it is downloaded or loaded.
    args.answer.sampling.settings()?;
    let template = args.chat_template_file.as_ref().map(ChatTemplate::open).transpose()?;
    let prompt = args.read_prompt()?;
    let model = Model::open(args.source.path()?)?;
    if prompt.as_deref() == Some("") && args.prompt.is_none() {
        info!("the input is empty, so there is nothing to answer");
        return Ok(());
    }
    let options = template.into_iter().fold(args.engine.options(), gruffle::Options::chat_template);
    let mut engine = Engine::new(&model, options)?;
    let shape = args.answer.shape(engine.tokenizer())?;

    let mut messages =
        Vec::from_iter(args.system_prompt.as_ref().map(|text| Message::system(args.literal(text))));
    let (request, channels) = match (args.uses_template(&engine, prompt.is_none())?, prompt) {
        (true, None) => return chat::run(&mut engine, messages, &shape),
        (true, Some(prompt)) => {
            messages.push(Message::user(prompt));
            (Request::chat(messages), Channels::of(&engine))
        }
        (false, prompt) => (Request::text(prompt.unwrap_or_default()), None),
    };
    // Outside a chat Ctrl-C ends the program, so nothing interrupts the answer.
    answer::print(&mut engine, shape(request), channels, &AtomicBool::new(false))?.report();
    Ok(())
}

impl Args {
    /// None on a terminal with no prompt.
    fn read_prompt(&self) -> Result<Option<String>> {
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(Some(self.literal(text))),
            (_, Some(path)) => input::read_text(path).map(Some),
            _ if io::stdin().is_terminal() => Ok(None),
            _ => input::read_stdin().map(Some),
        }
    }

    fn literal(&self, text: &str) -> String {
        if self.no_escape { text.to_owned() } else { unescape(text) }
    }

    fn uses_template(&self, engine: &Engine, interactive: bool) -> Result<bool> {
        match engine.chat_template() {
            _ if self.no_conversation => Ok(false),
            Ok(_) => Ok(true),
            Err(Error::NoChatTemplate)
                if !(interactive || self.conversation || self.system_prompt.is_some()) =>
            {
                info!("the model has no chat template, so it continues the text");
                Ok(false)
            }
            Err(error) => {
                bail!("{error}: give one with --chat-template-file, or continue raw text with -no-cnv")
            }
        }
    }
}

/// A backslash before any other character stays.
fn unescape(text: &str) -> String {
    let escapes = [("\\n", "\n"), ("\\r", "\r"), ("\\t", "\t"), ("\\'", "'"), ("\\\"", "\"")];
    let replace_all =
        |part: &str| escapes.iter().fold(part.to_owned(), |part, (from, to)| part.replace(from, to));
    text.split("\\\\").map(replace_all).collect::<Vec<_>>().join("\\")
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_read_from_the_left() {
        assert_eq!(super::unescape(r#"a\nb\\n\\\t\d\"\"#), "a\nb\\n\\\t\\d\"\\");
    }
}
