//! The fields that turn reasoning on or off, or set its effort or its budget. Every chat route takes every spelling.

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::body::Body;
use super::sampling;
use crate::error::{ApiError, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    reasoning_effort: Option<String>,
    reasoning: Reasoning,
    output_config: OutputConfig,
    thinking: Option<Thinking>,
    enable_thinking: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<String>,
    enabled: Option<bool>,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
}

#[derive(Deserialize)]
struct Thinking {
    r#type: String,
}

/// Limits on the tokens of reasoning, as Anthropic, vLLM, llama-server and OpenRouter spell them.
const BUDGETS: &[&str] = &[
    "thinking.budget_tokens",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "reasoning.max_tokens",
];

/// The most tokens of reasoning, if the request limits them.
pub fn budget(body: &Body) -> Result<Option<usize>> {
    let Some((path, given)) = BUDGETS.iter().find_map(|path| Some((path, body.get(path)?))) else {
        return Ok(None);
    };
    let count = given.as_i64().ok_or_else(|| ApiError::invalid(format!("{path} must be an integer")))?;
    sampling::limit(path, Some(count))
}

/// Returns the template's variables `enable_thinking` and `reasoning_effort`, where the request sets them.
pub fn variables(body: &Body) -> Result<Map<String, Json>> {
    body.refuse(&[("reasoning.mode", json!("standard"))])?;
    body.refuse_unless("reasoning_format", |format| format == "auto" || format == "deepseek")?;

    let fields: Fields = body.read()?;
    let effort = fields.reasoning_effort.or(fields.reasoning.effort);
    let switches = [
        (budget(body)? == Some(0)).then_some(false),
        fields.thinking.map(|thinking| thinking.r#type != "disabled"),
        fields.enable_thinking,
        fields.reasoning.enabled,
        effort.as_ref().map(|effort| effort != "none"),
    ];
    let mut variables = Map::new();
    if let Some(is_on) = switches.into_iter().flatten().next() {
        variables.insert("enable_thinking".into(), is_on.into());
    }
    // Anthropic's effort says nothing of whether the model reasons, so it sets no switch.
    if let Some(effort) = effort.or(fields.output_config.effort) {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    Ok(variables)
}
