//! The check that a device works: compile real kernels, launch them, and compare with the reference.

use gruffle_core::{
    Backend, Batch, Error, Limits, ProgramBuilder, Reference, Result, Span, TensorType, Token, Want, formats,
};

pub fn run(backend: &dyn Backend) -> Result<()> {
    const TOKENS: usize = 2;
    let mut builder = ProgramBuilder::default();
    let x = builder.embed(&formats::random_tensor("table", &[256, TOKENS], TensorType::F32, 1.0, 1));
    let x = builder.select_outputs(x);
    let logits = builder.matmul(x, &formats::random_tensor("weight", &[256, 64], TensorType::Q4_0, 1.0, 2));
    let program = builder.finish(logits);
    let limits = Limits {
        tokens: TOKENS,
        sequences: 1,
        outputs: TOKENS,
        context: TOKENS,
        pages: 1,
        slots: 0,
        adjustments: 0,
    };
    let tokens = (0..TOKENS as u32).map(Token::Id).collect();
    let batch = Batch {
        spans: vec![Span {
            tokens,
            position: 0,
            pages: vec![0],
            slots: Default::default(),
            want: Want::Logits(TOKENS),
        }],
    };
    let logits = |backend: &dyn Backend| {
        let mut executable = backend.load(&program, limits)?;
        executable.submit(&batch)?;
        executable.collect().map(|outputs| outputs.logits)
    };
    let (actual, expected) = (logits(backend)?, logits(&Reference)?);
    let error: f32 = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let relative = f64::from(error / expected.iter().map(|x| x * x).sum::<f32>());
    match relative <= backend.precision().matmul_error() {
        true => Ok(()),
        false => Err(Error::Device(format!(
            "a test matmul came out wrong, with a squared error of {relative:.1e}"
        ))),
    }
}
