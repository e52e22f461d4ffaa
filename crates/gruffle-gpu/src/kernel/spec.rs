//! All that it takes to compile and load one instance of a kernel.

use std::fmt::{Display, Write};

use gruffle_core::TensorType;

use crate::target::constants::CREW;
use crate::target::twin::Twin;

pub struct Spec {
    /// The instance's type in C++, such as `Combine<8>`.
    pub cpp_type: String,
    /// The files that define the type, as paths below `kernels/` without `.cuh`.
    pub headers: &'static [&'static str],
    /// The weight formats that the type names.
    pub formats: Vec<TensorType>,
    /// The threads in a block.
    pub threads: usize,
    /// The most registers that a thread may use.
    pub registers: usize,
    /// A block's dynamic shared memory.
    pub shared_bytes: usize,
    /// The constants that only this kernel is given.
    pub constants: Vec<(&'static str, usize)>,
    /// C++ that compiles only if the host's assumptions hold. It calls the instance's type `Kernel`.
    pub checks: String,
}

impl Spec {
    /// The threads in a block, unless [`Self::block`] sets another number.
    pub const THREADS: usize = 256;

    /// A kernel with the usual block: 256 threads of 64 registers, and no dynamic shared memory.
    pub fn new(cpp_type: impl Into<String>, headers: &'static [&'static str]) -> Self {
        Self {
            cpp_type: cpp_type.into(),
            headers,
            formats: Vec::new(),
            threads: Self::THREADS,
            registers: 64,
            shared_bytes: 0,
            constants: Vec::new(),
            checks: String::new(),
        }
    }

    pub fn formats(self, formats: &[TensorType]) -> Self {
        Self { formats: formats.into(), ..self }
    }

    /// Sets the size of a block, in crews of 32 threads.
    pub fn block(self, crews: usize) -> Self {
        Self { threads: crews * CREW, ..self }
    }

    pub fn registers(self, registers: usize) -> Self {
        Self { registers, ..self }
    }

    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn constant(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }

    /// Asserts that a C++ constant expression has the value that the host goes by.
    pub fn expect(mut self, expression: impl Display, value: usize) -> Self {
        _ = writeln!(self.checks, "static_assert({expression} == {value});");
        self
    }

    /// Asserts the layout of a record that the kernel reaches through a pointer.
    pub fn expect_record<T: Twin + Default>(mut self, cpp_type: &str) -> Self {
        self.checks += &T::default().layout_checks(cpp_type);
        self
    }
}
