//! Writes the source file that instantiates one kernel.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::codebook;
use super::headers::headers;
use super::instance::Launch;
use crate::compiler::Unit;
use crate::target::{Target, constants};

/// One kernel's source, ready to compile.
#[derive(Clone, Debug)]
pub struct KernelSource {
    /// The entry point's name, which spells the kernel's C++ type for profilers.
    pub name: String,
    text: String,
    headers: Vec<(&'static str, &'static str)>,
    arch: &'static str,
    registers: usize,
    pub(super) threads: usize,
    /// A block's dynamic shared memory.
    pub shared_bytes: usize,
}

impl KernelSource {
    /// The source of a launch's kernel. It compiles only if the kernel's struct has the layout of the arguments.
    pub(crate) fn of(launch: &Launch, target: &Target) -> Self {
        let spec = launch.kernel.spec(target);
        let words = spec.cpp_type.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let name = format!("gruffle_{}", Vec::from_iter(words).join("_"));

        let block = [("THREADS", spec.threads), ("SHARED_BYTES", spec.shared_bytes)];
        let mut text = constants::definitions(target, &[&block[..], &spec.constants].concat());
        for header in spec.headers {
            _ = writeln!(text, "#include \"{header}.cuh\"");
        }
        for &format in BTreeSet::from_iter(&spec.formats) {
            text.extend(codebook::definition(format));
            _ = writeln!(text, "#include \"formats/{}.cuh\"", format.name().to_lowercase());
        }
        _ = writeln!(text, "using Kernel = {};\nENTRY({name}, Kernel)", spec.cpp_type);
        text += &launch.arguments.layout_checks("Kernel");
        text += &spec.checks;
        Self {
            name,
            text,
            headers: headers(target),
            arch: target.arch,
            registers: spec.registers,
            threads: spec.threads,
            shared_bytes: spec.shared_bytes,
        }
    }

    /// What to give the compiler.
    pub fn unit(&self) -> Unit<'_> {
        Unit {
            name: &self.name,
            source: &self.text,
            headers: &self.headers,
            arch: self.arch,
            registers: self.registers,
        }
    }
}
