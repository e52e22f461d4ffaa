//! Chooses each tensor's format, and tells the user of anything that they did not ask for.

use std::collections::BTreeMap;

use gruffle_core::formats::SUPPORTED;

use super::encode::{Job, Source};
use super::error::{ConvertError, Result};
use super::mix::{Outline, fitting, layer_of, quantized_role};
use super::options::Options;

pub(super) fn plan(sources: Vec<Source>, options: &Options) -> Result<Vec<Job>> {
    let names = || sources.iter().map(|source| source.tensor.name.as_str());
    let outline = Outline {
        layers: names().filter_map(layer_of).max().map_or(0, |last| last + 1),
        tied: !names().any(|name| name == "output.weight"),
    };
    let (mut jobs, mut fallbacks, mut requantized) = (Vec::new(), BTreeMap::new(), 0);
    for source in sources {
        let (name, shape, stored) = (&source.tensor.name, &source.tensor.shape, source.tensor.kind);
        if !SUPPORTED.contains(&stored) {
            return Err(ConvertError::Unsupported(format!(
                "tensor {name} is in {stored}, which gruffle cannot read"
            )));
        }
        let preferred = match quantized_role(name, shape) {
            Some(_) if options.pure => options.mix.main_type(),
            _ => options.mix.preferred(name, shape, outline),
        };
        let kind = fitting(preferred, shape);
        if kind != preferred {
            *fallbacks.entry((preferred, kind, source.tensor.columns())).or_insert(0) += 1;
        }
        requantized += usize::from(kind != stored && stored.block_weights() > 1 && kind.block_weights() > 1);
        tracing::debug!("{:?} becomes {kind}", source.tensor);
        jobs.push(Job { source, kind });
    }
    for ((preferred, kind, columns), count) in fallbacks {
        let block = preferred.block_weights();
        tracing::warn!(
            "rows of {columns} do not divide into {preferred}'s blocks of {block}: using {kind} for {}",
            tensors(count)
        );
    }
    if requantized > 0 {
        tracing::warn!(
            "quantizing {} a second time: the model's original weights would give a better result",
            tensors(requantized)
        );
    }
    Ok(jobs)
}

fn tensors(count: usize) -> String {
    format!("{count} tensor{}", if count == 1 { "" } else { "s" })
}
