//! Compiles the kernels for every family of GPUs, which needs none of them, and reads the assembler's report on
//! each kernel and its machine code. A sample runs by default, and the rest with `--ignored`.

#[allow(dead_code, reason = "the other test programs use the rest")]
mod common;
mod machine_code;

use std::collections::HashSet;
use std::process::ExitCode;

use gruffle_core::TensorType::{F32, IQ3_XXS, Q4_K, Q6_K, Q8_0};
use gruffle_core::formats::{SUPPORTED, can_quantize};
use gruffle_core::split::{ExpertCache, HostRates, Partition};
use gruffle_core::{
    Activation, Attention, CacheTypes, ExpertGroups, LatentHeads, Limits, Pairing, Program, ProgramBuilder,
    Reduction, Rope, RouteWeights, Runs, ScoreMod, Scoring, Tensor, TensorType,
};
use gruffle_gpu::compiler::{Compiler, Unit};
use gruffle_gpu::offline::{KernelSource, kernels_of, kernels_of_partition, repack_kernel};
use gruffle_gpu::target::{Chip, MemoryKind, Properties};
use gruffle_gpu::{Platform, Target, Tier};
use libtest_mimic::{Completion, Failed, Trial};
use machine_code::Listing;

const WIDTH: usize = 4096;
const LIMITS: Limits = Limits {
    tokens: 4096,
    sequences: 8,
    outputs: 8,
    context: 4096,
    pages: 64,
    window_pages: 64,
    slots: 0,
    adjustments: 0,
    drafts: 0,
};
const HEAD_SIZES: [usize; 4] = [256, 8, 64, 80];

/// The name, architecture and SM count of a GPU, and what its kernels must multiply with.
type Gpu = (&'static str, &'static str, usize, Instructions);

const GPUS: [Gpu; 14] = [
    ("H100", "sm_90a", 132, Instructions { int8: "HGMMA", f16: "HGMMA", dot: "HMMA.16816" }),
    ("GTX 1080", "sm_61", 20, DP4A),
    ("V100", "sm_70", 80, DP4A),
    ("GTX 1660", "sm_75", 22, DP4A),
    ("T4", "sm_75", 40, Instructions { int8: "IMMA.8816", f16: "HMMA.1688", ..MMA }),
    ("A100", "sm_80", 108, MMA),
    ("RTX 3090", "sm_86", 82, MMA),
    ("RTX 4090", "sm_89", 128, MMA),
    ("B200", "sm_100", 148, MMA),
    ("RTX 5090", "sm_120", 170, MMA),
    ("MI210", "gfx90a", 104, Instructions::dot("v_dot4c_i32_i8")),
    ("MI300X", "gfx942", 304, Instructions::dot("v_dot4c_i32_i8")),
    ("RX 6800", "gfx1030", 60, Instructions::dot("v_dot4c_i32_i8")),
    ("RX 7900 XTX", "gfx1100", 96, Instructions::dot("v_dot4_i32_iu8")),
];
const DP4A: Instructions = Instructions::dot("IDP.4A");
const MMA: Instructions = Instructions { int8: "IMMA.168", f16: "HMMA.16816", ..DP4A };

/// How the opcodes of products start. An empty one stands for plain arithmetic.
#[derive(Clone, Copy)]
struct Instructions {
    /// In a GEMM of quantized weights.
    int8: &'static str,
    /// In a GEMM of floats, and in prefill attention.
    f16: &'static str,
    /// In a GEMV of quantized weights.
    dot: &'static str,
}

impl Instructions {
    const fn dot(dot: &'static str) -> Self {
        Self { int8: dot, f16: "", dot }
    }

    /// The opcode that the kernel with this name must multiply with, if it is one that multiplies.
    fn of(self, name: &str) -> Option<&'static str> {
        match has_any(name, &["_Q", "_IQ", "FP4"]) {
            true if name.contains("Gemm") => Some(self.int8),
            true if name.contains("Gemv") => Some(self.dot),
            // Hopper's prefill comes here with heads too wide for wgmma.
            _ if name.contains("gruffle_PrefillAttention") && self.f16 == "HGMMA" => Some(MMA.f16),
            _ => has_any(name, &["Gemm", "PrefillAttention"]).then_some(self.f16),
        }
    }
}

/// The kernels that only stream through memory. Embed is not one: it picks a row apart.
const MEMORY_BOUND: &[&str] =
    &["Gemv", "NormToInt8", "NormToF16", "RmsNorm", "Binary", "Unary", "ApplyRope", "Select"];

fn has_any(name: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| name.contains(part))
}

/// The target that gruffle chooses for the GPU.
fn target((name, arch, sm_count, _): Gpu) -> Target {
    let chip = match arch.strip_prefix("sm_") {
        Some(number) => Chip::Nvidia(number.trim_end_matches('a').parse().unwrap()),
        None => Chip::Amd { arch: arch.into(), lanes: if arch.starts_with("gfx9") { 64 } else { 32 } },
    };
    let memory_kind = MemoryKind::Dedicated;
    let target =
        Properties { name: name.into(), chip, memory: 0, memory_kind, sm_count }.target(None).unwrap();
    assert_eq!(target.arch, arch);
    target
}

fn zeros(name: &str, kind: TensorType, shape: &[usize]) -> Tensor {
    Tensor::new(name, shape, kind, vec![0; kind.bytes(shape).unwrap()])
}

/// A layer that is as wide as an 8B model's, so that it gets the same tiles. Nothing reads its zeros.
fn layer(kind: TensorType, values: TensorType, head_size: usize) -> Program {
    let shape = Attention::new(32, 8, head_size);
    let rope = Rope::new(head_size, vec![1.0], Pairing::Adjacent);
    let gain = zeros("gain", F32, &[WIDTH]);
    let mut b = ProgramBuilder::default();
    let x = b.embed(&zeros("table", kind, &[WIDTH, 1]));
    let normed = b.rms_norm(x, &gain, 1e-5);
    let [q, k, v] = [("q", kind, shape.heads), ("k", kind, shape.kv_heads), ("v", values, shape.kv_heads)]
        .map(|(name, kind, heads)| b.matmul(normed, &zeros(name, kind, &[WIDTH, heads * head_size])));
    let [q, k] = [q, k].map(|x| b.rope(x, &rope));
    let attended = b.attention(q, k, v, shape);
    let update = b.matmul(attended, &zeros("output", kind, &[shape.heads * head_size, WIDTH]));
    let x = b.add(x, update);
    let normed = b.rms_norm(x, &gain, 1e-5);
    let [gate, up] = ["gate", "up"].map(|name| b.matmul(normed, &zeros(name, kind, &[WIDTH, WIDTH])));
    let product = b.glu(gate, up, Activation::Silu);
    let update = b.matmul(product, &zeros("down", kind, &[WIDTH, WIDTH]));
    let x = b.add(x, update);
    let x = b.select_outputs(x);
    let logits = b.matmul(x, &zeros("logits", kind, &[WIDTH, 101]));
    b.finish(logits)
}

/// Attention with the score mods of Gemma 2 and of Ministral 3, and latent attention before routing by groups.
fn rarer_ops() -> Program {
    let mut b = ProgramBuilder::default();
    let input = |b: &mut ProgramBuilder, width: usize| b.embed(&zeros(&format!("{width}"), F32, &[width, 1]));
    for (size, score_mod) in
        [(256, ScoreMod::SoftCap(50.0)), (128, ScoreMod::Temperature { growth: 0.1, period: 64 })]
    {
        let x = input(&mut b, size);
        b.attention(x, x, x, Attention { score_mod: Some(score_mod), ..Attention::new(1, 1, size) });
    }
    let [x, rope, latent, key_rope] = [20 * 192, 20 * 64, 512, 64].map(|width| input(&mut b, width));
    let q = LatentHeads { latent: b.head_matmul(x, &zeros("heads", Q8_0, &[192, 512, 20]), 20), rope };
    b.latent_attention(q, LatentHeads { latent, rope: key_rope }, Attention::latent(20, 512, 64));
    let (logits, numbers) = (input(&mut b, 256), zeros("numbers", F32, &[256]));
    let weights = RouteWeights { bias: &numbers, gain: &numbers };
    let route = b.route_by_groups(
        logits,
        weights,
        Scoring::NormalisedSigmoid,
        8,
        ExpertGroups { count: 8, chosen: 4 },
    );
    let [gate, up] =
        [(); 2].map(|()| b.expert_matmul(logits, route, &zeros("bank", Q4_K, &[256, 256, 256]), None));
    let gated = b.glu(gate, up, Activation::Silu);
    let parts = b.expert_matmul(gated, route, &zeros("bank", Q4_K, &[256, 256, 256]), None);
    let x = b.combine(parts, route);
    let x = b.select_outputs(x);
    b.finish(x)
}

/// Experts that fuse into a gated unit, and then some whose second scale does not fuse.
fn mixture(kind: TensorType, scoring: Scoring) -> Program {
    let (count, chosen, width) = (128, 8, 256);
    let numbers = zeros("numbers", F32, &[count]);
    let (bank, bias) = (zeros("bank", kind, &[width, width, count]), zeros("bias", F32, &[width, count]));
    let mut b = ProgramBuilder::default();
    let logits = b.embed(&numbers);
    let route = b.route(logits, RouteWeights { bias: &numbers, gain: &numbers }, scoring, chosen);
    let x = b.embed(&zeros("table", F32, &[width, 1]));
    let [gate, up] = [(); 2].map(|()| b.expert_matmul(x, route, &bank, None));
    let gated = b.glu(gate, up, Activation::Silu);
    let parts = b.expert_matmul(gated, route, &bank, Some(&bias));
    let parts = (0..2).fold(parts, |parts, _| b.expert_scale(parts, route, &numbers));
    let x = b.combine(parts, route);
    let x = b.select_outputs(x);
    b.finish(x)
}

/// A block with each prologue, and with experts that fuse whole beside a dense branch.
fn fused_block(kind: TensorType) -> Program {
    let (count, hidden) = (256, 256);
    let [gain, numbers] =
        [("gain", WIDTH / 2), ("numbers", count)].map(|(name, size)| zeros(name, F32, &[size]));
    let width = gain.columns();
    let mut b = ProgramBuilder::default();
    let norm = |b: &mut ProgramBuilder, x| b.rms_norm(x, &gain, 1e-5);
    let [x, gate] = [(); 2].map(|()| b.embed(&zeros("table", F32, &[width, 1])));
    let normed = b.group_norm(x, &zeros("groups", F32, &[128, width / 128]), 1e-5);
    let gated = b.glu(gate, normed, Activation::Silu);
    let update = b.matmul(gated, &zeros("output", kind, &[width, width]));
    let update = norm(&mut b, update);
    let x = b.add(x, update);

    b.mark_layer();
    let normed = norm(&mut b, x);
    let [gate, up] = [(); 2].map(|()| b.matmul(normed, &zeros("gate", kind, &[width, hidden])));
    let gated = b.glu(gate, up, Activation::Gelu);
    let dense = b.matmul(gated, &zeros("down", kind, &[hidden, width]));
    let logits = b.matmul(normed, &zeros("router", F32, &[width, count]));
    let route = b.route(logits, RouteWeights { bias: &numbers, gain: &numbers }, Scoring::Softmax, 8);
    let [gate, up] = [(); 2]
        .map(|()| b.expert_matmul(normed, route, &zeros("gates", kind, &[width, hidden, count]), None));
    let gated = b.glu(gate, up, Activation::ClampedSilu);
    let parts = b.expert_matmul(gated, route, &zeros("downs", kind, &[hidden, width, count]), None);
    let routed = b.combine(parts, route);
    let [dense, routed] = [dense, routed].map(|x| norm(&mut b, x));
    let update = b.add(dense, routed);
    let update = norm(&mut b, update);
    let x = b.add(x, update);
    b.mark_layer();

    let normed = norm(&mut b, x);
    let next = b.matmul(normed, &zeros("next", kind, &[width, width]));
    let next = b.soft_cap(next, 30.0);
    let logits = b.select_outputs(next);
    b.finish(logits)
}

/// A vision encoder's layer, with every op that only encoders have.
fn encoder(head_size: usize) -> Program {
    let shape = Attention { lookahead: Attention::WHOLE_SPAN, ..Attention::new(16, 16, head_size) };
    let width = shape.widths()[0];
    let rope = Rope { axes: vec![1], ..Rope::new(head_size, vec![1.0], Pairing::Halves) };
    let [gain, matrix] = [zeros("gain", F32, &[width]), zeros("matrix", F32, &[width, width])];
    let mut b = ProgramBuilder::default();
    let x = b.embed_at(&matrix, 0);
    let x = b.given(Runs { start: 0, length: width, period: width }, Some(x));
    let x = b.layer_norm(x, &gain, &gain, 1e-5);
    let q = b.rope(x, &rope);
    let x = b.encoder_attention([q, x, x], shape);
    let x = b.activate(x, Activation::UngatedExactGelu);
    let x = b.matmul(x, &matrix);
    let x = b.clamp(x, -1.0, 1.0);
    let [first, mean] = [Reduction::First, Reduction::Mean].map(|reduction| b.pool(x, reduction));
    let both = b.concat(first, mean);
    b.finish(both)
}

/// Every kernel of a target, each with whether it is in the sample.
///
/// The sample has each kind of kernel, in its forms with the fewest registers to spare. Hopper's has every format
/// without a codebook and every head size. The other GPUs take those in turn, so that between them they have them
/// all too.
///
/// Listing takes time, so most kernels of the formats with a codebook come only with `rare`.
fn kernels(target: &Target, turn: usize, rare: bool) -> Vec<(KernelSource, bool)> {
    let of = |kind, values, head_size, fusion| {
        kernels_of(&layer(kind, values, head_size), &LIMITS, fusion, target).unwrap()
    };
    let is_hopper = target.tier == Tier::Wgmma;
    let has_turn = |index: usize, count: usize| is_hopper || index == turn % count;
    let usual = of(Q4_K, Q6_K, 128, true);
    let tokens = |source: &KernelSource| {
        source.name.strip_prefix("gruffle_Int8Gemm_")?.split('_').nth(1)?.parse().ok()
    };
    let widest: usize = usual.iter().filter_map(tokens).max().unwrap_or(0);
    let (widest_fused, widest_residual) =
        (format!("_{widest}_ToAttention"), format!("_{widest}_ToRows_true"));

    let mut all = Vec::new();
    let [mut wanted, mut matched] = [(); 2].map(|()| HashSet::new());
    let mut add = |sources: Vec<KernelSource>, sampled: bool, parts: &[&str]| {
        let is_named = |part: &&str| sources.iter().any(|source| source.name.contains(part));
        matched.extend(parts.iter().copied().filter(is_named).map(String::from));
        wanted.extend(parts.iter().copied().filter(|_| sampled).map(String::from));
        let in_sample: Vec<_> =
            sources.iter().map(|source| sampled && has_any(&source.name, parts)).collect();
        all.extend(sources.into_iter().zip(in_sample));
    };
    let each_kind = [
        &widest_fused,
        "Row_PlainRows_ToAttention",
        "PrefillAttention",
        "DecodeAttention",
        "NormToInt8",
        "SurveyLogits",
        "Draw",
    ];
    add(usual, true, if is_hopper { &[""] } else { &each_kind });
    let has_elementwise = ["sm_90a", "sm_61", "sm_120", "gfx90a"].contains(&target.arch);
    add(
        of(Q4_K, Q4_K, 128, false),
        has_elementwise,
        &["RmsNorm", "Binary", "ApplyRope", "StoreHeads", "Select"],
    );
    for (index, head_size) in HEAD_SIZES.into_iter().enumerate() {
        add(
            of(Q4_K, Q4_K, head_size, true),
            has_turn(index, HEAD_SIZES.len()),
            &["PrefillAttention", "DecodeAttention"],
        );
    }
    // RDNA's compiler is the first to move the sums of so wide a head into memory.
    add(
        of(Q4_K, Q4_K, 512, true),
        is_hopper || target.arch == "gfx1100",
        &["PrefillAttention", "DecodeAttention", "StoreHeads"],
    );
    let of_encoder = |head_size| kernels_of(&encoder(head_size), &LIMITS, true, target).unwrap();
    let encoder_parts = ["PrefillAttention", "StoreHeads", "LayerNorm", "Pool", "Given", "NormToF16_2"];
    add(of_encoder(72), is_hopper, &encoder_parts);
    add(of_encoder(256), is_hopper || target.arch == "gfx1100", &["PrefillAttention"]);
    let rarer = kernels_of(&rarer_ops(), &LIMITS, true, target).unwrap();
    add(rarer, is_hopper, &["LatentLayout", "HeadSelector", "ScoreMod_SoftCap", "ScoreMod_Temperature"]);
    let of_experts = |kind, scoring| kernels_of(&mixture(kind, scoring), &LIMITS, true, target).unwrap();
    let widest_experts = match is_hopper {
        true => "_256_ToGlu_Silu".into(),
        false => format!("_{widest}_ToGatedRows"),
    };
    let moe_parts = [
        "Route",
        "Unsort",
        "ScaleByExpert",
        "Combine",
        "ExpertSelector",
        if is_hopper { "NormToF16_1_true" } else { "GatherByExpert" },
        "SortByExpert",
        &widest_experts,
    ];
    add(of_experts(Q4_K, Scoring::Softmax), has_elementwise, &moe_parts);
    let fused = |kind| kernels_of(&fused_block(kind), &LIMITS, true, target).unwrap();
    add(
        fused(Q4_K),
        has_elementwise,
        &["ResidualRows", "KBlock_GatedRows", "CombineSelector", "_64_ToGlu_Clamped"]
            [..3 + usize::from(is_hopper)],
    );
    let rates = HostRates { bus_bytes: 1, read_bytes: 1, products: 1 };
    let cached = Partition::cached(&fused_block(Q4_K), ExpertCache { layers: 1, bytes: 0, rates });
    let cache_parts = ["PostMisses", "AddMisses", "MoveWords"];
    add(kernels_of_partition(&cached, &LIMITS, true, target).unwrap(), has_elementwise, &cache_parts);
    if rare {
        for &kind in SUPPORTED {
            add(fused(kind), false, &[]);
            add(of_experts(kind, Scoring::NormalisedSigmoid), false, &[]);
        }
        add(of_experts(Q4_K, Scoring::Sigmoid), false, &[]);
    }
    let coded_parts = if is_hopper { &["KvLayout"] } else { &["DecodeAttention"] };
    for head_size in [128, 64, 256, 512].into_iter().take(if rare { 4 } else { 1 }) {
        let coded = layer(Q4_K, Q4_K, head_size).with_cache_types(CacheTypes::Q8_0).unwrap();
        let sources = kernels_of(&coded, &LIMITS, true, target).unwrap();
        add(sources, has_elementwise && head_size == 128, coded_parts);
    }
    let common_formats = SUPPORTED.iter().filter(|&&kind| can_quantize(kind)).count();
    for (index, &kind) in SUPPORTED.iter().enumerate() {
        // The formats with a codebook share their code, and this one has the most of it.
        let stands_for_codebooks = kind == IQ3_XXS && (is_hopper || target.arch == "gfx90a");
        let has_layer = rare || can_quantize(kind) || stands_for_codebooks;
        let mut sources = if has_layer { of(kind, kind, 128, true) } else { Vec::new() };
        sources.push(repack_kernel(kind, target));
        let products = match is_hopper {
            true => &["Row_PlainRows_ToGlu", ["128_256_ToGlu", "256_32_ToGlu"][index % 2]][..],
            false => &["PlainRows_ToRows_true", &widest_residual, "NormToF16_1"],
        };
        let parts = [products, &["Embed", "Repack"]].concat();
        match can_quantize(kind) {
            true => add(sources, has_turn(index, common_formats), &parts),
            false if stands_for_codebooks => add(sources, true, &parts),
            false => add(sources, is_hopper, &["Repack"]),
        }
    }
    // The sample would shrink unseen if a kernel were renamed. Each tier lacks the other's kernel of activations.
    let missing = Vec::from_iter(wanted.difference(&matched).filter(|part| !part.starts_with("NormTo")));
    assert!(missing.is_empty(), "no kernel for {} is named {missing:?}", target.arch);
    all.sort_by_key(|&(_, sampled)| !sampled);
    let mut seen = HashSet::new();
    all.retain(|(source, _)| seen.insert(source.unit().source.to_owned()));
    all
}

/// Each product is the instruction meant for it, and no lesser one has crept in beside it.
fn check_products(listing: &Listing, expected: &str) -> Result<(), Failed> {
    let products = listing.products();
    let agree = products.iter().all(|opcode| opcode.starts_with(expected))
        && products.is_empty() == expected.is_empty();
    if agree { Ok(()) } else { Err(format!("expected {expected:?}, and found {products:?}").into()) }
}

/// A forced tier runs on a card with more shared memory than its own, so only this shows a kernel that takes too much.
fn check_shared_memory(log: &str, source: &KernelSource, target: Target) -> Result<(), Failed> {
    let figure = match target.platform {
        Platform::Cuda => log.split_once(" bytes smem").and_then(|(before, _)| before.rsplit(' ').next()),
        Platform::Hip => {
            log.split_once("LDS Size [bytes/block]: ").and_then(|(_, after)| after.split(' ').next())
        }
    };
    let bytes = figure.map_or(Ok(0), str::parse::<usize>)? + source.shared_bytes;
    if bytes <= target.shared_bytes {
        Ok(())
    } else {
        Err(format!("a block takes {bytes} bytes of shared memory").into())
    }
}

fn check(
    compiler: &Compiler,
    source: &KernelSource,
    target: Target,
    instructions: Instructions,
) -> Result<Completion, Failed> {
    let Target { platform, arch, .. } = target;
    let compiled = compiler.compile(&source.unit())?;
    common::check_report(&compiled.log, platform)?;
    check_shared_memory(&compiled.log, source, target)?;
    let products = instructions.of(&source.name);
    let streams = arch == "sm_120" && has_any(&source.name, MEMORY_BOUND);
    if products.is_none() && !streams {
        return Ok(Completion::Completed);
    }
    with_listing(&compiled.image, platform, |listing| {
        products.map_or(Ok(()), |expected| check_products(listing, expected))?;
        if streams { Ok(listing.check_loads()?) } else { Ok(()) }
    })
}

fn with_listing(
    image: &[u8],
    platform: Platform,
    test: impl FnOnce(&Listing) -> Result<(), Failed>,
) -> Result<Completion, Failed> {
    common::given("disassemblers", &machine_code::DISASSEMBLERS, |()| {
        test(&Listing::of(image, platform)?).map(|()| Completion::Completed)
    })
}

/// The checks tell a good kernel from a bad one.
fn planted_faults_are_found(compiler: &Compiler) -> Result<Completion, Failed> {
    let compile = |load: &str| {
        let source = format!(
            r#"extern "C" __global__ void run(const float* x, float* y, int stride, int count) {{
                 _Pragma("unroll 1") for (int first = threadIdx.x; first < count; first += 8 * stride) {{
                   float values[8];
                   _Pragma("unroll") for (int i = 0; i < 8; ++i) {load};
                   _Pragma("unroll") for (int i = 0; i < 8; ++i) y[first + i * stride] = values[i];
                 }}
               }}"#
        );
        compiler.compile(&Unit {
            name: "planted",
            source: &source,
            headers: &[],
            arch: "sm_120",
            registers: 64,
        })
    };
    let together = compile("values[i] = x[first + i * stride]")?.image;
    let one_by_one = compile("y[i] = values[i] = x[first + i * stride]")?.image;
    with_listing(&together, Platform::Cuda, |listing| {
        listing.check_loads()?;
        assert!(check_products(listing, "IDP.4A").is_err());
        assert!(Listing::of(&one_by_one, Platform::Cuda)?.check_loads().unwrap_err().contains("1 of 8"));
        Ok(())
    })
}

/// Two pointers of one size trade places in a kernel's struct, which leaves its size as it was.
fn swapped_arguments_do_not_compile(compiler: &Compiler) -> Result<(), Failed> {
    let source = repack_kernel(F32, &Target::new(Tier::Wgmma, 1));
    let unit = source.unit();
    let (name, text) =
        *unit.headers.iter().find(|(name, _)| *name == "weights/repack.cuh").ok_or("no header")?;
    let mut lines: Vec<_> = text.lines().collect();
    let [rows, slabs] = ["const u8* rows;", "u8* slabs;"]
        .map(|field| lines.iter().position(|line| line.trim_start().starts_with(field)).unwrap());
    lines.swap(rows, slabs);
    let swapped = lines.join("\n");
    let headers: Vec<_> = unit
        .headers
        .iter()
        .map(|&header| if header.0 == name { (name, &*swapped) } else { header })
        .collect();
    let error = compiler.compile(&Unit { headers: &headers, ..unit }).unwrap_err().to_string();
    assert!(error.contains("the host has slabs elsewhere"), "{error}");
    Ok(())
}

fn main() -> ExitCode {
    let arguments = libtest_mimic::Arguments::from_args();
    let rare = arguments.ignored || arguments.include_ignored;
    let mut trials = Vec::new();
    for (turn, gpu) in GPUS.into_iter().enumerate() {
        let target = target(gpu);
        let (need, compiler) = common::compiler_of(target.platform);
        trials.extend(kernels(&target, turn, rare).into_iter().map(|(source, sampled)| {
            let name = format!("{}::{}::{}", target.arch, target.tier, source.name);
            let test =
                move || common::given(need, compiler, |compiler| check(compiler, &source, target, gpu.3));
            Trial::ignorable_test(name, test).with_ignored_flag(!sampled)
        }));
    }
    trials.push(Trial::ignorable_test("planted_faults_are_found", || {
        common::given("nvrtc", &common::NVRTC, planted_faults_are_found)
    }));
    trials.push(common::with_nvrtc("swapped_arguments_do_not_compile", swapped_arguments_do_not_compile));
    common::run(trials)
}
