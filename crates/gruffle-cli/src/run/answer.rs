//! Streams one answer to stdout.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gruffle::{Engine, Error, Finish, FinishReason, Request};
use gruffle_server::Channels;
use tracing::{Level, info, warn};

use crate::common::terminal;

#[derive(Default)]
pub struct Answer {
    /// What a chat keeps of it.
    pub text: String,
    /// None if the answer was interrupted.
    pub finish: Option<Finish>,
    until_first_token: Option<Duration>,
    until_last_token: Duration,
}

pub fn print(
    engine: &mut Engine,
    request: Request,
    mut channels: Option<Channels>,
    stop: &AtomicBool,
) -> Result<Answer> {
    let start = Instant::now();
    let request = channels.iter().fold(request, |request, channels| channels.prepare(request));
    let id = engine.submit(request).map_err(advise)?;
    let (mut answer, mut out) = (Answer::default(), terminal::stdout());
    // Stepping, unlike a `Reply`, also returns between the chunks of a long prompt.
    while !engine.is_idle() && !stop.load(Ordering::Relaxed) {
        for update in engine.step()? {
            answer.until_last_token = start.elapsed();
            answer.until_first_token.get_or_insert(answer.until_last_token);
            let text = match &mut channels {
                Some(channels) => channels.push(&update.text, update.finish.is_some()),
                None => update.text,
            };
            out.write_all(text.as_bytes())?;
            out.flush()?;
            answer.text += &text;
            answer.finish = update.finish;
        }
    }
    engine.cancel(id);
    end_line(&answer.text)?;
    answer.text = channels.map_or(answer.text, Channels::into_answer);
    let reason = answer.finish.map(|finish| finish.reason);
    ensure!(reason != Some(FinishReason::DeadEnd), "the schema or grammar takes too much work to go on");
    if reason == Some(FinishReason::ContextFull) {
        warn!(
            "the answer was cut off, since the context of {} tokens is full: raise it with -c",
            engine.context()
        );
    }
    Ok(answer)
}

fn advise(error: Error) -> anyhow::Error {
    let sentence = format!("{error}: raise it with -c");
    match error {
        Error::ContextOverflow { .. } => anyhow::Error::new(error).context(sentence),
        _ => error.into(),
    }
}

/// A pipe gets the generated text alone, but the log must not start in the middle of its last line.
fn end_line(text: &str) -> io::Result<()> {
    if io::stdout().is_terminal() {
        writeln!(io::stdout())?;
    } else if !text.ends_with('\n') && tracing::enabled!(Level::INFO) {
        writeln!(io::stderr())?;
    }
    Ok(())
}

impl Answer {
    pub fn report(&self) {
        if let Some(timing) = self.timing() {
            info!("{timing}");
        }
    }

    pub fn timing(&self) -> Option<String> {
        let (finish, prompt_time) = (self.finish?, self.until_first_token?);
        let rate = |tokens: usize, time: Duration| match tokens {
            0 => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        let Finish { prompt_tokens, reused_tokens, generated_tokens, .. } = finish;
        let reused = if reused_tokens > 0 { format!(" ({reused_tokens} cached)") } else { String::new() };
        // The first token comes out of the prompt's last step.
        Some(format!(
            "prompt: {prompt_tokens} tokens{reused}{}; answer: {generated_tokens} tokens{}",
            rate(prompt_tokens - reused_tokens, prompt_time),
            rate(generated_tokens.saturating_sub(1), self.until_last_token - prompt_time),
        ))
    }
}
