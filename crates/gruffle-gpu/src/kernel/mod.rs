//! The kernels as the host sees them: their instances, their arguments, and compiling and launching them.
//!
//! A kernel is a struct in `kernels/`, whose fields are its arguments and whose `run` is its body. Each family has a
//! file here with the same name, which mirrors those structs and gives each instance's [`Spec`].

pub mod attention;
mod codebook;
pub mod elementwise;
pub mod gemv;
mod headers;
mod instance;
mod library;
pub mod matmul;
pub mod moe;
pub mod prologue;
pub mod recurrent;
pub mod sample;
mod source;
mod spec;
pub mod step;
pub mod weights;

pub use instance::{Kernel, Launch};
pub use library::Library;
pub use source::KernelSource;
pub use spec::Spec;
