//! Weights on the device: the order of a matrix's rows, its room, and the upload with its Marlin-style repack.

mod matrix;
mod section;
mod upload;

pub use matrix::{ResidentMatrix, as_floats, resident_format};
pub use section::{Member, RowOrder, Section};
pub use upload::{Upload, Uploader};
