//! The kernels' sources, as part of the program.

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}

/// The name by which each is included, and its text.
pub const HEADERS: &[(&str, &str)] = embed![
    "activation.cuh",
    "arch/mma.cuh",
    "arch/prelude.cuh",
    "arch/store.cuh",
    "arch/sync.cuh",
    "arch/warp.cuh",
    "arch/wgmma.cuh",
    "attention/cache.cuh",
    "attention/prompt.cuh",
    "attention/softmax.cuh",
    "attention/split.cuh",
    "attention/task.cuh",
    "formats/bf16.cuh",
    "formats/f16.cuh",
    "formats/f32.cuh",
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
    "matmul/input.cuh",
    "matmul/matmul.cuh",
    "matmul/matvec.cuh",
    "matmul/operand.cuh",
    "matmul/prepare.cuh",
    "matmul/schedule.cuh",
    "reduce.cuh",
    "ring.cuh",
    "rotation.cuh",
    "rowwise.cuh",
    "sample.cuh",
    "scaling.cuh",
    "step.cuh",
    "weights/codes.cuh",
    "weights/file.cuh",
    "weights/matrix.cuh",
    "weights/repack.cuh",
    "weights/scales.cuh",
    "weights/slab.cuh",
];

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
