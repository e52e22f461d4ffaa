//! The formats' codebooks as C++: see `kernels/weights/indexed_codes.cuh`.

use gruffle_core::TensorType;
use gruffle_core::formats::{Codebook, codebook};

/// Defines `<format>_BOOK`, if the format has a codebook.
pub fn definition(format: TensorType) -> Option<String> {
    let Codebook { levels, width, grid } = codebook(format)?;
    // Levels are shifted up to fill their bytes, so that their products are large beside the kernels' rounding errors.
    let largest = levels.iter().map(|level| level.unsigned_abs()).max()?;
    let shift = largest.leading_zeros() - 1;
    let eight = |first: usize| {
        u64::from_le_bytes(std::array::from_fn(|i| {
            levels.get(first + i).map_or(0, |level| (level << shift).cast_unsigned())
        }))
    };
    let members = format!(
        "static constexpr int LEVELS = {};\n\
         static constexpr u64 LOW = {:#x}, HIGH = {:#x};\n\
         static constexpr float UNIT = 0x1p-{shift}f;\n",
        levels.len(),
        eight(0),
        eight(8),
    );
    if grid.is_empty() {
        return Some(format!("struct {format}_BOOK {{\n{members}}};\n"));
    }
    let entries = grid.iter().map(|entry| {
        format!("{:#x},", (0..width).map(|weight| entry.code(weight) << (4 * weight)).sum::<usize>())
    });
    Some(format!(
        "__device__ const u{entry_bits} {format}_GRID[] = {{{entries}}};\n\
         struct {format}_BOOK {{\n{members}\
         static constexpr int WIDTH = {width}, INDEX_BITS = {index_bits};\n\
         static u32 entry(u32 index) {{ return __ldg({format}_GRID + index); }}\n}};\n",
        entry_bits = 4 * width,
        entries = entries.collect::<String>(),
        index_bits = grid.len().ilog2(),
    ))
}
