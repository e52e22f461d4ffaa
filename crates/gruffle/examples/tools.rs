//! A model that calls a tool and uses its result: `cargo run --release --example tools [MODEL.gguf]`.

use std::error::Error;
use std::io::{Write, stdout};

use gruffle::{Chat, Engine, Message, Model, Options, Part, Request, Sampling, Tool, ToolCall};
use serde_json::{Value, json};

/// A model can keep calling tools, so a loop needs a limit.
const MAX_TURNS: usize = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let model = match std::env::args_os().nth(1) {
        Some(path) => Model::open(path)?,
        None => Model::from_hub("HuggingFaceTB/SmolLM2-1.7B-Instruct")?,
    };
    let mut engine = Engine::new(&model, Options::default())?;

    let city =
        json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] });
    let weather = Tool::new("get_weather", "Gives the current weather in a city.", city).strict(true);
    let mut chat = Chat::new([Message::user("What is the weather in Oslo?")])
        .tools([weather])
        .parallel_tool_calls(false);

    for _ in 0..MAX_TURNS {
        let mut message = Message::assistant("");
        let mut results = Vec::new();
        for update in engine.generate(Request::chat(&chat).sampling(Sampling::greedy()).max_tokens(1000))? {
            let parts = update?.parts;
            for part in &parts {
                match part {
                    Part::Reasoning(text) => eprint!("{text}"),
                    Part::Text(text) => print!("{text}"),
                    Part::ToolCall(call) => {
                        let result = get_weather(call)?;
                        println!("[{}({}) = {result}]", call.name, call.arguments);
                        results.push(Message::tool(&call.id, result));
                    }
                }
            }
            stdout().flush()?;
            message.extend(parts);
        }
        if results.is_empty() {
            println!();
            return Ok(());
        }
        chat.messages.push(message);
        chat.messages.extend(results);
    }
    Err(format!("the model gave no answer in {MAX_TURNS} turns").into())
}

/// Stands in for a weather service. The tool is strict, so every call has its name and fits its schema.
fn get_weather(call: &ToolCall) -> serde_json::Result<String> {
    let arguments: Value = serde_json::from_str(&call.arguments)?;
    Ok(json!({ "city": arguments["city"], "celsius": -3, "sky": "snow" }).to_string())
}
