//! Reports of downloads and conversions.

/// What is being done to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// It is being downloaded.
    Download,
    /// It is being made from safetensors files.
    Convert,
}

/// How far the work on one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// What is being done.
    pub stage: Stage,
    /// The file's name.
    pub file: &'a str,
    /// Bytes so far. A resumed download starts above zero, and one that starts again falls back to it.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}
