//! The emulator itself, on small kernels: it computes what the PTX ISA defines, and notices each kind of fault.

#![cfg(target_os = "linux")]

use std::path::Path;

use gruffle_core::{Tensor, TensorType};
use gruffle_emulator::{Emulator, HostCompiler};
use gruffle_gpu::compiler::{Compile, Unit};
use gruffle_gpu::driver::{Driver, Grid, Memory};
use gruffle_gpu::standalone::{HalfType, Matmul, Numbers};
use gruffle_gpu::{Target, Tier};
use half::{bf16, f16};

const TYPES: (&str, &str) = ("arch/types.cuh", include_str!("../../gruffle-gpu/kernels/arch/types.cuh"));
const SHARED_BYTES: u32 = 1000;

/// Runs `body` in blocks of two warps. It has `words`, their `count`, its thread `t` and `shared` words.
fn run_on(tier: &str, lanes: usize, blocks: u32, words: &[u32], body: &str) -> Result<Vec<u32>, String> {
    let source = format!(
        r#"#include "arch/types.cuh"
constexpr Tier TIER = {tier};
constexpr int LANES = {lanes};
#include "platform/store.cuh"
#include "platform/tensor.cuh"
#include "platform/warp.cuh"
struct Probe {{
  u32* words;
  i64 count;
  void run() const {{
    const int t = threadIdx.x;
    u32* shared = reinterpret_cast<u32*>(shared_memory());
    {body}
  }}
}};
ENTRY(probe, Probe)"#
    );
    let driver = Emulator::new(Target { lanes, ..Target::new(Tier::Dp4a, 1) });
    let unit = Unit { name: "probe", source: &source, headers: &[TYPES], arch: "", registers: 0 };
    let grid = Grid { blocks, threads: 2 * lanes as u32, shared_bytes: SHARED_BYTES, pdl: false };
    let mut words = words.to_vec();
    // SAFETY: the emulator catches what the kernel does wrong, and frees everything with the driver.
    let mut launch = || unsafe {
        let image =
            HostCompiler::find(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator"))?.image(&unit)?;
        let function = driver.function(driver.load_module(&image)?, c"probe", SHARED_BYTES)?;
        let (stream, address) =
            (driver.create_stream()?, driver.allocate(Memory::Device, 4 * words.len())?.unwrap());
        driver.upload(stream, address, bytemuck::cast_slice(&words))?;
        driver.launch(stream, function, grid, bytemuck::cast_slice(&[address, words.len() as u64]))?;
        driver.download(stream, address, bytemuck::cast_slice_mut(&mut words))
    };
    launch().map(|()| words).map_err(|error| error.to_string())
}

fn run(words: &[u32], body: &str) -> Vec<u32> {
    run_on("MMA", 32, 1, words, body).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn each_fault_is_an_error_that_names_the_kernel() {
    for (body, complaint) in [
        ("words[0] = words[count + 3];", "touched byte 272 of an allocation of 260 bytes"),
        ("words[count] = 0;", "wrote byte 260 of an allocation of 260 bytes"),
        ("words[-1] = 0;", "wrote byte -4 of an allocation"),
        ("*reinterpret_cast<u32*>(count) = 0;", "a misaligned access at kernel.cpp:13"),
        ("*reinterpret_cast<u32*>(4 * count) = 0;", "0x104, which is near no allocation"),
        ("words[0] = shared[252];", "touched byte 1008 of shared memory of 1000 bytes"),
        ("shared[250] = 0;", "wrote byte 1000 of shared memory"),
        ("__shared__ u32 some[63]; some[t] = 0;", "thread 63: an index beyond its array"),
        ("__shared__ u32 all[1 << 16]; words[t] = all[t]; all[t] = t;", "263144 bytes of shared memory"),
        ("auto* at = reinterpret_cast<float4*>(words + 2); at[0] = at[1];", "a misaligned access"),
        ("store_if(true, reinterpret_cast<Words<2>*>(words + 1), {});", "a misaligned access"),
        ("words[t] = 1u << t;", "a shift by more than"),
        ("if (t == 5) sync_warp(); __syncthreads();", "warp 0: deadlock"),
        ("ldmatrix_x2<false>(shared_memory() + 8);", "misaligned or not in shared memory"),
        ("ldmatrix_x2<false>(reinterpret_cast<u8*>(words));", "misaligned or not in shared memory"),
        ("cp_async(shared_memory() + 4, reinterpret_cast<u8*>(words));", "a misaligned asynchronous copy"),
        ("int sums[2] = {}; if (t != 3) mma_m8n8k16_s8(sums, 0, 0);", "needs a whole warp"),
    ] {
        let error = run_on("MMA", 32, 1, &[0; 65], body).expect_err(body);
        assert!(error.starts_with("probe failed") && error.contains(complaint), "{body}: {error}");
    }
}

#[test]
fn a_tier_lacks_later_instructions() {
    for (tier, body, complaint) in [
        ("DP4A", "int sums[2] = {}; mma_m8n8k16_s8(sums, 0, 0);", "came with Turing"),
        ("DP4A", "ldmatrix_x2<false>(shared_memory());", "came with Turing"),
        ("MMA_TURING", "int sums[4] = {}; mma_m16n8k32_s8(sums, words, 0, 0);", "came with Ampere"),
        ("MMA_TURING", "cp_async(shared_memory(), reinterpret_cast<u8*>(words));", "came with Ampere"),
    ] {
        let error = run_on(tier, 32, 1, &[0; 4], body).expect_err(body);
        assert!(error.contains(complaint), "{body}: {error}");
    }
}

#[test]
fn every_block_finds_garbage_in_shared_memory() {
    let body =
        "__shared__ u32 own[64]; words[64 * blockIdx.x + t] = own[t] & shared[t]; own[t] = shared[t] = 0;";
    assert_eq!(run_on("MMA", 32, 3, &[0; 192], body).unwrap(), [u32::MAX; 192]);
}

#[test]
fn a_missing_barrier_shows() {
    let pass = |[first, second]: [&str; 2], partner: u32| {
        let body =
            format!("shared[t] = t; {first}; words[t] = shared[t ^ {partner}]; {second}; shared[t] = -1;");
        run(&[0; 64], &body) == Vec::from_iter((0..64).map(|t| t ^ partner))
    };
    for (barrier, weaker, partner) in [("__syncthreads()", "sync_warp()", 32), ("sync_warp()", "", 1)] {
        assert!(pass([barrier, barrier], partner));
        assert!(!pass([weaker, barrier], partner) && !pass([barrier, weaker], partner));
    }
}

#[test]
fn a_copy_lands_at_its_wait_and_spoils_the_old_bytes_before() {
    let body = "if (t > 0) return;
        for (int i = 0; i < 2; ++i) {
          shared[4 * i] = 0;
          cp_async(shared_memory() + 16 * i, reinterpret_cast<u8*>(words)), cp_async_commit();
        }
        words[1] = shared[0];
        cp_async_wait<1>(), words[2] = shared[0], words[3] = shared[4];
        cp_async_wait<0>(), words[4] = shared[4];";
    assert_eq!(run(&[7; 5], body), [7, u32::MAX, 7, u32::MAX, 7]);
}

#[test]
fn lanes_shuffle_and_vote_at_both_widths() {
    let body = "u32* own = words + 4 * t;
        own[0] = shuffle_xor(u64(t) << 32, LANES - 1) >> 32, own[1] = shuffle<4>(t, 2);
        own[2] = warp_any(t == LANES - 1), own[3] = __syncthreads_count(t % 2);";
    for lanes in [32, 64] {
        let expected =
            (0..2 * lanes).flat_map(|t| [t ^ (lanes - 1), t / 4 * 4 + 2, u32::from(t < lanes), lanes]);
        let expected = Vec::from_iter(expected);
        assert_eq!(run_on("DP4A", lanes as usize, 1, &vec![9; expected.len()], body).unwrap(), expected);
    }
}

/// The kernels place each number by the formulas in the ISA's sections on matrix fragments.
#[test]
fn each_mma_multiplies_its_matrices() {
    let (a, b) = (|m, k| (m * 7 + k * 3) % 23 - 11, |k, n| (k * 5 + n * 11) % 19 - 9);
    for (call, sum, rows, depth) in [
        ("mma_m16n8k8_f16(sums, a[0], a[1], b[0])", "float", 16, 8),
        ("mma_m16n8k16_f16(sums, a, b[0], b[1])", "float", 16, 16),
        ("mma_m16n8k4_tf32(sums, a[0], a[1], b[0])", "float", 16, 4),
        ("mma_m8n8k16_s8(sums, a[0], b[0])", "int", 8, 16),
        ("mma_m16n8k16_s8(sums, a[0], a[1], b[0])", "int", 16, 16),
        ("mma_m16n8k32_s8(sums, a, b[0], b[1])", "int", 16, 32),
    ] {
        let each = if sum == "int" {
            4
        } else if call.contains("tf32") {
            1
        } else {
            2
        };
        let body = format!(
            "constexpr int EACH = {each};
            const int g = t % 32 / 4, quad = t % 4;
            const auto bits = [](int x, int i) {{
              if (EACH == 1) return __float_as_uint(x) | 0x1fff;
              return EACH == 4 ? u32(u8(x)) << i % 4 * 8 : round_f16(x) << i % 2 * 16;
            }};
            u32 a[4] = {{}}, b[2] = {{}};
            for (int i = 0; i < 4 * EACH; ++i) {{
              const int m = g + i / EACH % 2 * 8, k = quad * EACH + i % EACH + i / (2 * EACH) * 4 * EACH;
              a[i / EACH] |= bits((m * 7 + k * 3) % 23 - 11, i);
            }}
            for (int i = 0; i < 2 * EACH; ++i) {{
              const int k = quad * EACH + i % EACH + i / EACH * 4 * EACH;
              b[i / EACH] |= bits((k * 5 + g * 11) % 19 - 9, i);
            }}
            {sum} sums[4] = {{1, 1, 1, 1}};
            {call};
            for (int i = 0; i < 4; ++i) words[(g + i / 2 * 8) * 8 + 2 * quad + i % 2] = int(sums[i]);"
        );
        let product = |at: i32| 1 + (0..depth).map(|k| a(at / 8, k) * b(k, at % 8)).sum::<i32>();
        let expected = Vec::from_iter((0..rows * 8).map(|at| product(at).cast_unsigned()));
        assert_eq!(run(&[0; 128], &body)[..expected.len()], expected, "{call}");
    }
}

#[test]
fn ldmatrix_gives_each_lane_its_pair() {
    let body = "if (t >= 32) return;
        for (int i = t; i < 128; i += 32) reinterpret_cast<u16*>(shared)[i] = i;
        sync_warp();
        const u8* row = shared_memory() + (15 - t % 16) * 16;
        reinterpret_cast<Words<2>*>(words)[2 * t] = ldmatrix_x2<false>(row);
        reinterpret_cast<Words<2>*>(words)[2 * t + 1] = ldmatrix_x2<true>(row);";
    let element = |matrix: u32, row: u32, column: u32| (15 - 8 * matrix - row) * 8 + column;
    let expected = (0..32).flat_map(|lane| {
        let (g, first) = (lane / 4, lane % 4 * 2);
        let plain = [0, 1].map(|matrix| element(matrix, g, first) | element(matrix, g, first + 1) << 16);
        let transposed = [0, 1].map(|matrix| element(matrix, first, g) | element(matrix, first + 1, g) << 16);
        [plain, transposed].concat()
    });
    assert_eq!(run(&[0; 128], body), Vec::from_iter(expected));
}

#[test]
fn f16_conversions_are_exact() {
    let halves = Vec::from_iter((0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()));
    let wide = Vec::from_iter(halves.iter().map(|half| half.to_f32().to_bits()));
    let bits = Vec::from_iter(halves.iter().map(|half| u32::from(half.to_bits())));
    assert!(
        run(&bits, "for (int i = t; i < count; i += 64) words[i] = __float_as_uint(widen_f16(words[i]));")
            == wide
    );

    // Each f16, the point midway to the next, and the floats on both sides of that.
    let finite = halves.iter().filter(|half| half.is_finite());
    let floats = finite.flat_map(|half| {
        let midway =
            (half.to_f32() + f16::from_bits(half.to_bits() + 1).to_f32().clamp(-65536.0, 65536.0)) / 2.0;
        [half.to_f32(), midway.next_down(), midway, midway.next_up()]
    });
    let (floats, rounded): (Vec<_>, Vec<_>) =
        floats.map(|x| (x.to_bits(), u32::from(f16::from_f32(x).to_bits()))).unzip();
    assert!(
        run(&floats, "for (int i = t; i < count; i += 64) words[i] = round_f16(__uint_as_float(words[i]));")
            == rounded
    );
}

#[test]
fn a_standalone_matmul_reads_and_writes_both_kinds_of_halves() {
    const COLUMNS: usize = 20;
    #[repr(align(16))]
    struct Aligned<T>([T; 256]);

    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator");
    let gpu = gruffle_emulator::open(Target::new(Tier::Dp4a, 2), &cache).unwrap();
    // Sums of these are exact in f32, so only the last rounding shows.
    let number = |index: usize| (index * index % 61) as f32 - 30.0;
    let biases = Aligned(std::array::from_fn(|row| row as f32 / 8.0));
    for (kind, rows, tokens) in [(HalfType::F16, 7, 1), (HalfType::BF16, 18, 9)] {
        let round = |x| match kind {
            HalfType::F16 => f16::from_f32(x).to_bits(),
            HalfType::BF16 => bf16::from_f32(x).to_bits(),
        };
        let bytes = Vec::from_iter((0..rows * COLUMNS).flat_map(|index| number(index + 5).to_le_bytes()));
        let weights = Tensor::new("weights", &[COLUMNS, rows], TensorType::F32, bytes);
        let input = Aligned(std::array::from_fn(|index| round(number(index))));
        let mut output = Aligned([1_u16; 256]);
        let numbers = Numbers::Half { kind, biases: biases.0.as_ptr() as u64 };
        let buffers = [input.0.as_ptr() as u64, output.0.as_mut_ptr() as u64];
        let mut matmul = Matmul::new(&gpu, &weights, tokens).unwrap();
        // SAFETY: the emulator's memory is the host's, and the buffers are large enough.
        unsafe { matmul.launch(numbers, buffers, tokens, std::ptr::null_mut()) }.unwrap();
        let expected = std::array::from_fn(|index| {
            let [token, row] = [index / rows, index % rows];
            let products =
                (0..COLUMNS).map(|it| number(token * COLUMNS + it) * number(row * COLUMNS + it + 5));
            if token < tokens { round(products.sum::<f32>() + biases.0[row]) } else { 1 }
        });
        assert_eq!(output.0, expected, "{kind:?}");
    }
}
