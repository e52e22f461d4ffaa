//! Turns addresses and sizes into launches. Each family has a file, named as in `kernels/`, with its workspace.
//!
//! Nothing here knows of a program or a plan, so the standalone ops use the same launchers as a model does.

pub mod attention;
pub mod elementwise;
pub mod expert_cache;
pub mod matmul;
pub mod moe;
pub mod recurrent;
pub mod residency;
pub mod sample;
