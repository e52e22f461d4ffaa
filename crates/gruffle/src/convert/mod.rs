//! Makes GGUF files: from a safetensors folder as transformers saves it, or from another GGUF file.
//!
//! ```no_run
//! use gruffle::convert::{Mix, convert};
//!
//! convert("SmolLM2-135M-Instruct", "smol.gguf", Mix::Q4_K_M, |done, total| eprintln!("{done} of {total}"))?;
//! # Ok::<(), gruffle::convert::ConvertError>(())
//! ```

mod encode;
mod error;
mod import;
mod mix;
mod output;
mod plan;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gruffle_gguf::{Gguf, Metadata, Writer};

use self::encode::{Job, Source};
pub use self::error::ConvertError;
use self::error::Result;
#[doc(hidden)]
pub use self::import::check_config;
pub(crate) use self::import::{TEMPLATE_FOLDER, is_current};
pub use self::mix::Mix;
#[doc(hidden)]
pub use self::mix::Outline;
pub(crate) use self::mix::layer_of;
#[doc(hidden)]
pub use self::output::Output;

/// The revision of the block formats' layout, as GGUF numbers it.
const QUANTIZATION_VERSION: u32 = 2;

/// How to [`convert`]. A bare [`Mix`] stands for the defaults.
#[derive(Clone, Debug)]
pub struct Options {
    mix: Mix,
    pure: bool,
    overwrite: bool,
    name: Option<String>,
    cancelled: Arc<AtomicBool>,
}

impl Options {
    /// Converts to `mix`, and refuses to replace a file.
    pub fn new(mix: Mix) -> Self {
        Self { mix, pure: false, overwrite: false, name: None, cancelled: Arc::default() }
    }

    /// Whether every matrix takes the mix's main type, with no more bits for the sensitive ones.
    #[must_use]
    pub fn pure(self, pure: bool) -> Self {
        Self { pure, ..self }
    }

    /// Whether to replace the output if it exists.
    #[must_use]
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// The model's name in the metadata. By default a file keeps its own, and a folder gives its.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// A flag that any thread may set to end the conversion with [`ConvertError::Cancelled`].
    #[must_use]
    pub fn cancel_flag(self, cancelled: Arc<AtomicBool>) -> Self {
        Self { cancelled, ..self }
    }
}

impl From<Mix> for Options {
    fn from(mix: Mix) -> Self {
        Self::new(mix)
    }
}

/// Writes the model in `source`, a GGUF file or a safetensors folder, to the GGUF file `output`.
///
/// The output appears whole or not at all. The work runs on rayon's threads, a few megabytes at a time;
/// after each piece, `progress` gets the bytes of tensor data written so far and their total.
pub fn convert(
    source: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: impl Into<Options>,
    progress: impl FnMut(u64, u64),
) -> Result<()> {
    let options = options.into();
    let (metadata, sources) = read(source.as_ref())?;
    let output = Output::create(output.as_ref(), options.overwrite)?;
    write(metadata, &plan::plan(sources, &options)?, output, &options, progress)
}

/// Writes the tensors of `earlier`, an import of `folder` by an earlier version, with the metadata of a new import.
/// The folder need not hold its weights.
pub(crate) fn refresh(
    earlier: Gguf,
    folder: &Path,
    output: &Path,
    options: Options,
    progress: impl FnMut(u64, u64),
) -> Result<()> {
    let metadata = import::import_metadata(folder)?;
    let copies =
        earlier.tensors().iter().map(|tensor| Job { source: tensor.clone().into(), kind: tensor.kind });
    write(metadata, &Vec::from_iter(copies), Output::create(output, options.overwrite)?, &options, progress)
}

fn write(
    mut metadata: Metadata,
    jobs: &[Job],
    output: Output,
    options: &Options,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    metadata.insert("general.file_type", options.mix.file_type());
    metadata.insert("general.quantization_version", QUANTIZATION_VERSION);
    if let Some(name) = &options.name {
        metadata.insert("general.name", name.as_str());
    }

    let failed = |cause| output.error(cause);
    let mut writer =
        Writer::new(output.file(), &metadata, jobs.iter().map(|job| job.entry())).map_err(failed)?;
    let (mut done, total) = (0, jobs.iter().map(|job| job.bytes() as u64).sum());
    for piece in jobs.iter().flat_map(|job| job.pieces()) {
        let piece = piece?;
        writer.write_data(&piece).map_err(failed)?;
        done += piece.len() as u64;
        progress(done, total);
        if options.cancelled.load(Ordering::Relaxed) {
            return Err(ConvertError::Cancelled);
        }
    }
    writer.finish().map_err(failed)?;
    gruffle_gguf::check_unchanged(jobs.iter().map(|job| &job.source.tensor.data[..]))?;
    output.publish()
}

fn read(source: &Path) -> Result<(Metadata, Vec<Source>)> {
    if source.is_dir() {
        return import::import(source);
    }
    let file = Gguf::open(source)?;
    if file.tensors().is_empty() {
        return Err(ConvertError::Source(format!("{} holds no tensors to convert", source.display())));
    }
    let mut metadata = file.metadata().clone();
    // These describe how the source was quantized, and would be untrue of the result.
    for (key, _) in file.metadata().iter().filter(|(key, _)| key.starts_with("quantize.")) {
        metadata.remove(key);
    }
    Ok((metadata, file.tensors().iter().cloned().map(Source::from).collect()))
}
