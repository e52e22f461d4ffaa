//! What a compiler takes and gives.

use std::fmt;
use std::path::Path;

use gruffle_core::Result;

/// One source file to compile.
#[derive(Clone, Copy, Debug)]
pub struct Unit<'a> {
    /// What messages and profilers call the unit.
    pub name: &'a str,
    /// CUDA C++20, in which functions are `__device__` unless they say otherwise.
    pub source: &'a str,
    /// Each header that the source may include: the name as written in `#include`, and the text.
    pub headers: &'a [(&'a str, &'a str)],
    /// The real architecture to compile for, such as `sm_90a` or `gfx942`.
    pub arch: &'a str,
    /// The most registers that a thread may use.
    pub registers: usize,
}

impl Unit<'_> {
    pub(super) const EMPTY: Self = Self { name: "empty", source: "", headers: &[], arch: "", registers: 0 };
}

/// Code for one architecture.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// What the driver loads: a cubin, a code object, or PTX for a GPU that is newer than the compiler.
    pub image: Vec<u8>,
    /// Warnings, and the assembler's report on each kernel: registers, spills and C75xx notes.
    pub log: String,
}

/// What an NVRTC must suit, as far as that is known. One that does not is passed over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it: 12080 for 12.8.
    pub driver: Option<u32>,
    /// The GPU's compute capability: 86 for 8.6.
    pub arch: Option<u32>,
}

/// A compiler's release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The 12 of 12.9.86.
    pub major: u32,
    /// The 9 of 12.9.86.
    pub minor: u32,
    /// The 86 of 12.9.86.
    pub patch: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// Turns kernels into what a driver loads. Any number of threads may ask at once.
pub trait Compile: Send + Sync {
    /// The compiler's name and release, for people.
    fn describe(&self) -> String;

    /// The unit's image, from a cache if one has it. An error holds the compiler's messages.
    fn image(&self, unit: &Unit) -> Result<Vec<u8>>;
}

/// A vendor's compiler.
pub trait Toolchain: Send + Sync {
    fn name(&self) -> &'static str;
    fn version(&self) -> Version;
    fn path(&self) -> &Path;
    /// The virtual architecture whose PTX stands in for a real one that the compiler does not know.
    fn stand_in(&self, _arch: &str) -> Option<String> {
        None
    }
    fn options(&self, unit: &Unit, line_info: bool) -> Vec<String>;
    fn compile(&self, unit: &Unit, options: &[String]) -> std::result::Result<Compiled, String>;
}
