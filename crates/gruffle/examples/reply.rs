//! Loads a model and streams its reply: `cargo run --release --example reply`.

use std::io::{Write, stdout};

use gruffle::{Engine, Message, Model, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let mut engine = Engine::new(&model, Options::default())?;
    for update in engine.generate(Request::chat([Message::user("Why is the sky blue?")]))? {
        print!("{}", update?.text);
        stdout().flush()?;
    }
    println!();
    Ok(())
}
