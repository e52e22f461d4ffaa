//! The kernels' sources, as part of the program.

use crate::target::{Platform, Target, Tier};

/// What a platform provides. Only tiers with tensor cores need the last.
const PLATFORM: [&str; 5] = [
    "platform/scalar.cuh",
    "platform/store.cuh",
    "platform/sync.cuh",
    "platform/warp.cuh",
    "platform/tensor.cuh",
];

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}

/// The path of each, and its text.
const HEADERS: &[(&str, &str)] = embed![
    "activation.cuh",
    "arch/cores.cuh",
    "arch/cuda/scalar.cuh",
    "arch/cuda/store.cuh",
    "arch/cuda/sync.cuh",
    "arch/cuda/tensor.cuh",
    "arch/cuda/warp.cuh",
    "arch/halves.cuh",
    "arch/hip/scalar.cuh",
    "arch/hip/store.cuh",
    "arch/hip/sync.cuh",
    "arch/hip/warp.cuh",
    "arch/hopper.cuh",
    "arch/prelude.cuh",
    "arch/sync.cuh",
    "arch/tiers/dp4a.cuh",
    "arch/tiers/mma.cuh",
    "arch/tiers/register_copy.cuh",
    "arch/tiers/scalar_floats.cuh",
    "arch/tiers/tensor_operands.cuh",
    "arch/tiers/turing.cuh",
    "arch/types.cuh",
    "arch/warp.cuh",
    "arch/wgmma.cuh",
    "attention/attending.cuh",
    "attention/bulk_feed.cuh",
    "attention/cache.cuh",
    "attention/codes.cuh",
    "attention/plain_feed.cuh",
    "attention/plain_prompt.cuh",
    "attention/softmax.cuh",
    "attention/split.cuh",
    "attention/store.cuh",
    "attention/task.cuh",
    "attention/tile_feed.cuh",
    "attention/wgmma_prompt.cuh",
    "experts/collect.cuh",
    "experts/route.cuh",
    "experts/schedule.cuh",
    "experts/sort.cuh",
    "formats/bf16.cuh",
    "formats/f16.cuh",
    "formats/f32.cuh",
    "formats/iq1_m.cuh",
    "formats/iq1_s.cuh",
    "formats/iq2_s.cuh",
    "formats/iq2_xs.cuh",
    "formats/iq2_xxs.cuh",
    "formats/iq3_s.cuh",
    "formats/iq3_xxs.cuh",
    "formats/iq4_nl.cuh",
    "formats/iq4_xs.cuh",
    "formats/mxfp4.cuh",
    "formats/nvfp4.cuh",
    "formats/q2_k.cuh",
    "formats/q3_k.cuh",
    "formats/q4_0.cuh",
    "formats/q4_1.cuh",
    "formats/q4_k.cuh",
    "formats/q5_0.cuh",
    "formats/q5_1.cuh",
    "formats/q5_k.cuh",
    "formats/q6_k.cuh",
    "formats/q8_0.cuh",
    "matmul/epilogues.cuh",
    "matmul/headroom.cuh",
    "matmul/input.cuh",
    "matmul/operand.cuh",
    "matmul/plain/matmul.cuh",
    "matmul/plain/matvec.cuh",
    "matmul/plain/operand.cuh",
    "matmul/plain/quantize.cuh",
    "matmul/prepare.cuh",
    "matmul/schedule.cuh",
    "matmul/wgmma/glu.cuh",
    "matmul/wgmma/matmul.cuh",
    "matmul/wgmma/matvec.cuh",
    "ranks.cuh",
    "recurrent/chunk.cuh",
    "recurrent/chunk_scan.cuh",
    "recurrent/conv.cuh",
    "recurrent/cut.cuh",
    "recurrent/elements.cuh",
    "recurrent/group_norm.cuh",
    "recurrent/plain_scan.cuh",
    "recurrent/recurrence.cuh",
    "recurrent/run_scan.cuh",
    "recurrent/spans.cuh",
    "recurrent/step.cuh",
    "reduce.cuh",
    "ring.cuh",
    "rotation.cuh",
    "rowwise.cuh",
    "sample.cuh",
    "scaling.cuh",
    "step.cuh",
    "weights/as_bytes.cuh",
    "weights/as_halves.cuh",
    "weights/byte_codes.cuh",
    "weights/file.cuh",
    "weights/half_codes.cuh",
    "weights/indexed_codes.cuh",
    "weights/indexed_scales.cuh",
    "weights/indexed_slab.cuh",
    "weights/lane_bits.cuh",
    "weights/matrix.cuh",
    "weights/repack.cuh",
    "weights/scales.cuh",
    "weights/slab.cuh",
];

/// The names by which a target's kernels include them, and their texts.
pub fn headers(target: &Target) -> Vec<(&'static str, &'static str)> {
    let folder = match target.platform {
        Platform::Cuda => "arch/cuda/",
        Platform::Hip => "arch/hip/",
    };
    let tier = match target.tier {
        Tier::Wgmma | Tier::Mma => "arch/tiers/mma.cuh",
        Tier::MmaTuring => "arch/tiers/turing.cuh",
        Tier::Dp4a => "arch/tiers/dp4a.cuh",
    };
    let name = |path: &'static str| match path.strip_prefix(folder) {
        Some(file) => {
            PLATFORM.into_iter().find(|name| name.ends_with(file)).expect("platforms have the same files")
        }
        None if path == tier => "tier.cuh",
        None => path,
    };
    HEADERS.iter().map(|&(path, text)| (name(path), text)).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn count_files(folder: &Path) -> usize {
        let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| if path.is_dir() { count_files(&path) } else { 1 }).sum()
    }

    #[test]
    fn every_file_is_embedded() {
        assert_eq!(count_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels")), HEADERS.len());
    }

    #[test]
    fn only_arch_holds_assembly_and_conditions() {
        for (name, text) in HEADERS.iter().filter(|(name, _)| !name.starts_with("arch/")) {
            assert!(!["asm(", "asm volatile", "#if"].iter().any(|word| text.contains(word)), "{name}");
        }
    }
}
