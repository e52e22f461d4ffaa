//! Converting between f32 and any format, chosen at run time by its [`TensorType`].

use gruffle_gguf::{Tensor, TensorType};

use super::block::Block;
use super::indexed::{self, Codebook, Indexed};
use super::{block, float, quantizer};

/// The types that gruffle computes with.
pub const SUPPORTED: &[TensorType] = {
    use TensorType::*;
    &[
        F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ3_S,
        IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M, MXFP4, NVFP4, Q2_0, TQ2_0, TQ1_0, Q1_0,
    ]
};

/// Evaluates an expression with a name bound to the [`Block`](crate::formats::Block) type of a [`TensorType`], or
/// else another expression.
///
/// ```
/// use gruffle_core::formats::Block;
/// use gruffle_core::{TensorType, with_block};
///
/// let bits = |kind| with_block!(kind, B => Some(B::BITS), _ => None);
/// assert_eq!((bits(TensorType::Q5_K), bits(TensorType::F16)), (Some(5), None));
/// ```
#[macro_export]
macro_rules! with_block {
    ($kind:expr, $block:ident => $body:expr, _ => $otherwise:expr $(,)?) => {
        $crate::with_block!(@[Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K Q2_0 TQ2_0 TQ1_0 Q1_0]
            $kind, $block, $body, $otherwise)
    };
    (@[$($format:ident)*] $kind:expr, $block:ident, $body:expr, $otherwise:expr) => {
        match $kind {
            $($crate::TensorType::$format => {
                type $block = $crate::formats::$format;
                $body
            })*
            _ => $otherwise,
        }
    };
}

/// Evaluates an expression with a name bound to the [`Indexed`] type of a [`TensorType`], or else another
/// expression.
#[macro_export]
macro_rules! with_indexed {
    ($kind:expr, $block:ident => $body:expr, _ => $otherwise:expr $(,)?) => {
        $crate::with_block!(@[IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M MXFP4 NVFP4]
            $kind, $block, $body, $otherwise)
    };
}

/// The codebook of an [`Indexed`] format.
pub fn codebook(kind: TensorType) -> Option<Codebook> {
    with_indexed!(kind, B => Some(B::CODEBOOK), _ => None)
}

/// Whether [`quantize`] writes a format.
pub fn can_quantize(kind: TensorType) -> bool {
    with_block!(kind, B => B::IS_WRITTEN, _ => SUPPORTED.contains(&kind) && codebook(kind).is_none())
}

/// Why weights cannot be stored in a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantizeError {
    /// A weight is NaN or infinite.
    #[error("it holds NaN or infinite values")]
    NotFinite,
    /// A weight, or the scale that it needs, overflows the format's 16-bit floats.
    #[error("it holds values that are too large for {0}")]
    TooLarge(TensorType),
    /// The format has no quantizer.
    #[error("gruffle reads {0}, but does not write it")]
    ReadOnly(TensorType),
}

/// Dequantizes whole blocks to f32.
///
/// # Panics
/// If `kind` is not [`SUPPORTED`], or the lengths do not match.
pub fn dequantize(kind: TensorType, bytes: &[u8], weights: &mut [f32]) {
    assert_eq!(kind.bytes(&[weights.len()]), Some(bytes.len()), "bytes for {} of {kind}", weights.len());
    with_block!(kind, B => block::dequantize::<B>(bytemuck::cast_slice(bytes), weights),
        _ => with_indexed!(kind, B => indexed::dequantize::<B>(bytemuck::cast_slice(bytes), weights),
            _ => float::widen(kind, bytes, weights)));
}

/// Dequantizes a whole tensor.
///
/// # Panics
/// If its type is not [`SUPPORTED`].
pub fn floats(tensor: &Tensor) -> Vec<f32> {
    let mut numbers = vec![0.0; tensor.rows() * tensor.columns()];
    dequantize(tensor.kind, &tensor.data, &mut numbers);
    numbers
}

/// Stores weights as whole blocks, on the calling thread. The result is the same on every machine.
///
/// # Panics
/// If `kind` is not [`SUPPORTED`], or the lengths do not match.
pub fn quantize(kind: TensorType, weights: &[f32], bytes: &mut [u8]) -> Result<(), QuantizeError> {
    assert_eq!(kind.bytes(&[weights.len()]), Some(bytes.len()), "bytes for {} of {kind}", weights.len());
    if !can_quantize(kind) {
        return Err(QuantizeError::ReadOnly(kind));
    }
    check_finite(weights)?;
    let stored = with_block!(kind, B => quantizer::quantize::<B>(weights, bytemuck::cast_slice_mut(bytes)),
        _ => float::narrow(kind, weights, bytes));
    stored.ok_or(QuantizeError::TooLarge(kind))
}

/// Fails if a weight is NaN or infinite.
pub fn check_finite(weights: &[f32]) -> Result<(), QuantizeError> {
    // Without an early exit the loop is vectorised.
    let finite = weights.iter().fold(true, |finite, weight| finite & weight.is_finite());
    finite.then_some(()).ok_or(QuantizeError::NotFinite)
}
