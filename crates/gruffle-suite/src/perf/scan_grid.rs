//! The selective scan alone, over a grid of lengths and sequence counts.

use super::benchmark::{Benchmark, ScanPoint};
use crate::cases::recurrent::{Decay, shape};

/// The tokens of each sequence, unless others are asked for.
pub const SCAN_LENGTHS: [usize; 5] = [1, 32, 128, 512, 1024];

/// Mamba-1 and Mamba-2, for 1, 2 and 8 sequences of each length.
pub fn scan_benchmarks(lengths: &[usize]) -> Vec<Benchmark> {
    let mut all = Vec::new();
    for (decay, shape) in
        [(Decay::PerElement, shape(1024, 1, 16, 1)), (Decay::PerHead, shape(48, 64, 128, 1))]
    {
        for (&tokens, sequences) in lengths.iter().flat_map(|tokens| [1, 2, 8].map(|count| (tokens, count))) {
            let mut benchmark = Benchmark::scan(decay, shape, tokens, sequences);
            benchmark.description += &format!(", {sequences} x {tokens}");
            benchmark.call = Some(ScanPoint { shape, tokens, sequences });
            all.push(benchmark);
        }
    }
    all
}
