//! The matmul and the scan on raw device addresses. `gruffle/torch.py` vouches for those.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use gruffle::Error;
use gruffle::gpu::{self, Gpu, HalfType, ScanBuffers, ScanShape, ScanWeights, TensorType};
use gruffle_gguf::Gguf;
use pyo3::prelude::*;

use crate::border::{self, Failure, Result};
use crate::log;

/// A matrix in host memory.
#[pyclass(frozen, module = "gruffle._native")]
pub struct Weights {
    weights: gpu::Weights,
    #[pyo3(get)]
    format: &'static str,
    #[pyo3(get)]
    rows: usize,
    #[pyo3(get)]
    columns: usize,
}

impl Weights {
    fn of_blocks(format: TensorType, rows: usize, columns: usize, blocks: &[u8]) -> Result<Self> {
        Ok(Self {
            weights: gpu::Weights::new(format, rows, columns, blocks)?,
            format: format.name(),
            rows,
            columns,
        })
    }
}

#[pymethods]
impl Weights {
    #[new]
    fn new(py: Python, format: &str, rows: usize, columns: usize, blocks: &[u8]) -> PyResult<Self> {
        border::released(py, || Self::of_blocks(parse_format(format)?, rows, columns, blocks))
    }

    #[staticmethod]
    fn from_gguf(py: Python, path: PathBuf, name: &str) -> PyResult<Self> {
        border::released(py, || {
            let file = Gguf::open(&path).map_err(Error::from)?;
            let missing = || Failure::invalid(format!("{} has no tensor `{name}`", path.display()));
            let tensor = file.tensor(name).ok_or_else(missing)?;
            Self::of_blocks(tensor.kind, tensor.rows(), tensor.columns(), &tensor.data)
        })
    }

    /// `floats` are the bytes of f32 numbers.
    #[staticmethod]
    fn quantize(py: Python, format: &str, rows: usize, columns: usize, floats: &[u8]) -> PyResult<Self> {
        border::released(py, || {
            let values = Vec::from_iter(floats.as_chunks().0.iter().copied().map(f32::from_ne_bytes));
            let format = parse_format(format)?;
            let weights = gpu::Weights::quantize(format, rows, columns, &values)?;
            Ok(Self { weights, format: format.name(), rows, columns })
        })
    }
}

fn parse_format(name: &str) -> Result<TensorType> {
    let known = TensorType::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(name));
    known
        .copied()
        .ok_or_else(|| Failure::invalid(format!("`{name}` is no GGUF format, such as Q4_K or Q8_0")))
}

/// Opens each GPU once, so that its matrices share their compiled kernels.
fn open(ordinal: usize) -> Result<Gpu> {
    static OPENED: Mutex<Vec<(usize, Gpu)>> = Mutex::new(Vec::new());
    log::start();
    gruffle_cli::respect_offline(false);
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, gpu)) = opened.iter().find(|(known, _)| *known == ordinal) {
        return Ok(gpu.clone());
    }
    let gpu = Gpu::open(ordinal)?;
    opened.push((ordinal, gpu.clone()));
    Ok(gpu)
}

#[pyclass(module = "gruffle._native")]
pub struct Matmul(gpu::Matmul);

#[pymethods]
impl Matmul {
    #[new]
    fn new(py: Python, weights: &Weights, ordinal: usize, max_tokens: usize) -> PyResult<Self> {
        border::released(py, || {
            let matmul = open(ordinal)?.matmul(&weights.weights, max_tokens)?;
            // A graph may capture the first call of any type.
            [HalfType::F16, HalfType::BF16].into_iter().try_for_each(|kind| matmul.prepare_half(kind))?;
            Ok(Self(matmul))
        })
    }

    fn launch(&mut self, input: u64, output: u64, tokens: usize, stream: usize) -> Result<()> {
        // SAFETY: the Python class has checked the tensors, and orders calls on different streams.
        border::caught(|| Ok(unsafe { self.0.launch(input, output, tokens, stream as *mut c_void) }?))
    }

    fn launch_half(
        &mut self,
        is_bf16: bool,
        input: u64,
        output: u64,
        biases: Option<u64>,
        tokens: usize,
        stream: usize,
    ) -> Result<()> {
        let (kind, stream) = (if is_bf16 { HalfType::BF16 } else { HalfType::F16 }, stream as *mut c_void);
        // SAFETY: the Python class has checked the tensors, and orders calls on different streams.
        border::caught(|| Ok(unsafe { self.0.launch_half(kind, input, output, biases, tokens, stream) }?))
    }
}

#[pyclass(module = "gruffle._native")]
pub struct Scan(gpu::Scan);

#[pymethods]
impl Scan {
    /// Without a head size, the scan is Mamba-1's. The weights are `a`, `dt_bias` and `d`.
    #[new]
    fn new(
        py: Python,
        weights: [Vec<f32>; 3],
        head_size: Option<usize>,
        state_size: usize,
        groups: usize,
        ordinal: usize,
        max_tokens: usize,
    ) -> PyResult<Self> {
        let [a, dt_bias, d] = &weights;
        let shape = match head_size {
            Some(head_size) => ScanShape::mamba2(d.len(), head_size, state_size, groups),
            None => ScanShape::mamba1(d.len(), state_size),
        };
        border::released(py, || {
            let weights = ScanWeights::new(shape, a, dt_bias, d)?;
            Ok(Self(open(ordinal)?.scan(&weights, max_tokens)?))
        })
    }

    fn launch(&mut self, addresses: [u64; 6], lengths: Vec<usize>, stream: usize) -> Result<()> {
        let [x, dt, b, c, states, output] = addresses;
        let buffers = ScanBuffers { x, dt, b, c, states, output };
        // SAFETY: the Python class has checked the tensors, and orders calls on different streams.
        border::caught(|| Ok(unsafe { self.0.launch(buffers, &lengths, stream as *mut c_void) }?))
    }
}
