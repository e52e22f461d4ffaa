//! F32, F16 and BF16.

use gruffle_gguf::TensorType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Halves pass through an aligned buffer of this many, since a file's bytes may lie anywhere.
const CHUNK: usize = 256;

pub(super) fn widen(kind: TensorType, bytes: &[u8], weights: &mut [f32]) {
    match kind {
        TensorType::F32 => bytemuck::cast_slice_mut(weights).copy_from_slice(bytes),
        TensorType::F16 => widen_halves::<f16>(bytes, weights),
        TensorType::BF16 => widen_halves::<bf16>(bytes, weights),
        _ => panic!("{kind} is not a supported format"),
    }
}

/// Stores weights as floats, rounded to nearest. Returns `None` if a weight becomes infinite.
pub(super) fn narrow(kind: TensorType, weights: &[f32], bytes: &mut [u8]) -> Option<()> {
    match kind {
        TensorType::F32 => bytes.copy_from_slice(bytemuck::cast_slice(weights)),
        TensorType::F16 => narrow_halves(weights, bytes, f16::is_finite)?,
        TensorType::BF16 => narrow_halves(weights, bytes, bf16::is_finite)?,
        _ => panic!("{kind} is not a supported format"),
    }
    Some(())
}

fn widen_halves<H: bytemuck::Pod>(bytes: &[u8], weights: &mut [f32])
where
    [H]: HalfFloatSliceExt,
{
    let mut buffer = [H::zeroed(); CHUNK];
    for (bytes, weights) in bytes.chunks(2 * CHUNK).zip(weights.chunks_mut(CHUNK)) {
        let halves = &mut buffer[..weights.len()];
        bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
        halves.convert_to_f32_slice(weights);
    }
}

fn narrow_halves<H: bytemuck::Pod>(
    weights: &[f32],
    bytes: &mut [u8],
    is_finite: impl Fn(H) -> bool,
) -> Option<()>
where
    [H]: HalfFloatSliceExt,
{
    let mut buffer = [H::zeroed(); CHUNK];
    let mut finite = true;
    for (bytes, weights) in bytes.chunks_mut(2 * CHUNK).zip(weights.chunks(CHUNK)) {
        let halves = &mut buffer[..weights.len()];
        halves.convert_from_f32_slice(weights);
        finite = halves.iter().fold(finite, |finite, &half| finite & is_finite(half));
        bytes.copy_from_slice(bytemuck::cast_slice(halves));
    }
    finite.then_some(())
}
