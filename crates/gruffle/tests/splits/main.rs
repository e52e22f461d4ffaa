//! Each architecture, split in many ways, against the CPU alone.
//!
//! With the CPU standing in for every device, the results must be the very same. Emulated and real GPUs must
//! come as close as they do by themselves. Of the emulated tests, a few run unless all are asked for.

#[allow(dead_code, reason = "the back end's tests use the rest")]
#[path = "../../../gruffle-gpu/tests/common/mod.rs"]
mod common;
mod drafts;
mod expert_cache;
mod overflow;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::LazyLock;

use gruffle::{Model, Options, Request, Sampling};
use gruffle_core::split::{DeviceId, Offload, PartitionBackend, Placement, SplitProgram};
use gruffle_core::{Backend, Executable, Limits, Precision, Program};
use gruffle_cpu::Cpu;
use gruffle_gpu::{Gpu, Platform, Tier};
use libtest_mimic::{Failed, Trial};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const PROMPT: usize = 21;
/// A prompt takes two long steps and a short one.
const STEP: usize = 9;
const LONG_FROM: usize = 4;
/// These have each kind of cache and state between them. None has experts, with which lookups would not pay.
const DRAFTED: [&str; 5] = ["gemma4", "lfm2", "mamba", "mamba2-2-groups", "qwen35"];

/// The first GPU twice: on its own tier, and on the least.
static GPUS: common::Resource<[Gpu; 2]> = LazyLock::new(|| {
    let open = |tier| Platform::Cuda.device(0)?.open(tier);
    open(None).and_then(|own| Ok([own, open(Some(Tier::Dp4a))?])).map_err(|error| error.to_string())
});

struct Splitter<'a> {
    placement: Placement,
    gpus: [&'a dyn PartitionBackend; 2],
}

impl Backend for Splitter<'_> {
    fn describe(&self) -> String {
        format!("{:?}", self.placement)
    }

    fn precision(&self) -> Precision {
        Precision::Int8
    }

    fn load(&self, program: &Program, limits: Limits) -> gruffle_core::Result<Box<dyn Executable>> {
        let cpu = Cpu::new(Some(1))?;
        let backend = |home| if let DeviceId::Gpu(index) = home { self.gpus[index] } else { &cpu };
        SplitProgram::new(program, &self.placement).load(backend, limits)
    }
}

fn placements(layers: usize) -> Vec<Placement> {
    let all = Offload { embeddings: true, experts: layers, matrices: layers, layers: 0 };
    let with = |offload: Offload, first: usize, streamed| Placement {
        offload,
        gpu_layers: vec![first, layers - offload.layers - first],
        logits_gpu: 0,
        streamed,
        stream_from: LONG_FROM,
        expert_cache: None,
    };
    let mut placements = vec![
        with(Offload { matrices: 0, ..all }, layers, layers),
        with(all, 1, layers),
        with(Offload { matrices: 1, layers: 1, ..all }, 0, 0),
        with(Offload { experts: 1, matrices: 0, ..all }, layers, 0),
        with(all, layers, 1),
        with(Offload { layers, ..all }, 0, 0),
    ];
    placements.extend((1..layers).map(|first| with(Offload::default(), first, 0)));
    placements
}

/// A prompt's logits, and the tokens of three sequences that generate side by side.
fn results(model: &Model, backend: &dyn Backend) -> gruffle::Result<(Vec<f32>, Vec<u32>)> {
    let options = Options::default().context(32).step_tokens(STEP).sequences(8).scoring();
    let mut engine = gruffle::unstable::engine_with_backend(model, options, backend)?;
    let (prompt, mut logits) =
        (Vec::from_iter((0..PROMPT as u32).map(|index| 3 + index * 7 % 37)), Vec::new());
    engine.score(&prompt, STEP + 2, |rows| {
        logits.extend_from_slice(rows);
        Ok::<_, gruffle::Error>(())
    })?;
    for length in [1, 2, 6] {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.repeat_penalty) = (0.0, 100.0);
        engine.submit(
            Request::tokens(&prompt[length..2 * length])
                .sampling(sampling)
                .max_tokens(4)
                .ignore_end_tokens(true),
        )?;
    }
    let mut tokens = Vec::new();
    while !engine.is_idle() {
        tokens.extend(engine.step()?.into_iter().map(|update| (update.request, update.token)));
    }
    tokens.sort_by_key(|&(request, _)| request);
    Ok((logits, tokens.into_iter().filter_map(|(_, token)| token).collect()))
}

fn error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let squares = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2));
    squares.sum::<f32>() / expected.iter().map(|x| x * x).sum::<f32>()
}

/// Tries the first `count` placements.
fn splits_agree(file: &Path, gpus: [&dyn PartitionBackend; 2], count: usize) -> Result<(), Failed> {
    let model = Model::open(file)?;
    let (logits, tokens) = results(&model, &Cpu::new(Some(1))?)?;
    let alone = gpus.iter().map(|&gpu| Ok(error(&results(&model, gpu)?.0, &logits)));
    let allowed = 4.0 * alone.sum::<gruffle::Result<f32>>()?;
    assert!(allowed < 1e-3, "the back ends are {allowed:e} apart");
    for placement in placements(gruffle::unstable::program(&model).layers()).into_iter().take(count) {
        let splitter = Splitter { placement, gpus };
        let (actual, drawn) = results(&model, &splitter)?;
        let error = error(&actual, &logits);
        assert!(error <= allowed, "{error:e} is over {allowed:e} with {}", splitter.describe());
        assert_eq!(drawn, tokens, "{}", splitter.describe());
    }
    Ok(())
}

#[cfg(target_os = "linux")]
mod emulated {
    use std::sync::OnceLock;

    use gruffle_core::TensorType::Q8_0;
    use gruffle_core::split::Usage;
    use gruffle_emulator::{Emulator, HostCompiler};
    use gruffle_gpu::Target;
    use gruffle_gpu::driver::Memory;

    use super::*;

    const USUAL: &str = "qwen3moe";
    /// This one has a head, attention and recurrent state.
    const USUAL_DRAFTED: &str = "qwen35";

    fn target(tier: Tier) -> Target {
        Target::new(tier, 2)
    }

    fn gpu_on(emulator: Emulator, tier: Tier) -> gruffle_core::Result<Gpu> {
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator");
        Ok(Gpu::new(String::new(), emulator, HostCompiler::find(&cache)?, target(tier)))
    }

    fn open(tier: Tier, allocations: usize) -> gruffle_core::Result<Gpu> {
        gpu_on(Emulator::new(target(tier)).allowing(allocations), tier)
    }

    /// With one allocation more each time, until the model loads and runs with no further one.
    fn each_failed_allocation_is_named(file: &Path) -> Result<(), Failed> {
        let model = Model::open(file)?;
        for allocations in 0.. {
            let (gpu, placement) = (
                open(Tier::Dp4a, allocations)?,
                placements(gruffle::unstable::program(&model).layers()).remove(0),
            );
            match results(&model, &Splitter { placement, gpus: [&gpu, &gpu] }) {
                Err(gruffle::Error::OutOfMemory(why)) => assert!(why.contains(" has no room for "), "{why}"),
                outcome => {
                    assert!(allocations > 30, "{allocations} allocations are too few to have been counted");
                    return Ok(outcome.map(drop)?);
                }
            }
        }
        unreachable!("loading takes finitely many allocations")
    }

    /// Notes what the plan predicts for the first GPU, and then loads.
    struct Predicting<'a>(Splitter<'a>, OnceLock<Usage>);

    impl Backend for Predicting<'_> {
        fn describe(&self) -> String {
            self.0.describe()
        }

        fn precision(&self) -> Precision {
            self.0.precision()
        }

        fn load(&self, program: &Program, limits: Limits) -> gruffle_core::Result<Box<dyn Executable>> {
            let split = SplitProgram::new(program, &self.0.placement);
            let usage = self.0.gpus[0].usage(&split.partitions()[&DeviceId::Gpu(0)], limits)?;
            self.1.set(usage).expect("the model is loaded once");
            self.0.load(program, limits)
        }
    }

    /// The peaks of loading and running are the dry run's to the byte: with streamed weights, and all on the GPU.
    fn the_plan_is_what_a_load_takes(file: &Path) -> Result<(), Failed> {
        let model = Model::open(file)?;
        let streamed = placements(gruffle::unstable::program(&model).layers()).remove(0);
        let resident = Placement { offload: Offload::default(), streamed: 0, ..streamed.clone() };
        for placement in [streamed, resident] {
            let emulator = Emulator::new(target(Tier::Dp4a));
            let ledger = emulator.ledger();
            let gpu = gpu_on(emulator, Tier::Dp4a)?;
            let backend = Predicting(Splitter { placement, gpus: [&gpu, &gpu] }, OnceLock::new());
            results(&model, &backend)?;
            let Usage { weights, cache, working, pinned, .. } =
                *backend.1.get().ok_or("nothing was loaded")?;
            assert!(weights > 0 && cache > 0 && pinned > 0);
            assert_eq!(
                [Memory::Device, Memory::Pinned].map(|it| ledger.peak(it)),
                [weights + cache + working, pinned]
            );
            assert_eq!([Memory::Device, Memory::Pinned].map(|it| ledger.current(it)), [0, 0]);
        }
        Ok(())
    }

    fn drafting_trials(name: &str, file: &Path) -> Vec<Trial> {
        let (file, same_file) = (file.to_owned(), file.to_owned());
        let gpu = || open(Tier::Dp4a, usize::MAX);
        let with_head = head_of(&file).map(|head| {
            Trial::test(format!("emulated/{name}/head"), move || drafts::a_head_agrees(&file, &head, &gpu()?))
        });
        let others = DRAFTED.contains(&name).then(|| {
            let test = move || drafts::other_drafters_agree(&same_file, &gpu()?);
            Trial::test(format!("emulated/{name}/drafts"), test)
        });
        with_head.into_iter().chain(others).map(|it| it.with_ignored_flag(name != USUAL_DRAFTED)).collect()
    }

    pub fn trials(name: &str, file: &Path) -> Vec<Trial> {
        let (file, same_file) = (file.to_owned(), file.to_owned());
        let splits = move |tier, count| {
            let gpus = [open(Tier::Dp4a, usize::MAX)?, open(tier, usize::MAX)?];
            splits_agree(&file, [&gpus[0], &gpus[1]], count)
        };
        let in_two_tiers = splits.clone();
        let mut trials = vec![
            Trial::test(format!("emulated/{name}/in_two_tiers"), move || in_two_tiers(Tier::Mma, usize::MAX))
                .with_ignored_flag(true),
        ];
        trials.extend(drafting_trials(name, &same_file));
        if expert_cache::suits(&same_file) {
            let file = same_file.clone();
            let cached = move || expert_cache::agrees_with_the_cpu(&file, &open(Tier::Dp4a, usize::MAX)?);
            trials.push(Trial::test(format!("emulated/{name}/expert_cache"), cached).with_ignored_flag(true));
        }
        if name == USUAL {
            trials.push(Trial::test(format!("emulated/{name}/splits"), move || splits(Tier::Dp4a, 3)));
            let overflowing = same_file.clone();
            let overflow =
                move || overflow::fails_one_request_alone(&overflowing, &open(Tier::Dp4a, usize::MAX)?, 3);
            trials.push(Trial::test(format!("emulated/{name}/overflow"), overflow));
            let planned_file = same_file.clone();
            let planned = move || the_plan_is_what_a_load_takes(&planned_file);
            trials.push(Trial::test(format!("emulated/{name}/the_plan_is_what_a_load_takes"), planned));
            let churn =
                || expert_cache::churns(&open(Tier::Dp4a, usize::MAX)?, &expert_cache::USUAL_FORMS, Q8_0);
            trials.push(Trial::test("emulated/expert_cache", churn));
            let failures = move || each_failed_allocation_is_named(&same_file);
            trials.push(Trial::test(format!("emulated/{name}/each_failed_allocation_is_named"), failures));
        }
        trials
    }
}

fn head_of(file: &Path) -> Option<PathBuf> {
    Some(file.with_file_name("heads").join(file.file_name()?)).filter(|head| head.exists())
}

fn trials(file: PathBuf) -> Vec<Trial> {
    let (name, same_file) = (file.file_stem().unwrap().to_string_lossy().into_owned(), file.clone());
    let mut trials = Vec::new();
    #[cfg(target_os = "linux")]
    trials.extend(emulated::trials(&name, &file));
    if let Some(head) = head_of(&file) {
        let file = file.clone();
        trials.push(common::needing("gpu", &GPUS, format!("gpu/{name}/head"), move |[own, _]| {
            drafts::a_head_agrees(&file, &head, own)
        }));
    }
    if DRAFTED.contains(&name.as_str()) {
        let file = file.clone();
        trials.push(common::needing("gpu", &GPUS, format!("gpu/{name}/drafts"), move |[own, _]| {
            drafts::other_drafters_agree(&file, own)
        }));
    }
    if ["llama", "qwen3moe"].contains(&name.as_str()) {
        let (file, same_file) = (file.clone(), file.clone());
        let on_cpu = move || overflow::fails_one_request_alone(&file, &Cpu::new(Some(1))?, usize::MAX);
        trials.push(Trial::test(format!("cpu/{name}/overflow"), on_cpu));
        trials.push(common::needing("gpu", &GPUS, format!("gpu/{name}/overflow"), move |[own, _]| {
            overflow::fails_one_request_alone(&same_file, own, usize::MAX)
        }));
    }
    if expert_cache::suits(&file) {
        let file = file.clone();
        trials.push(common::needing("gpu", &GPUS, format!("gpu/{name}/expert_cache"), move |gpus| {
            gpus.iter().try_for_each(|gpu| expert_cache::agrees_with_the_cpu(&file, gpu))
        }));
    }
    trials.push(Trial::test(format!("cpu/{name}"), move || {
        let cpu = Cpu::new(Some(2))?;
        splits_agree(&file, [&cpu, &cpu], usize::MAX)
    }));
    trials.push(common::needing("gpu", &GPUS, format!("gpu/{name}"), move |[own, least]| {
        splits_agree(&same_file, [own, least], usize::MAX)
    }));
    trials
}

fn main() -> ExitCode {
    // A binary that is copied to a machine with a GPU finds them from the repository's root.
    let folder = std::fs::read_dir(FIXTURES).or_else(|_| std::fs::read_dir("crates/gruffle/tests/fixtures"));
    let files = folder.unwrap().map(|entry| entry.unwrap().path());
    let fixtures = files.filter(|file| file.extension().is_some_and(|it| it == "gguf"));
    common::run(fixtures.flat_map(trials).chain(expert_cache::trials()).collect())
}
