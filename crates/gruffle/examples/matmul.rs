//! Multiplies Q4_K weights with buffers and a stream of the program's own: `cargo run --release --example matmul`.

use std::time::Instant;

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use gruffle::gpu::{Gpu, TensorType, Weights};

const ROWS: usize = 4096;
const COLUMNS: usize = 4096;
const TOKENS: usize = 2048;
const REPEATS: usize = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Gpu::open(0)?;
    let wave = |count: usize| (0..count).map(|i| (i as f32 * 0.37).sin()).collect::<Vec<_>>();
    let (values, activations) = (wave(ROWS * COLUMNS), wave(TOKENS * COLUMNS));
    let mut matmul = gpu.matmul(&Weights::quantize(TensorType::Q4_K, ROWS, COLUMNS, &values)?, TOKENS)?;

    let stream = CudaContext::new(0)?.new_stream()?;
    let input = stream.clone_htod(&activations)?;
    let mut output = stream.alloc_zeros::<f32>(TOKENS * ROWS)?;
    let (from, to) = (input.device_ptr(&stream).0, output.device_ptr_mut(&stream).0);
    stream.synchronize()?;

    let start = Instant::now();
    for _ in 0..REPEATS {
        // SAFETY: the buffers have these sizes, and the stream is waited for before anything is dropped.
        unsafe { matmul.launch(from, to, TOKENS, stream.cu_stream().cast())? };
    }
    stream.synchronize()?;
    let flops = (2 * ROWS * COLUMNS * TOKENS * REPEATS) as f64 / start.elapsed().as_secs_f64();

    let unquantized: f32 = values.iter().zip(&activations[..COLUMNS]).map(|(w, x)| w * x).sum();
    println!(
        "the first result is {:.1} ({unquantized:.1} before quantizing)",
        stream.clone_dtoh(&output)?[0]
    );
    println!("{:.0} TFLOP/s on {gpu:?}", flops / 1e12);
    Ok(())
}
