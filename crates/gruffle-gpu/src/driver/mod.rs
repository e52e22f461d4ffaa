//! CUDA's and HIP's drivers behind one trait, and owned handles over it: allocations, streams and graphs.

mod allocator;
mod api;
mod buffer;
pub(crate) mod cuda;
pub(crate) mod hip;
mod stream;

pub(crate) use allocator::{Allocations, Allocator, Fill, Pinned, Purpose};
pub(crate) use api::Context;
pub use api::{Address, Driver, Grid, Handle, Memory, Object};
pub use buffer::HOST;
pub(crate) use stream::{Event, Function, Graph, Stream};
