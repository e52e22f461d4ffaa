//! The most that the reader accepts. Real models stay far below; the limits bound what a damaged file costs.

/// Bytes of metadata and tensor index in one file.
pub const HEADER_BYTES: usize = 256 << 20;
/// Metadata keys in one file.
pub const KEYS: usize = 1 << 16;
/// Tensors in one file.
pub const TENSORS: usize = 1 << 18;
/// Bytes in a key or in a tensor's name.
pub const NAME_BYTES: usize = 65_535;
/// Items in an array.
pub const ARRAY_ITEMS: usize = 1 << 24;
/// Levels of arrays within arrays.
pub const ARRAY_DEPTH: usize = 8;
/// Dimensions of a tensor.
pub const DIMENSIONS: usize = 4;
/// The value of `general.alignment`, which must also be a multiple of 8.
pub const ALIGNMENT: usize = 1 << 20;
