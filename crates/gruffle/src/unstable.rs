//! What the `gruffle` program and the tests need beyond the documented API. Any release may change all of it.

use gruffle_core::{Backend, ExpertHits, Program, Tensor};
pub use gruffle_import::catalog::Removal;
pub use gruffle_import::convert::AtomicFile;

use crate::engine::Engine;
use crate::error::Result;
use crate::model::Model;
use crate::options::Options;
pub use crate::placement::{Bytes, open_backend};

/// Loads a model on a back end that stands in for the CPU, such as a test's.
pub fn engine_with_backend(model: &Model, options: Options, backend: &dyn Backend) -> Result<Engine> {
    Engine::with_backend(model, options, backend)
}

/// Computes the first `depth` tokens of each open request and waits for the device, so that a benchmark can start
/// its clock at that depth.
///
/// # Panics
/// If a prompt is no longer than `depth`.
pub fn prefill(engine: &mut Engine, depth: usize) -> Result<()> {
    engine.prefill(depth)
}

/// How the engine's cache of experts has served all steps so far, if it has one.
pub fn expert_hits(engine: &Engine) -> Option<ExpertHits> {
    engine.expert_hits()
}

/// Sets whether the GPU fuses ops, which it does by default.
pub fn with_fusion(options: Options, fusion: bool) -> Options {
    Options { fusion, ..options }
}

/// Caps the tokens of a step, whether they are given or are the device's default.
pub fn with_step_cap(options: Options, step_cap: usize) -> Options {
    Options { step_cap, ..options }
}

/// Leaves at least so many bytes free on each GPU, in place of the usual margin.
pub fn with_gpu_margin(mut options: Options, bytes: usize) -> Options {
    options.overrides.gpu_margin = Some(bytes);
    options
}

/// Raises the least default context, for which the memory plan gives way.
pub fn with_least_context(mut options: Options, tokens: usize) -> Options {
    options.overrides.least_context = tokens;
    options
}

/// Makes every draft as long as it may be, and keeps so many tokens a round on average, the verified one included.
/// The text is then not the model's, so this serves only to time speculation.
pub fn with_set_acceptance(options: Options, tokens_per_round: f64) -> Options {
    Options { set_acceptance: Some(tokens_per_round), ..options }
}

/// A model with random weights, named by shape and type as in `llama3-8b:q4_k_m`.
pub fn synthetic_model(name: &str) -> Result<Model> {
    Model::synthetic(name)
}

/// Plans to delete models of the catalog from gruffle's caches.
pub fn removal(names: &[String], keeps_checkpoints: bool) -> Result<Removal> {
    Ok(Removal::new(&gruffle_import::catalog::Catalog::scan(&[])?, names, keeps_checkpoints)?)
}

/// The tensors of a model's file.
pub fn tensors(model: &Model) -> &[Tensor] {
    model.tensors()
}

/// A model's ops and weights, for its trained context.
pub fn program(model: &Model) -> &Program {
    model.program()
}
