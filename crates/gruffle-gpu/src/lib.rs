//! gruffle's GPU back end. The kernels are CUDA C++ in `kernels/`, and this is their host side.
//!
//! A folder imports only from those before it in this list:
//!
//! | Folder | Job |
//! |---|---|
//! | `target` | The chip, its capabilities, and all that Rust and CUDA must agree on |
//! | `loader` | Finding the vendors' shared libraries |
//! | `driver`, `compiler` | CUDA's and HIP's handles and allocations; NVRTC, hipRTC and their cache |
//! | `heuristics` | Tiles, split-K and split-KV, from a shape and a target |
//! | `kernel` | Each kernel's instances and arguments; compiling and launching them |
//! | `weights` | Row orders, repacking and the upload |
//! | `launch` | From addresses to launches, with each family's workspace |
//! | `plan` | Fusion and liveness |
//! | `step` | A batch as metadata on the device |
//! | `memory` | What is allocated where, and the dry run of that |
//! | `lower` | From a plan, its layout and a step's shape to launches |
//! | `runtime` | CUDA graphs, the queue of steps, and one device's part of a split |
//! | `device` | Listing GPUs, opening one, and its self-test |
//! | `standalone`, `offline` | The matmul and the scan by themselves; sources for tests to compile with no GPU |
//!
//! This crate is internal. Programs use the `gruffle` crate, which pins its exact version.

pub mod compiler;
pub mod device;
pub mod driver;
mod heuristics;
mod kernel;
mod launch;
mod loader;
mod lower;
mod memory;
pub mod offline;
mod plan;
mod runtime;
pub mod standalone;
mod step;
pub mod target;
mod threads;
mod weights;

pub use device::Gpu;
pub use memory::usage;
pub use target::{Platform, Target, Tier};
