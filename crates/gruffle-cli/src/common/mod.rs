//! What the subcommands share. A subcommand flattens the groups of flags that it needs into its `Args`.

pub mod device;
pub mod engine;
pub mod input;
mod llama_flags;
pub mod log;
pub mod output;
pub mod pipe;
mod placement;
pub mod sampling;
pub mod source;
pub mod spelling;
pub mod terminal;
