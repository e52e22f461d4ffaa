//! Answers several questions at once: `cargo run --release --example batch [MODEL.gguf]`.
//!
//! Each step reads the weights once for all sequences, so this takes little longer than one answer.

use std::collections::HashMap;

use gruffle::{Engine, Message, Model, Options, Request, Sampling};

const QUESTIONS: [&str; 3] = ["What is the capital of France?", "Name three fruits.", "What do bees make?"];

fn main() -> gruffle::Result<()> {
    let model = match std::env::args_os().nth(1) {
        Some(path) => Model::open(path)?,
        None => Model::from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")?,
    };
    let mut engine = Engine::new(&model, Options::default().sequences(QUESTIONS.len()).context(512))?;

    let mut transcripts = HashMap::new();
    for question in QUESTIONS {
        let request = Request::chat([Message::user(question)]).sampling(Sampling::greedy()).max_tokens(60);
        transcripts.insert(engine.submit(request)?, format!("> {question}\n"));
    }
    while !engine.is_idle() {
        for update in engine.step()? {
            let transcript = transcripts.entry(update.request).or_default();
            transcript.push_str(&update.text);
            if let Some(finish) = update.finish {
                println!("{transcript}\n({} tokens, {:?})\n", finish.generated_tokens, finish.reason);
            }
        }
    }
    Ok(())
}
