//! Putting a model on its devices.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;
use std::{panic, thread};

use gruffle_core::split::DeviceId;
use gruffle_core::{Backend, Executable, Limits, Pass, Program};
use tracing::{debug, info, warn};

use super::embedder::Embedder;
use super::runtime::Engine;
use crate::chat::{ChatFormat, ChatTemplate};
use crate::error::Result;
use crate::model::Model;
use crate::options::{Device, Options, Sampling, Speculation};
use crate::placement::{
    Beside, DevicePlan, GpuSearch, Hardware, MemoryPlan, check_drafters, limits_for, program_for,
    with_drafts, with_wanted_head,
};
use crate::scheduler::{
    Drafter, HeadDrafter, ImageEncoder, Lookup, ModelDrafter, Pace, Processor, Scheduler, Speculator,
    StepCost,
};
use crate::tokenizer::Tokenizer;

type Executables = Vec<Box<dyn Executable>>;

/// A program that is ready to run.
struct Loaded {
    device: Device,
    devices: Vec<DevicePlan>,
    program: Program,
    limits: Limits,
    pace: Pace,
    /// The model's executable, and then those of the programs beside it.
    executables: Executables,
    /// What computes each of the program's ops.
    processors: Vec<Processor>,
    beside: Beside,
    /// What computes the programs beside the model.
    processor_beside: Processor,
}

struct DraftModel {
    program: Program,
    limits: Limits,
    processor: Processor,
    executable: Box<dyn Executable>,
}

impl Engine {
    /// Plans where a model goes, loads it there, and allocates all the device memory that it will need.
    ///
    /// What the GPUs have no room for stays in host memory. The engine does not borrow the model, which may be
    /// dropped or loaded again.
    pub fn new(model: &Model, options: Options) -> Result<Self> {
        let options = options.suited_to(model);
        Self::assemble(model, &options, || {
            let (plan, executables) = plan_and_load(model, &options)?;
            let (device, limits) = (plan.device(), plan.limits);
            let pace = match device {
                Device::Cpu => Pace::CPU,
                _ if plan.streams() => Pace::NONE,
                _ => Pace::GPU,
            };
            let devices = plan.devices();
            let (processors, processor_beside) = (plan.processors(), plan.processor_of(plan.beside.device));
            let (program, beside) = (plan.program, plan.beside);
            Ok(Loaded {
                device,
                devices,
                program,
                limits,
                pace,
                executables,
                processors,
                beside,
                processor_beside,
            })
        })
    }

    /// Loads a model on a back end that stands in for the CPU.
    pub(crate) fn with_backend(model: &Model, options: Options, backend: &dyn Backend) -> Result<Self> {
        let options = options.suited_to(model);
        Self::assemble(model, &options, || {
            let device = Device::Cpu;
            let program =
                program_for(&options, with_wanted_head(model, &options)?.as_ref().unwrap_or(model))?;
            let limits = limits_for(&options, &program, model.trained_context(), device)?;
            let limits = with_drafts(limits, &options);
            check_drafters(model, &options)?;
            let beside = Beside::new(&options, limits, DeviceId::Host)?;
            let all = [(&program, limits)].into_iter().chain(beside.programs());
            let executables =
                all.map(|(program, limits)| backend.load(program, limits)).collect::<Result<_, _>>()?;
            let (pace, processor_beside) = (Pace::CPU, Processor::Cpu);
            let processors = vec![Processor::Cpu; program.ops().len()];
            let devices = Vec::new();
            Ok(Loaded {
                device,
                devices,
                program,
                limits,
                pace,
                executables,
                processors,
                beside,
                processor_beside,
            })
        })
    }

    /// Makes an engine of what `load` gives, and builds the tokenizer on another thread meanwhile.
    fn assemble(model: &Model, options: &Options, load: impl FnOnce() -> Result<Loaded>) -> Result<Self> {
        let start = Instant::now();
        let (tokenizer, loaded) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::from_metadata(model.metadata()));
            let loaded = load();
            (tokenizer.join().unwrap_or_else(|payload| panic::resume_unwind(payload)), loaded)
        });
        // A change of the file would also explain any other fault, so it is reported first.
        let draft_tensors = options.draft_model.iter().flat_map(|draft| draft.0.tensors());
        gruffle_gguf::check_unchanged(
            model.mapped_tensors().chain(draft_tensors).map(|tensor| &tensor.data[..]),
        )?;
        let tokenizer = Arc::new(tokenizer?);
        let Loaded {
            device,
            devices,
            program,
            limits,
            pace,
            executables,
            processors,
            beside,
            processor_beside,
        } = loaded?;
        let mut executables = executables.into_iter();
        let mut next = || executables.next().expect("each program is loaded");
        let mut scheduler = Scheduler::new(next(), limits, &program, options.prefix_reuse);
        scheduler.pace = pace;
        let draft_model = beside.draft_model.map(|(program, limits)| DraftModel {
            program,
            limits,
            processor: processor_beside,
            executable: next(),
        });
        scheduler.encoder = options.projector.clone().map(|projector| ImageEncoder::new(projector, next()));
        if let Some(speculator) = speculator(options, &program, &processors, limits, draft_model) {
            scheduler.speculate(speculator);
        }
        debug!(
            "loaded in {:.2?} with {} MiB allocated, for {limits:?}",
            start.elapsed(),
            scheduler.memory() >> 20
        );
        let template = match &options.chat_template {
            Some(template) => Some(Ok(template.clone())),
            None => {
                ChatTemplate::from_metadata(model.metadata()).map_err(|fault| fault.to_string()).transpose()
            }
        };
        let template = template.map(|it| it.map(|template| template.seeing_with(model.projector())));
        let mut sampling = Sampling::default();
        for fault in sampling.apply_metadata(model.metadata()) {
            warn!("{fault}");
        }
        Ok(Self {
            scheduler,
            sampling,
            suppressed: suppressed_tokens(model, tokenizer.vocabulary_size())?,
            chat_format: template.map(|it| Ok(ChatFormat::new(it?, Arc::clone(&tokenizer)).into())),
            embedder: Embedder::new(model, &tokenizer, limits.context)?.map(Arc::new),
            tokenizer,
            device,
            devices,
            context: limits.context,
            open: BTreeMap::new(),
            ready: VecDeque::new(),
        })
    }
}

fn plan_and_load(model: &Model, options: &Options) -> Result<(MemoryPlan, Executables)> {
    let (plan, executables) = GpuSearch::hastily(options, |search| load_onto(search, model, options))?;
    if let Some(executables) = executables {
        return Ok((plan, executables));
    }
    if plan.expert_cache().is_some() {
        warn!(
            "the driver will not pin enough host memory for a cache of experts, so generation will be slower"
        );
        return plan_and_load(model, &options.clone().expert_cache(0));
    }
    warn!("the driver will not pin enough host memory to stream weights, so prompts will be slower");
    plan_and_load(model, &options.clone().streaming(false))
}

/// Gives no executables if the driver will not pin the memory that the plan needs.
fn load_onto(
    search: &mut GpuSearch,
    model: &Model,
    options: &Options,
) -> Result<(MemoryPlan, Option<Executables>)> {
    let (hardware, plan) = Hardware::plan(model, options, search)?;
    let limits = plan.limits;
    announce(model, &hardware.describe(&plan), limits.context);
    if plan.is_cramped(model, options) {
        warn!("only a short context fits: -ctk q8_0 -ctv q8_0 makes room, and so does leaving out any -ngl");
    } else if options.context.is_none() && limits.context < model.trained_context() {
        info!("the context is cut to fit the memory: -c sets another");
    }
    let chosen = options.clone().context(limits.context);
    let wanted = limits_for(&chosen, &plan.program, model.trained_context(), plan.device())?;
    if limits != if limits.drafts > 0 { with_drafts(wanted, options) } else { wanted } {
        info!("to fit, it has {}", plan.sizes());
    }
    plan.log();
    if plan.overflows && options.overrides.tensor_split.is_some() {
        warn!("the tensor split may leave room unused: without it, each GPU is filled");
    }
    if options.overrides.expert_cache.is_some_and(|bytes| bytes > 0) && plan.offloads_experts() {
        warn!(
            "there is no cache of experts: it needs all layers on one GPU with memory of its own, room there for two \
             layers' experts, an --expert-cache at least that large, room for all twice on the host, and neither \
             --deterministic, --no-op-offload nor an adapter of the experts"
        );
    }
    let executables = hardware.load(&plan)?;
    Ok((plan, executables))
}

/// Returns `None` if the plan has left no room for drafts, or none of the drafters that the options name.
fn speculator(
    options: &Options,
    program: &Program,
    processors: &[Processor],
    limits: Limits,
    draft_model: Option<DraftModel>,
) -> Option<Speculator> {
    if limits.drafts == 0 {
        return None;
    }
    let cost = |pass| StepCost::new(program, pass, |value| processors[value.0]);
    let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
    if options.wants(Speculation::Lookup) {
        drafters.push(Box::<Lookup>::default());
    }
    drafters.extend(HeadDrafter::new(program, limits, cost(Pass::Head)).map(|head| Box::new(head) as _));
    if let Some(draft) = draft_model {
        let cost = StepCost::new(&draft.program, Pass::Model, |_| draft.processor);
        let vocabulary = program.vocabulary().min(program.width(program.result()));
        drafters.push(Box::new(ModelDrafter::new(
            draft.executable,
            draft.limits,
            &draft.program,
            vocabulary,
            cost,
        )));
    }
    (!drafters.is_empty()).then(|| Speculator::new(drafters, cost(Pass::Model), options.set_acceptance))
}

/// Reads the tokens that a file forbids to draw. As in transformers, an id outside the vocabulary bans nothing.
fn suppressed_tokens(model: &Model, vocabulary: usize) -> Result<Vec<u32>> {
    let ids = model.metadata().get::<Vec<i64>>("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
    Ok(ids.into_iter().filter(|id| (0..vocabulary as i64).contains(id)).map(|id| id as u32).collect())
}

fn announce(model: &Model, devices: &str, context: usize) {
    let trained = model.trained_context();
    info!("{} on {devices}, with a context of {context} tokens (trained for {trained})", model.name());
    if context > trained {
        warn!("the model was trained for {trained} tokens, so its text will decay before {context}");
    }
}
