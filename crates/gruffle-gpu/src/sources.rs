//! The kernels that a program needs, as sources that compile without a device.

use std::collections::BTreeMap;
use std::fmt::Write;

use gruffle_core::split::Partition;
use gruffle_core::{CacheType, Delta, Limits, Program, Result, TensorType, kv};

use crate::compiler::Unit;
use crate::kernel::{Kernel, args, headers};
use crate::layout::Layout;
use crate::lower::all_launches;
use crate::plan::Plan;
use crate::projection::EIGHT_TOKENS_BYTES;
use crate::recurrent::{Recurrence, Rule};
use crate::target::{Target, Tier};
use crate::tiling::{Dealing, Streaming};
use crate::weights::slab_bytes;

/// One kernel.
#[derive(Clone, Debug)]
pub struct Source {
    /// What profilers call it.
    pub name: String,
    text: String,
    headers: Vec<(&'static str, &'static str)>,
    arch: &'static str,
    registers: usize,
}

impl Source {
    /// `checks` is C++ to follow the kernel.
    pub(crate) fn new(kernel: &Kernel, target: &Target, checks: &str) -> Self {
        let registers = kernel.geometry(target).registers;
        Self {
            name: kernel.name(),
            text: kernel.source(target) + checks,
            headers: headers(target),
            arch: target.arch,
            registers,
        }
    }

    /// What to give the compiler.
    pub fn unit(&self) -> Unit<'_> {
        Unit {
            name: &self.name,
            source: &self.text,
            headers: &self.headers,
            arch: self.arch,
            registers: self.registers,
        }
    }
}

/// The kernels of all steps within the limits. Each compiles only if its arguments have the host's size.
pub fn of_program(program: &Program, limits: &Limits, fusion: bool, target: &Target) -> Result<Vec<Source>> {
    let plan = Plan::new(&Partition::whole(program), fusion);
    let layout = Layout::new(&plan, limits, target, &mut |_, _, _| Ok(256))?;
    let mut sources = BTreeMap::new();
    for launch in all_launches(&plan, &layout, limits)? {
        let check = format!("static_assert(sizeof({}) == {});\n", launch.kernel, launch.arguments.len());
        let source = Source::new(&launch.kernel, target, &check);
        sources.insert(source.text.clone(), source);
    }
    Ok(sources.into_values().collect())
}

/// The kernel that repacks a format. It compiles only if the host has the sizes of its blocks and slabs right.
pub fn of_repacking(format: TensorType, target: &Target) -> Source {
    let (block, slab) = (format.block_bytes(), slab_bytes(format).unwrap_or(0));
    let checks = format!("static_assert(sizeof({format}) == {block} && {format}::Slab::BYTES == {slab});\n");
    Source::new(&Kernel::Repack(format), target, &checks)
}

/// A kernel that compiles only if each struct that the host shares with the kernels agrees with its twin.
pub fn of_shared_structs() -> Source {
    let (target, mut checks) = (Target::new(Tier::Wgmma, 1), String::new());
    for header in [
        "matmul/wgmma/matmul",
        "matmul/wgmma/matvec",
        "matmul/plain/matvec",
        "matmul/headroom",
        "attention/split",
        "attention/store",
        "experts/sort",
        "experts/collect",
        "weights/repack",
        "rowwise",
        "formats/f16",
        "recurrent/chunk",
        "recurrent/conv",
    ] {
        _ = writeln!(checks, "#include \"{header}.cuh\"");
    }
    let kernel = Kernel::Sample;
    let streaming = Streaming { warps: kernel.geometry(&target).threads / target.lanes - 1, blocks: 1 };
    for (name, bytes) in [
        ("ExpertTile", args::EXPERT_TILE_BYTES),
        ("CodeBlock", CacheType::Q8_0.bytes(8 * kv::GROUP)),
        ("Partial", args::PARTIAL_BYTES),
        ("EightTokens", EIGHT_TOKENS_BYTES),
        ("PlainMatvec<ToGlu<Silu>, F16>::Chunk", Dealing::CHUNK_BYTES),
        ("PlainMatvec<ToGlu<Silu>, F16>::Sums", Dealing::SUMS_BYTES),
        ("Ring<2>::Barriers", args::BARRIER_BYTES),
        ("Matvec<true, ToGlu<Silu>, F16>::Chunk", Streaming::CHUNK_BYTES),
        ("Matvec<true, ToGlu<Silu>, F16>::Sums", streaming.sums_bytes(&target)),
    ] {
        _ = writeln!(checks, "static_assert(sizeof({name}) == {bytes});");
    }
    checks += "using AnyRecurrence = Recurrence<DELTA, 1, 1, 1, 1, false>;\n";
    _ = writeln!(checks, "static_assert(NO_ROW == {} && NO_SLOT == {});", args::NO_ROW, args::NO_SLOT);
    for (rule, state_size) in [(Rule::Mamba2, 20), (Rule::Delta, 128), (Rule::Delta, 129)] {
        let shape = Recurrence { rule, heads: 6, head_size: 8, state_size, groups: 2, gated: false };
        _ = writeln!(checks, "static_assert(sizeof(Chunks<{shape}>::Chunk) == {});", shape.chunk_bytes(2, 6));
    }
    _ = writeln!(checks, "static_assert(DELTA_EPSILON == {:e}f);", Delta::EPSILON);
    Source::new(&kernel, &target, &(checks + &args::assertions()))
}
