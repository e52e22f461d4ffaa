//! The GEMV kernels, alone or two side by side: see `kernels/matmul/gemv.cuh`.

use std::fmt;

use gruffle_core::TensorType;

use super::matmul::{EpilogueType, list};
use super::moe::{ExpertSlots, RouterType};
use super::prologue::{Prologue, PrologueType};
use super::spec::Spec;
use super::weights::Matrix;
use crate::heuristics::matmul::GemvBlock;
use crate::target::Target;
use crate::target::constants::{CREW, GEMV_MAX_WARPS};
use crate::target::twin::{AnyTwin, records, twins};

records! {
    struct GemvGrid { blocks: i64, problems: i32, strips: i32 }
}

twins! {
    struct DenseSelector { grid: GemvGrid }
    struct PackedSelector { grid: GemvGrid, tokens: i64 }
    struct ExpertSelector {
        grid: GemvGrid, router: AnyTwin, slots: ExpertSlots, expert_strips: i64, used_strips: i32, stacked: i32,
    }
    struct HeadSelector { grid: GemvGrid, heads: i32, expert_strips: i32 }
    struct CombineSelector {
        grid: GemvGrid, router: AnyTwin, slots: ExpertSlots, expert_strips: i32, is_settled: i32,
    }
    struct WgmmaGemv { matrix: Matrix, selector: AnyTwin, prologue: Prologue, epilogue: AnyTwin, stages: i64 }
    struct Int8Gemv { matrix: Matrix, selector: AnyTwin, prologue: Prologue, epilogue: AnyTwin, split_k: i64 }
    struct SideBySide { first: AnyTwin, second: AnyTwin, first_blocks: i64 }
}

/// What chooses the weights of a GEMV's problems.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SelectorType {
    Dense,
    Packed,
    Head,
    Expert(RouterType),
    Combine(RouterType),
}

/// One instance of a GEMV.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GemvType {
    pub block: GemvBlock,
    pub selector: SelectorType,
    pub prologue: PrologueType,
    pub epilogue: EpilogueType,
    pub formats: Vec<TensorType>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GemvKernel {
    pub first: GemvType,
    /// A GEMV that runs beside the first, on blocks of its own.
    pub second: Option<Box<GemvType>>,
}

impl GemvKernel {
    /// The one or two GEMVs.
    pub fn all(&self) -> impl Iterator<Item = &GemvType> {
        [&self.first].into_iter().chain(self.second.as_deref())
    }

    pub fn spec(&self, target: &Target) -> Spec {
        let first = &self.first;
        let name = match &self.second {
            Some(second) => format!("SideBySide<{first}, {second}>"),
            None => first.to_string(),
        };
        let all = Vec::from_iter(self.all());
        let largest =
            |size: &dyn Fn(GemvBlock) -> usize| all.iter().map(|gemv| size(gemv.block)).fold(0, usize::max);
        let crews = largest(&|block| match block {
            GemvBlock::Wgmma { warps, .. } => warps + 1,
            GemvBlock::Int8 { .. } => GEMV_MAX_WARPS,
        });
        let spec = match first.block {
            // A block's registers must leave half of each of the SM's four partitions to the next kernel's.
            GemvBlock::Wgmma { .. } => {
                Spec::new(name, &["matmul/wgmma/gemv", "matmul/half_rows", "moe/gemv"]).registers(match crews
                {
                    ..=9 => 96,
                    10..=12 => 72,
                    13.. => 56,
                })
            }
            GemvBlock::Int8 { .. } => Spec::new(name, &["matmul/int8/gemv", "matmul/half_rows", "moe/gemv"])
                .registers((64 << 10) / (crews * CREW)),
        };
        let formats = Vec::from_iter(all.iter().flat_map(|gemv| gemv.formats.iter().copied()));
        let spec =
            spec.formats(&formats).block(crews).shared_bytes(largest(&|block| block.shared_bytes(target)));
        all.iter().fold(spec, |spec, gemv| {
            spec.expect(format_args!("sizeof({gemv}::XBlock)"), gemv.block.x_block_bytes())
                .expect(format_args!("sizeof({gemv}::Shared)"), gemv.block.header_bytes())
        })
    }
}

/// Writes the type in C++.
impl fmt::Display for GemvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.block {
            GemvBlock::Wgmma { warps, .. } => write!(f, "WgmmaGemv<{warps}, ")?,
            GemvBlock::Int8 { crew_slabs, max_splits } => write!(f, "Int8Gemv<{crew_slabs}, {max_splits}, ")?,
        }
        match self.selector {
            SelectorType::Dense => write!(f, "DenseSelector")?,
            SelectorType::Packed => write!(f, "PackedSelector")?,
            SelectorType::Head => write!(f, "HeadSelector")?,
            SelectorType::Expert(router) => write!(f, "ExpertSelector<{router}>")?,
            SelectorType::Combine(router) => write!(f, "CombineSelector<{router}>")?,
        }
        write!(f, ", {}, {}, {}>", self.prologue, self.epilogue, list(&self.formats))
    }
}
