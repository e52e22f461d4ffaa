//! llama.cpp's `-ot`, as far as it keeps experts in host memory.
//!
//! The memory plan moves whole layers of experts, the first ones first. So the rules decide how many bytes of
//! experts leave the GPUs, and not which.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gruffle_gguf::Tensor;
use regex_automata::meta::Regex;

/// Where the tensors go in whose names a regular expression is found.
#[derive(Clone)]
pub struct TensorRule {
    pattern: Regex,
    to_host: bool,
}

impl TensorRule {
    pub fn parse(text: &str) -> Result<Self> {
        let (pattern, buffer) = text.rsplit_once('=').context("it must be like exps=CPU")?;
        let pattern =
            Regex::new(pattern).ok().context("the pattern is not a regular expression that gruffle reads")?;
        let buffer = buffer.trim().to_uppercase();
        let to_host = buffer.starts_with("CPU") || buffer.ends_with("_HOST");
        if !to_host {
            buffer
                .parse::<gruffle::Device>()
                .ok()
                .context("the buffer must be CPU, or a GPU such as CUDA0")?;
        }
        Ok(Self { pattern, to_host })
    }
}

/// How many of the first layers have as many bytes of experts as the rules send to the host. The first rule that
/// matches a tensor counts.
pub fn expert_layers(rules: &[TensorRule], tensors: &[Tensor]) -> gruffle::Result<usize> {
    let goes_to_host = |tensor: &&Tensor| {
        rules.iter().find(|rule| rule.pattern.is_match(tensor.name.as_str())).is_some_and(|rule| rule.to_host)
    };
    let is_expert = |tensor: &&Tensor| tensor.name.contains("_exps.");
    let mut layers = BTreeMap::<usize, usize>::new();
    for tensor in tensors.iter().filter(is_expert) {
        *layers.entry(layer_of(tensor).unwrap_or(0)).or_default() += tensor.data.len();
    }
    // The plan itself moves the embeddings when room is short, and what lies beside the experts is small.
    let may_stay = |tensor: &&Tensor| {
        let has_experts = layer_of(tensor).is_some_and(|layer| layers.contains_key(&layer));
        tensor.name.contains("token_embd") || has_experts && tensor.name.contains(".ffn_")
    };
    if let Some(Tensor { name, .. }) = tensors.iter().filter(goes_to_host).find(|tensor| !may_stay(tensor)) {
        return Err(gruffle::Error::Unsupported(format!(
            "-ot (--override-tensor) can keep only experts in host memory, and it matches {name}: use -ngl"
        )));
    }
    let mut left: usize = tensors.iter().filter(goes_to_host).filter(is_expert).map(|it| it.data.len()).sum();
    let mut count = 0;
    for (layer, bytes) in layers {
        if left > 0 {
            count = layer + 1;
            left = left.saturating_sub(bytes);
        }
    }
    Ok(count)
}

fn layer_of(tensor: &Tensor) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use gruffle_gguf::TensorType;

    use super::*;

    fn layers(rules: &str) -> gruffle::Result<usize> {
        let names = ["attn_q", "ffn_norm", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
        let names = (0..12).flat_map(|layer| names.map(|name| format!("blk.{layer}.{name}.weight")));
        let tensor = |name: String| Tensor::new(name, &[1], TensorType::F32, vec![0; 4]);
        let tensors = Vec::from_iter(names.chain(["token_embd.weight".into()]).map(tensor));
        expert_layers(
            &Vec::from_iter(rules.split(',').map(|rule| TensorRule::parse(rule).unwrap())),
            &tensors,
        )
    }

    #[test]
    fn the_patterns_of_model_cards_free_as_much_of_the_gpu_as_they_say() {
        for (rules, expected) in [
            (".ffn_.*_exps.=CPU", 12),
            ("exps=CPU,token_embd=CPU", 12),
            (".ffn_(up|down)_exps.=CPU", 8),
            (r"\.(7|8|9|[0-9][0-9])\.ffn_(gate|up|down)_exps.=CPU", 5),
            (r"blk\.[0-2]\.=CUDA0,ffn=CPU", 9),
            (r"blk\.0\.ffn_up=CPU", 1),
            (r"\b(?i:BLK)\.1\b.*exps=CPU", 1),
            ("absent=CPU", 0),
        ] {
            assert_eq!(layers(rules).unwrap(), expected, "{rules}");
        }
        assert!(layers("attn=CPU").unwrap_err().to_string().contains("matches blk.0.attn_q.weight"));
    }
}
