//! The chat on a terminal.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use gruffle::{Engine, Error, Message};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tracing::{debug, error, info};

use super::answer;
use super::shape::Shape;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

const HELP: &str = "Ctrl-C stops an answer, /clear starts a new chat, Ctrl-D or /exit leaves.";

/// `messages` holds the system prompt, if there is one.
pub fn run(engine: &mut Engine, mut messages: Vec<Message>, shape: &Shape) -> Result<()> {
    // The editor draws on the terminal itself, so that a redirected stdout holds the answers alone.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")?;
    let opening = messages.len();
    info!("{HELP}");
    loop {
        let line = match editor.readline("\n> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => "/help".into(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read the terminal"),
        };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => return Ok(()),
            "/clear" => messages.truncate(opening),
            "/help" | "/?" => info!("{HELP}"),
            _ => take_turn(engine, &mut messages, line, shape)?,
        }
    }
}

/// A turn that fails, or is stopped before any of its answer, leaves the chat as it was.
fn take_turn(engine: &mut Engine, messages: &mut Vec<Message>, line: String, shape: &Shape) -> Result<()> {
    messages.push(Message::user(line));
    INTERRUPTED.store(false, Ordering::Relaxed);
    match answer::print(engine, shape.chat(messages.clone()), shape, &INTERRUPTED) {
        Ok(answer) if answer.finish.is_some() || !answer.message.content.is_empty() => {
            answer.timing().inspect(|timing| debug!("{timing}"));
            messages.push(answer.message);
            return Ok(());
        }
        Ok(_) => {}
        Err(error) => match error.downcast_ref() {
            Some(Error::ContextOverflow { .. }) => error!("{error}; /clear starts a new chat"),
            Some(Error::Chat(_) | Error::Tokenizer(_)) => error!("{error}"),
            _ => return Err(error),
        },
    }
    messages.pop();
    Ok(())
}
