//! The kernels' sources, embedded in the program.

use crate::target::{Platform, Target, Tier};

/// The headers that each vendor's folder provides. Only tiers with tensor cores need the last.
const PLATFORM: [&str; 5] = [
    "platform/scalar.cuh",
    "platform/store.cuh",
    "platform/sync.cuh",
    "platform/warp.cuh",
    "platform/tensor.cuh",
];

/// Each file's path below `kernels/`, and its text.
const HEADERS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/headers.rs"));

/// Each header's text, under the name by which this target's kernels include it.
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
    use super::*;

    #[test]
    fn only_arch_holds_assembly_conditions_and_tests_of_the_tier() {
        for (name, text) in HEADERS.iter().filter(|(name, _)| !name.starts_with("arch/")) {
            assert!(
                !["asm(", "asm volatile", "#if", "TIER"].iter().any(|word| text.contains(word)),
                "{name}"
            );
        }
    }

    #[test]
    fn folders_of_kernels_include_in_one_direction() {
        const ORDER: [&str; 10] = [
            "arch",
            "common",
            "weights",
            "formats",
            "elementwise",
            "sample",
            "attention",
            "matmul",
            "moe",
            "recurrent",
        ];
        let layer = |path: &str| match path.split(['/', '.']).next().unwrap() {
            "platform" | "tier" => 0,
            folder => ORDER.iter().position(|&known| known == folder).expect(path),
        };
        for (name, text) in HEADERS {
            for included in text.lines().filter_map(|line| line.strip_prefix("#include \"")) {
                assert!(layer(included) <= layer(name), "{name} includes {included}");
            }
        }
    }
}
