//! The kernels of `kernels/elementwise.cuh`.

use gruffle_core::{Activation, Pairing, TensorType};

use super::spec::Spec;
use super::step::Rope;
use crate::driver::Address;
use crate::target::Target;
use crate::target::twin::{AnyTwin, records, twins};

records! {
    /// The rows of f32 that an elementwise kernel writes.
    struct OutputRows { out: Address, width: i64 }
}

twins! {
    struct Embed { rows: OutputRows, table: Address, tokens: Address, sampled: Address, ids: Address }
    struct SelectRows { rows: OutputRows, x: Address, indices: Address }
    struct Columns { rows: OutputRows, x: Address, length: i32, period: i32 }
    struct Binary { rows: OutputRows, a: Address, b: Address }
    /// The `function` is a [`Bias`], a [`Scale`] or a [`SoftCap`].
    struct Unary { rows: OutputRows, x: Address, function: AnyTwin }
    struct Bias { biases: Address }
    struct Scale { factor: f32 }
    struct SoftCap { cap: f32 }
    struct ApplyRope { rows: OutputRows, x: Address, locations: Address, rope: Rope, head_size: i64 }
    struct RmsNorm { out: Address, x: Address, weights: Address, width: i32, epsilon: f32 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementwiseKernel {
    Embed(TensorType),
    SelectRows,
    Columns,
    Add,
    Glu(Activation),
    Bias,
    Scale,
    SoftCap,
    ApplyRope(Pairing),
    RmsNorm,
}

impl ElementwiseKernel {
    pub fn spec(self, _: &Target) -> Spec {
        let of_type = |cpp_type: String| Spec::new(cpp_type, &["elementwise"]);
        match self {
            Self::Embed(format) => of_type(format!("Embed<{format}>")).formats(&[format]),
            Self::SelectRows | Self::Columns | Self::RmsNorm => of_type(format!("{self:?}")),
            Self::Add => of_type("Binary<Plus>".into()),
            Self::Glu(activation) => of_type(format!("Binary<Gated<{activation:?}>>")),
            Self::Bias | Self::Scale | Self::SoftCap => of_type(format!("Unary<{self:?}>")),
            Self::ApplyRope(pairing) => of_type(format!("ApplyRope<{}>", pairing == Pairing::Halves)),
        }
    }
}
