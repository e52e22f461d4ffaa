//! A cache of experts that is too small, against the reference and against the CPU alone.

use std::path::Path;

use gruffle::Model;
use gruffle_core::split::{ExpertCache, HostRates, Miss};
use gruffle_core::{
    Activation, Backend, Batch, Executable, Extras, Limits, Precision, Program, ProgramBuilder, Reference,
    RouteWeights, Runs, SampleParams, Scoring, Slots, Span, Tensor, TensorType, Token, Want, formats,
    split_mix,
};
use gruffle_cpu::Cpu;
use gruffle_gpu::Gpu;
use libtest_mimic::{Failed, Trial};

use super::{GPUS, common, error, results};

const WIDTH: usize = 256;
const EXPERTS: usize = 12;
/// A token goes to the expert of its id, and with less weight to this many further on.
const SECOND: usize = 5;
const LIMITS: Limits = Limits {
    tokens: 40,
    sequences: 12,
    outputs: 40,
    context: 64,
    pages: 12,
    window_pages: 0,
    slots: 0,
    adjustments: 0,
    drafts: 0,
};
/// An upload takes as long as the CPU does for two tokens, so that a long step has work for both.
const RATES: HostRates = HostRates { bus_bytes: 10, read_bytes: 100, products: 40 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Gated,
    /// Gate and up are one tensor, and each matrix has scales.
    Stacked,
    Biased,
    Ungated,
}

pub const USUAL_FORMS: [Form; 2] = [Form::Gated, Form::Biased];
const FORMS: [Form; 4] = [Form::Gated, Form::Stacked, Form::Biased, Form::Ungated];

fn random(name: String, kind: TensorType, shape: &[usize], size: f32) -> Tensor {
    let seed = name.bytes().fold(0, |seed, byte| split_mix(seed, byte.into()));
    let number = |index| size * (split_mix(seed, index) as i32 as f32 / i32::MAX as f32);
    tensor(name, kind, shape, &Vec::from_iter((0..shape.iter().product::<usize>() as u64).map(number)))
}

fn tensor(name: String, kind: TensorType, shape: &[usize], numbers: &[f32]) -> Tensor {
    let mut bytes = vec![0; kind.bytes(shape).unwrap()];
    formats::quantize(kind, numbers, &mut bytes).unwrap();
    Tensor::new(name, shape, kind, bytes)
}

fn inputs() -> Tensor {
    random("inputs".into(), TensorType::F32, &[WIDTH, EXPERTS], 2.0)
}

/// A layer of each form. A table holds the routers' logits, so that rounding changes no route.
fn program(forms: &[Form], kind: TensorType, has_residual: bool) -> Program {
    let floats =
        |name: &str, shape: &[usize], numbers: &[f32]| tensor(name.into(), TensorType::F32, shape, numbers);
    let logit = |index: usize| match (index + EXPERTS - index / EXPERTS) % EXPERTS {
        0 => 2.0,
        SECOND => 1.0,
        _ => 0.0,
    };
    let [zeros, ones] = [0.0, 1.0].map(|it| floats(&it.to_string(), &[EXPERTS], &[it; EXPERTS]));
    let mut b = ProgramBuilder::default();
    let mut x = b.embed(&inputs());
    let logits =
        b.embed(&floats("logits", &[EXPERTS; 2], &Vec::from_iter((0..EXPERTS * EXPERTS).map(logit))));
    for &form in forms {
        b.mark_layer();
        let route = b.route(logits, RouteWeights { bias: &zeros, gain: &ones }, Scoring::Softmax, 2);
        let linear = |b: &mut ProgramBuilder, x, name: &str, rows| {
            let small = |what, shape: &[usize]| {
                random(format!("{form:?} {name} {what}"), TensorType::F32, shape, 1.0)
            };
            let weight = random(format!("{form:?} {name}"), kind, &[WIDTH, rows, EXPERTS], 0.15);
            let bias = (form == Form::Biased).then(|| small("bias", &[rows, EXPERTS]));
            let parts = b.expert_matmul(x, route, &weight, bias.as_ref());
            if form == Form::Stacked {
                b.expert_scale(parts, route, &small("scales", &[EXPERTS]))
            } else {
                parts
            }
        };
        let gain = random("gain".into(), TensorType::F32, &[WIDTH], 2.0);
        let input = if has_residual { b.rms_norm(x, &gain, 1e-5) } else { x };
        let gated = match form {
            Form::Stacked => {
                let both = linear(&mut b, input, "both", 2 * WIDTH);
                let [gate, up] =
                    [0, WIDTH].map(|start| b.columns(both, Runs { start, length: WIDTH, period: 2 * WIDTH }));
                b.glu(gate, up, Activation::Gelu)
            }
            Form::Ungated => {
                let up = linear(&mut b, input, "up", WIDTH);
                b.activate(up, Activation::Relu)
            }
            Form::Gated | Form::Biased => {
                let [gate, up] = ["gate", "up"].map(|name| linear(&mut b, input, name, WIDTH));
                b.glu(gate, up, if form == Form::Biased { Activation::ClampedSilu } else { Activation::Silu })
            }
        };
        let parts = linear(&mut b, gated, "down", WIDTH);
        let sum = b.combine(parts, route);
        x = if has_residual { b.add(x, sum) } else { sum };
    }
    b.mark_layer();
    let result = b.select_outputs(x);
    b.finish(result)
}

fn span(page: usize, tokens: impl IntoIterator<Item = usize>, want: Want) -> Span {
    Span {
        tokens: tokens.into_iter().map(|token| Token::Id((token % EXPERTS) as u32)).collect(),
        position: 0,
        pages: vec![page as u32],
        window_pages: Vec::new(),
        slots: Slots::default(),
        long_rope: false,
        drafts: 0,
        want,
        extras: Extras::default(),
    }
}

fn prompt(tokens: impl ExactSizeIterator<Item = usize>) -> Batch {
    let want = Want::Logits(tokens.len());
    Batch { spans: vec![span(0, tokens, want)] }
}

/// Steps whose experts keep changing. Those that only draw are queued behind each other.
fn steps() -> Vec<Batch> {
    let decode = |tokens: &[usize]| {
        let want = Want::Token(SampleParams { forced: Some(0), logprobs: Some(0), ..SampleParams::GREEDY });
        Batch { spans: tokens.iter().enumerate().map(|(page, &it)| span(page, [it], want.clone())).collect() }
    };
    let mut steps =
        vec![prompt(0..1), prompt((0..40).map(|it| it * it / 7)), decode(&[3, 1, 4, 1, 5, 9, 2, 6, 5])];
    for token in [11, 8] {
        steps.extend((0..10).map(|_| decode(&[token; 3])));
        steps.extend([prompt(token..token + 1), prompt(token..token + 33)]);
    }
    steps
}

/// The logits or the log-probabilities of each step.
fn run(executable: &mut dyn Executable, steps: &[Batch]) -> gruffle_core::Result<Vec<Vec<f32>>> {
    let mut all = Vec::new();
    for (index, batch) in steps.iter().enumerate() {
        executable.submit(batch)?;
        let is_queued = batch.draws().count() > 0 && index + 1 < steps.len();
        let kept = if is_queued { executable.queue_depth() - 1 } else { 0 };
        while all.len() + kept <= index {
            let outputs = executable.collect()?;
            all.push(outputs.logprobs.iter().map(|row| row[0].1).chain(outputs.logits).collect());
        }
    }
    Ok(all)
}

fn cache(program: &Program, share: f64) -> ExpertCache {
    let empty = ExpertCache { layers: program.layers(), bytes: 0, rates: RATES };
    let bytes: usize = empty.mixtures(program).iter().map(|mixture| mixture.bytes(program)).sum();
    ExpertCache { bytes: (share * bytes as f64) as usize, ..empty }
}

fn load(
    gpu: &Gpu,
    program: &Program,
    limits: Limits,
    share: f64,
) -> gruffle_core::Result<Box<dyn Executable>> {
    let cache = cache(program, share);
    gpu.load_cached(program, limits, cache, || Cpu::new(Some(2))?.load_experts(program, limits, cache))
}

/// Every step is right while the cache changes, a second run gives the same bits, and the cache learns.
pub fn churns(gpu: &Gpu, forms: &[Form], kind: TensorType) -> Result<(), Failed> {
    let (program, steps) = (program(forms, kind, true), steps());
    let expected = run(&mut *Reference.load(&program, LIMITS)?, &steps)?;
    let mut executable = load(gpu, &program, LIMITS, 0.4)?;
    let actual = run(&mut *executable, &steps)?;
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        let error = error(actual, expected);
        assert!(error < 1e-3, "step {index} is off by {error:e}");
    }
    let hits = executable.expert_hits().ok_or("there is no cache")?;
    assert_eq!(
        (hits.hits + hits.misses) as usize,
        2 * forms.len() * steps.iter().map(Batch::tokens).sum::<usize>()
    );
    assert!(actual == run(&mut *load(gpu, &program, LIMITS, 0.4)?, &steps)?);

    let mut fresh = load(gpu, &program, LIMITS, 0.4)?;
    let mut misses = |steps| run(&mut *fresh, steps).map(|_| fresh.expert_hits().unwrap().misses);
    let (learning, learnt) = (misses(&steps[3..12])?, misses(&steps[12..13])?);
    assert!(learning > 0 && learnt == learning, "{learning} misses became {learnt}");
    Ok(())
}

/// With every assignment a miss, the CPU's sums are the whole mixture's.
fn the_cpu_computes_misses(form: Form) -> Result<(), Failed> {
    let program = program(&[form], TensorType::Q8_0, false);
    let limits = Limits { tokens: 3, ..LIMITS };
    let mut host = Cpu::new(Some(2))?.load_experts(&program, limits, cache(&program, 0.0))?;
    let inputs: Vec<f32> = bytemuck::pod_collect_to_vec(&inputs().data);
    let first = 1.0 / (1.0 + (-1.0_f32).exp());
    for tokens in [1, EXPERTS] {
        let of_token = |token| {
            [(token, first), ((token + SECOND) % EXPERTS, 1.0 - first)].map(|(expert, weight)| Miss {
                token,
                expert,
                weight,
            })
        };
        let mut sums = vec![f32::NAN; tokens * WIDTH];
        host.compute(0, &mut Vec::from_iter((0..tokens).flat_map(of_token)), &inputs, &mut sums);
        let error = error(&sums, &run(&mut *Reference.load(&program, LIMITS)?, &[prompt(0..tokens)])?[0]);
        assert!(error < 1e-3, "{tokens} tokens are off by {error:e}");
    }
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let on_cpu =
        |form| Trial::test(format!("cpu/expert_cache/{form:?}"), move || the_cpu_computes_misses(form));
    let on_gpu = |kind| {
        common::needing("gpu", &GPUS, format!("gpu/expert_cache/{kind}"), move |[own, least]| {
            let unfused = own.clone().with_fusion(false);
            [own, least, &unfused].into_iter().try_for_each(|gpu| churns(gpu, &FORMS, kind))
        })
    };
    let kinds = formats::SUPPORTED.iter().copied().filter(|&kind| formats::can_quantize(kind));
    FORMS.map(on_cpu).into_iter().chain(kinds.map(on_gpu)).collect()
}

struct Caching<'a>(&'a Gpu);

impl Backend for Caching<'_> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn precision(&self) -> Precision {
        Precision::Int8
    }

    fn load(&self, program: &Program, limits: Limits) -> gruffle_core::Result<Box<dyn Executable>> {
        load(self.0, program, limits, 0.4)
    }
}

/// Whether a fixture has experts to cache.
pub fn suits(file: &Path) -> bool {
    Model::open(file).is_ok_and(|model| cache(gruffle::unstable::program(&model), 1.0).bytes > 0)
}

/// A whole model comes as close to the CPU with a cache as it does without, and draws the same tokens.
pub fn agrees_with_the_cpu(file: &Path, gpu: &Gpu) -> Result<(), Failed> {
    let model = Model::open(file)?;
    let (logits, tokens) = results(&model, &Cpu::new(Some(1))?)?;
    let allowed = 4.0 * error(&results(&model, gpu)?.0, &logits);
    let (actual, drawn) = results(&model, &Caching(gpu))?;
    assert!(error(&actual, &logits) <= allowed, "{:e} is over {allowed:e}", error(&actual, &logits));
    assert_eq!(drawn, tokens);
    Ok(())
}
