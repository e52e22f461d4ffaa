//! Streams one answer to stdout.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gruffle::{Engine, Error, Finish, FinishReason, Message, Part, Request};
use tracing::{Level, info, warn};

use super::shape::Shape;
use crate::common::terminal;

pub struct Answer {
    /// What a chat keeps of the answer.
    pub message: Message,
    /// None if the answer was interrupted.
    pub finish: Option<Finish>,
    until_first_token: Option<Duration>,
    until_last_token: Duration,
}

pub fn print(engine: &mut Engine, request: Request, shape: &Shape, stop: &AtomicBool) -> Result<Answer> {
    let start = Instant::now();
    let id = engine.submit(request).map_err(advise)?;
    let message = Message::assistant("");
    let mut answer =
        Answer { message, finish: None, until_first_token: None, until_last_token: Duration::ZERO };
    let mut out = terminal::stdout();
    let mut ends_line = false;
    // Stepping, unlike a `Reply`, also returns between the chunks of a long prompt.
    while !engine.is_idle() && !stop.load(Ordering::Relaxed) {
        for update in engine.step()? {
            answer.until_last_token = start.elapsed();
            answer.until_first_token.get_or_insert(answer.until_last_token);
            let answer_parts = update.parts.iter().filter(|part| matches!(part, Part::Text(_)));
            let text =
                if shape.hides_reasoning() { answer_parts.map(Part::text).collect() } else { update.text };
            out.write_all(text.as_bytes())?;
            out.flush()?;
            if !text.is_empty() {
                ends_line = text.ends_with('\n');
            }
            answer.message.extend(update.parts);
            answer.finish = update.finish;
        }
    }
    engine.cancel(id);
    end_line(ends_line)?;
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
fn end_line(is_ended: bool) -> io::Result<()> {
    if io::stdout().is_terminal() {
        writeln!(io::stdout())?;
    } else if !is_ended && tracing::enabled!(Level::INFO) {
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
        let finish = self.finish?;
        let prompt_time = self.until_first_token?;
        let rate = |tokens: usize, time: Duration| match tokens {
            0 => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        let Finish {
            prompt_tokens, reused_tokens, generated_tokens, drafted_tokens, accepted_tokens, ..
        } = finish;
        let drafts = match drafted_tokens {
            0 => String::new(),
            _ => format!(", {accepted_tokens} of {drafted_tokens} drafts accepted"),
        };
        let reused = if reused_tokens > 0 { format!(" ({reused_tokens} cached)") } else { String::new() };
        // The first token comes out of the prompt's last step.
        Some(format!(
            "prompt: {prompt_tokens} tokens{reused}{}; answer: {generated_tokens} tokens{}{drafts}",
            rate(prompt_tokens - reused_tokens, prompt_time),
            rate(generated_tokens.saturating_sub(1), self.until_last_token - prompt_time),
        ))
    }
}
