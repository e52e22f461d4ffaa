//! The fields that turn reasoning on or off, or set its effort. Every chat route takes every spelling.

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::body::Body;
use crate::error::Result;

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

/// Hard limits on the tokens of reasoning, as vLLM, llama-server and OpenRouter spell them.
const BUDGETS: &[&str] = &[
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "reasoning.max_tokens",
];

/// Returns the template's variables `enable_thinking` and `reasoning_effort`, where the request sets them.
pub fn variables(body: &Body) -> Result<Map<String, Json>> {
    body.refuse(&[("reasoning.mode", json!("standard"))])?;
    body.refuse_unless("reasoning_format", |format| format == "auto" || format == "deepseek")?;
    BUDGETS.iter().try_for_each(|path| body.refuse_unless(path, |budget| budget == 0 || budget == -1))?;
    let has_no_budget = BUDGETS.iter().any(|path| body.get(path).is_some_and(|budget| budget == 0));

    let fields: Fields = body.read()?;
    let effort = fields.reasoning_effort.or(fields.reasoning.effort);
    let switches = [
        has_no_budget.then_some(false),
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
