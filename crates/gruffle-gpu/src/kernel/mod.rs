//! The kernels: what each is specialised on, the size of its blocks, and the source that makes it.
//!
//! Each is a struct in `kernels/`, whose fields are its arguments and whose `run` is its body.

pub mod args;
mod codebook;
mod headers;
mod library;

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use gruffle_core::{Activation, Attention, CacheTypes, PAGE_TOKENS, Pairing, Scoring, TensorType};

pub use headers::headers;
pub use library::{Launch, Library};

use crate::recurrent::Recurrent;
use crate::target::{Target, Tier};
use crate::tasks::SLICE;
use crate::tiling::{Dealing, Streaming, Tile};
use crate::weights::{CHUNK, HEAD_PADDING, STRIP};

/// Operands and places have room for a multiple of this many tokens.
pub const TOKEN_PADDING: usize = 32;
/// The columns that a block of an elementwise kernel writes.
pub const BLOCK_COLUMNS: usize = 1024;

/// The lanes that hold a core between them: see `kernels/arch/cores.cuh`.
pub const CREW: usize = 32;

/// What becomes of a projection's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    Rows { add: bool, even_width: bool },
    Parts { even_widths: bool },
    Glu(Activation),
    GatedRows(Activation),
    Attention { head: usize },
}

/// What deals a matmul's tiles out to its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dealer {
    Schedule,
    ExpertSchedule,
}

/// What the kernels of attention are specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cache {
    head_size: usize,
    types: CacheTypes,
}

impl Cache {
    pub fn of(&Attention { head_size, types, .. }: &Attention) -> Self {
        Self { head_size, types }
    }
}

/// One instance of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Repack(TensorType),
    Embed(TensorType),
    Select,
    Columns,
    RmsNorm,
    Add,
    Bias,
    Scale,
    SoftCap,
    Glu(Activation),
    Turn(Pairing),
    StoreHeads(Cache),
    Prepare { tokens: usize },
    Matmul { tile: Tile, leaves_room: bool, dealer: Dealer, epilogue: Epilogue, formats: Vec<TensorType> },
    Matvec { streaming: Streaming, norm: bool, epilogue: Epilogue, formats: Vec<TensorType> },
    Quantize,
    PlainMatmul { tile: Tile, dealer: Dealer, epilogue: Epilogue, formats: Vec<TensorType> },
    PlainMatvec { epilogue: Epilogue, formats: Vec<TensorType> },
    PromptAttention(Cache),
    PlainPromptAttention(Cache),
    SplitAttention { cache: Cache, bulk: bool },
    Route { scoring: Scoring, threads: usize },
    SortChoices { threads: usize },
    Unsort,
    ScaleParts,
    Combine { chosen: usize },
    Recurrent(Recurrent),
    Sample,
}

/// The size of a kernel's blocks.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub threads: usize,
    /// For each thread.
    pub registers: usize,
    pub shared_bytes: usize,
}

impl Kernel {
    /// The kernels for long spans and for short ones.
    pub fn attention(cache: Cache, target: &Target) -> [Self; 2] {
        let bulk = target.tier == Tier::Wgmma;
        let prompt = if bulk && cache.head_size <= SLICE {
            Self::PromptAttention(cache)
        } else {
            Self::PlainPromptAttention(cache)
        };
        [prompt, Self::SplitAttention { cache, bulk }]
    }

    pub fn geometry(&self, target: &Target) -> Geometry {
        let plain = |crews, registers| Geometry { threads: crews * CREW, registers, shared_bytes: 0 };
        let ringed = |crews, registers, blocks| Geometry {
            shared_bytes: target.shared_bytes_each(blocks),
            ..plain(crews, registers)
        };
        // Kernels that follow each other in generation fit into one multiprocessor's registers together.
        match self {
            Self::Matmul { tile, leaves_room, .. } => {
                let registers = if *leaves_room {
                    72
                } else if tile.rows > 128 {
                    96
                } else {
                    168
                };
                ringed(tile.warps(), registers, 1 + usize::from(*leaves_room))
            }
            Self::Matvec { streaming, .. } => {
                ringed(streaming.warps + 1, if streaming.warps > 8 { 56 } else { 96 }, streaming.blocks)
            }
            Self::PromptAttention(_) => ringed(12, 168, 1),
            Self::SplitAttention { cache, bulk: true } => {
                ringed(4, if cache.head_size <= 128 { 152 } else { 255 }, 2)
            }
            Self::SplitAttention { cache: Cache { head_size, .. }, bulk: false } => {
                let slices = head_size.div_ceil(SLICE);
                let slot = (slices + 1)
                    * 16
                    * (head_size / slices).next_multiple_of(HEAD_PADDING)
                    * size_of::<u16>();
                ringed(
                    [4, 2].into_iter().find(|crews| crews * slot < target.shared_bytes).unwrap_or(1),
                    255,
                    1,
                )
            }
            Self::PlainMatmul { tile, .. } => Geometry {
                shared_bytes: 2 * tile.tokens * CHUNK * size_of::<u16>(),
                ..plain(tile.rows / STRIP / 2, 255)
            },
            Self::PlainPromptAttention(_) => ringed(8, 255, 1),
            Self::PlainMatvec { .. } => {
                Geometry { shared_bytes: Dealing::shared_bytes(target), ..plain(16, 128) }
            }
            Self::Prepare { tokens } => plain(8 * tokens, if target.tier == Tier::Wgmma { 64 } else { 96 }),
            Self::Route { threads, .. } | Self::SortChoices { threads } => plain(threads / CREW, 64),
            Self::Combine { .. } => plain(8, if target.tier == Tier::Wgmma { 128 } else { 168 }),
            Self::StoreHeads(cache) => plain(8, (cache.head_size / 2).clamp(64, 255)),
            Self::Recurrent(kernel) => kernel.geometry(target),
            Self::Sample => plain(32, 64),
            Self::Repack(_) => plain(8, 255),
            _ => plain(8, 64),
        }
    }

    fn headers(&self) -> &'static [&'static str] {
        match self {
            Self::Repack(_) => &["weights/repack"],
            Self::Prepare { .. } => &["matmul/prepare"],
            Self::Matmul { .. } => &["matmul/wgmma/matmul", "experts/schedule"],
            Self::Matvec { .. } => &["matmul/wgmma/matvec"],
            Self::Quantize => &["matmul/plain/quantize"],
            Self::PlainMatmul { .. } => &["matmul/plain/matmul", "experts/schedule"],
            Self::PlainMatvec { .. } => &["matmul/plain/matvec"],
            Self::PromptAttention(_) => &["attention/wgmma_prompt"],
            Self::PlainPromptAttention(_) => &["attention/plain_prompt"],
            Self::SplitAttention { bulk: true, .. } => &["attention/split", "attention/bulk_feed"],
            Self::SplitAttention { bulk: false, .. } => &["attention/split", "attention/plain_feed"],
            Self::Recurrent(kernel) => kernel.headers(),
            Self::StoreHeads(_) => &["attention/store"],
            Self::Route { .. } => &["experts/route"],
            Self::SortChoices { .. } => &["experts/sort"],
            Self::Unsort | Self::ScaleParts | Self::Combine { .. } => &["experts/collect"],
            Self::Sample => &["sample"],
            _ => &["rowwise"],
        }
    }

    fn formats(&self) -> &[TensorType] {
        match self {
            Self::Repack(format) | Self::Embed(format) => std::slice::from_ref(format),
            Self::Matmul { formats, .. }
            | Self::Matvec { formats, .. }
            | Self::PlainMatmul { formats, .. }
            | Self::PlainMatvec { formats, .. } => formats,
            _ => &[],
        }
    }

    /// What profilers call it.
    pub fn name(&self) -> String {
        let text = self.to_string();
        let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        format!("gruffle_{}", words.collect::<Vec<_>>().join("_"))
    }

    pub fn source(&self, target: &Target) -> String {
        let Geometry { threads, shared_bytes, .. } = self.geometry(target);
        let constants = [
            ("LANES", target.lanes),
            ("STRIP", STRIP),
            ("CHUNK", CHUNK),
            ("PAGE_TOKENS", PAGE_TOKENS),
            ("TOKEN_PADDING", TOKEN_PADDING),
            ("THREADS", threads),
            ("SHARED_BYTES", shared_bytes),
        ];
        let tier = target.tier.to_string().to_uppercase().replace('-', "_");
        let mut text =
            format!("#include \"arch/types.cuh\"\n[[maybe_unused]] constexpr Tier TIER = {tier};\n");
        for (name, value) in constants {
            _ = writeln!(text, "[[maybe_unused]] constexpr int {name} = {value};");
        }
        for header in self.headers() {
            _ = writeln!(text, "#include \"{header}.cuh\"");
        }
        text.extend(
            BTreeSet::from_iter(self.formats())
                .into_iter()
                .filter_map(|&format| codebook::definition(format)),
        );
        for format in self.formats() {
            _ = writeln!(text, "#include \"formats/{}.cuh\"", format.name().to_lowercase());
        }
        _ = writeln!(text, "using Kernel = {self};\nENTRY({}, Kernel)", self.name());
        text
    }
}

/// Its type in C++.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let formats = self.formats().iter().map(|format| format.name()).collect::<Vec<_>>().join(", ");
        match self {
            Self::Repack(_) => write!(f, "Repack<{formats}>"),
            Self::Embed(_) => write!(f, "Embed<{formats}>"),
            Self::Select
            | Self::Columns
            | Self::Unsort
            | Self::ScaleParts
            | Self::RmsNorm
            | Self::Quantize
            | Self::Sample => {
                write!(f, "{self:?}")
            }
            Self::Prepare { tokens } => write!(f, "Prepare<{tokens}>"),
            Self::Route { scoring, .. } => write!(f, "Route<Scoring::{scoring:?}>"),
            Self::SortChoices { .. } => write!(f, "SortChoices"),
            Self::Combine { chosen } => write!(f, "Combine<{chosen}>"),
            Self::Recurrent(kernel) => kernel.fmt(f),
            Self::Bias | Self::Scale | Self::SoftCap => write!(f, "Unary<{self:?}>"),
            Self::Add => write!(f, "Binary<Plus>"),
            Self::Glu(activation) => write!(f, "Binary<Gated<{activation:?}>>"),
            Self::Turn(pairing) => write!(f, "Turn<{}>", *pairing == Pairing::Halves),
            Self::StoreHeads(cache) => write!(f, "StoreHeads<{cache}>"),
            Self::Matmul { tile, dealer, epilogue, .. } => {
                write!(f, "Matmul<{}, {}, {epilogue}, {dealer:?}, {formats}>", tile.rows, tile.tokens)
            }
            Self::Matvec { norm, epilogue, .. } => write!(f, "Matvec<{norm}, {epilogue}, {formats}>"),
            Self::PromptAttention(cache) => write!(f, "PromptAttention<{cache}>"),
            Self::PlainMatmul { tile, dealer, epilogue, .. } => {
                write!(f, "PlainMatmul<{}, {}, {epilogue}, {dealer:?}, {formats}>", tile.rows, tile.tokens)
            }
            Self::PlainMatvec { epilogue, .. } => write!(f, "PlainMatvec<{epilogue}, {formats}>"),
            Self::PlainPromptAttention(cache) => write!(f, "PlainPromptAttention<{cache}>"),
            Self::SplitAttention { cache, bulk } => {
                write!(f, "SplitAttention<{cache}, {}>", if *bulk { "BulkFeed" } else { "PlainFeed" })
            }
        }
    }
}

impl fmt::Display for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { head_size, types: CacheTypes { keys, values } } = self;
        write!(f, "CacheOf<{head_size}, Cached::{keys:?}, Cached::{values:?}>")
    }
}

impl fmt::Display for Epilogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows { add, even_width } => write!(f, "ToRows<{add}, {even_width}>"),
            Self::Parts { even_widths } => write!(f, "ToParts<{}, {even_widths}>", args::MOST_PARTS),
            Self::Glu(activation) => write!(f, "ToGlu<{activation:?}>"),
            Self::GatedRows(activation) => write!(f, "ToGatedRows<{activation:?}>"),
            Self::Attention { head } => write!(f, "ToAttention<{head}>"),
        }
    }
}
