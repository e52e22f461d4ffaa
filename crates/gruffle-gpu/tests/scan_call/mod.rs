//! The scan on a caller's buffers.

use cudarc::driver::{CudaContext, CudaSlice, DevicePtr};
use gruffle_core::ScanWeights;
use gruffle_core::bench::ScanSample;
use gruffle_gpu::Gpu;
use gruffle_gpu::standalone::{Scan, ScanBuffers};
use libtest_mimic::Failed;

const GUARD: usize = 1024;

fn shape(heads: usize, head_size: usize, state_size: usize, groups: usize) -> gruffle_core::Scan {
    gruffle_core::Scan { heads, head_size, state_size, groups }
}

fn load(gpu: &Gpu, sample: &ScanSample) -> gruffle_core::Result<Scan> {
    let ScanWeights { a, dt_bias, d } = &sample.weights;
    Scan::new(gpu, sample.shape, ScanWeights { a, dt_bias, d }, sample.lengths.iter().sum())
}

/// Takes the states through the sample, and returns the results.
fn exactly(sample: &ScanSample, states: &mut [f64]) -> Vec<f64> {
    let gruffle_core::Scan { heads, head_size, state_size, groups } = sample.shape;
    let ([x, dt, b, c], ScanWeights { a, dt_bias, d }) = (&sample.inputs, &sample.weights);
    let (width, rates) = (heads * head_size, a.len() / heads);
    let sequences = sample.lengths.iter().enumerate().flat_map(|(index, &length)| vec![index; length]);
    let mut results = Vec::new();
    for (token, sequence) in sequences.enumerate() {
        for (channel, state) in states.chunks_mut(state_size).skip(sequence * width).take(width).enumerate() {
            let (head, x) = (channel / head_size, f64::from(x[token * width + channel]));
            let group = (token * groups + head / (heads / groups)) * state_size;
            let step = f64::from(dt[token * heads + head] + dt_bias[head]).exp().ln_1p();
            let terms = state.iter_mut().enumerate().map(|(i, h)| {
                *h = *h * (step * f64::from(a[head * rates + i % rates])).exp()
                    + step * x * f64::from(b[group + i]);
                *h * f64::from(c[group + i])
            });
            results.push(terms.sum::<f64>() + f64::from(d[head]) * x);
        }
    }
    results
}

/// `actual` has guards around it.
fn check(actual: &[f32], expected: &[f64], tolerance: f64, case: &str) {
    assert!(actual[..GUARD].iter().chain(&actual[GUARD + expected.len()..]).all(|&x| x == 0.0), "{case}");
    let error: f64 = actual[GUARD..].iter().zip(expected).map(|(&a, e)| (f64::from(a) - e).powi(2)).sum();
    let error = error / expected.iter().map(|e| e * e).sum::<f64>();
    assert!(error < tolerance, "{case}: {error:e}");
}

/// Twice, so that the second call goes on from the states that the first left.
fn call_twice(gpu: &Gpu, sample: &ScanSample, tolerance: f64) -> Result<(), Failed> {
    let (mut scan, stream) = (load(gpu, sample)?, CudaContext::new(0)?.new_stream()?);
    let gruffle_core::Scan { heads, head_size, state_size, .. } = sample.shape;
    let mut expected_states = vec![0.0; sample.lengths.len() * heads * head_size * state_size];
    let inputs = sample.inputs.iter().map(|rows| stream.clone_htod(rows)).collect::<Result<Vec<_>, _>>()?;
    let guarded = |count: usize| stream.alloc_zeros::<f32>(count + 2 * GUARD);
    let (states, output) = (guarded(expected_states.len())?, guarded(sample.inputs[0].len())?);
    let at = |buffer: &CudaSlice<f32>, index: usize| buffer.device_ptr(&stream).0 + 4 * index as u64;
    let buffers = ScanBuffers {
        inputs: [0, 1, 2, 3].map(|index| at(&inputs[index], 0)),
        states: at(&states, GUARD),
        output: at(&output, GUARD),
    };
    let case = format!("{:?} over {:?}", sample.shape, sample.lengths);
    for _ in 0..2 {
        // SAFETY: the buffers have the sample's sizes, and the copies below wait for the stream.
        unsafe { scan.launch(buffers, &sample.lengths, stream.cu_stream().cast())? };
        check(&stream.clone_dtoh(&output)?, &exactly(sample, &mut expected_states), tolerance, &case);
        check(&stream.clone_dtoh(&states)?, &expected_states, tolerance, &case);
    }
    Ok(())
}

pub fn agrees_within_its_guards(gpu: &Gpu) -> Result<(), Failed> {
    let many = Vec::from_iter((0..70).map(|index| if index < 32 { 1 } else { index % 7 }));
    for (shape, tolerance) in [
        (shape(1024, 1, 16, 1), 1e-7),
        (shape(13, 1, 5, 1), 1e-7),
        (shape(6, 64, 128, 2), 5e-7),
        (shape(3, 7, 201, 1), 5e-7),
    ] {
        for lengths in [vec![1], vec![1, 1, 1], vec![300], vec![31, 0, 1, 130, 64], many.clone()] {
            call_twice(gpu, &gruffle_suite::scan_sample(shape, lengths), tolerance)?;
        }
    }
    Ok(())
}

pub fn refuses_bad_calls(gpu: &Gpu) -> Result<(), Failed> {
    let mut scan = load(gpu, &gruffle_suite::scan_sample(shape(8, 1, 4, 1), vec![4]))?;
    for (states, lengths, complaint) in [
        (256, [2, 3], "5 tokens"),
        (256, [usize::MAX; 2], "the limit is 4"),
        (260, [2, 2], "aligned"),
        (0, [2, 2], "aligned"),
    ] {
        let buffers = ScanBuffers { inputs: [256; 4], states, output: 256 };
        // SAFETY: each call is refused before it launches anything.
        let error = unsafe { scan.launch(buffers, &lengths, std::ptr::null_mut()) }.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    Ok(())
}
