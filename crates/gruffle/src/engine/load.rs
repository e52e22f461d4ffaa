//! Putting a model on a device.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;
use std::{panic, thread};

use gruffle_core::{Backend, Limits};
use tracing::{debug, info, warn};

use crate::scheduler::Scheduler;
use crate::{ChatTemplate, Device, Engine, Error, Model, Options, Result, Tier, Tokenizer};

impl Engine {
    /// Loads a model onto a device, and allocates all the device memory that it will need.
    ///
    /// The engine does not borrow the model, which may be dropped or loaded again.
    pub fn new(model: &Model, options: Options) -> Result<Self> {
        Self::with_backend(model, options, Options::backend)
    }

    /// Lets a test stand in for the device.
    #[doc(hidden)]
    pub fn with_backend(
        model: &Model,
        options: Options,
        open: impl FnOnce(&Options) -> Result<(Device, Box<dyn Backend>)>,
    ) -> Result<Self> {
        let start = Instant::now();
        let (tokenizer, loaded) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::from_metadata(model.metadata()));
            let loaded = open(&options)
                .and_then(|(device, backend)| load_where_it_fits(model, &options, device, backend));
            (tokenizer.join().unwrap_or_else(|payload| panic::resume_unwind(payload)), loaded)
        });
        let (tokenizer, (device, limits, scheduler)) = (tokenizer?.into(), loaded?);
        debug!(
            "loaded in {:.2?} with {} MiB allocated, for {limits:?}",
            start.elapsed(),
            scheduler.memory() >> 20
        );
        let own_template =
            || ChatTemplate::from_metadata(model.metadata()).map_err(|fault| fault.to_string());
        let template = options.chat_template.map(Ok).or_else(|| own_template().transpose());
        let (open, ready) = (HashMap::new(), VecDeque::new());
        Ok(Self { scheduler, tokenizer, template, device, context: limits.context, open, ready })
    }
}

/// A GPU that nobody asked for must not keep a model from running.
fn load_where_it_fits(
    model: &Model,
    options: &Options,
    device: Device,
    backend: Box<dyn Backend>,
) -> Result<(Device, Limits, Scheduler)> {
    match load_program(model, options, device, &*backend) {
        Err(error @ Error::OutOfMemory(_))
            if device != Device::Cpu && (options.device, options.tier) == (Device::Auto, Tier::Auto) =>
        {
            warn!("using the CPU, which is far slower: {error}");
            let (device, cpu) = options.clone().device(Device::Cpu).backend()?;
            load_program(model, options, device, &*cpu)
        }
        loaded => loaded,
    }
}

fn load_program(
    model: &Model,
    options: &Options,
    device: Device,
    backend: &dyn Backend,
) -> Result<(Device, Limits, Scheduler)> {
    let trained = model.trained_context();
    let context = options.limits(trained, device)?.context;
    let program = &model.program_for(context)?.into_owned().with_cache_types(options.cache_types)?;
    let limits = options.limits_for(program, trained, device)?;
    info!(
        "{} on {}, with a context of {context} tokens (trained for {trained})",
        model.name(),
        backend.describe()
    );
    if context > trained {
        warn!("the model was trained for {trained} tokens, so its text will decay before {context}");
    }
    let executable = backend.load(program, limits)?;
    Ok((
        device,
        limits,
        Scheduler::new(executable, limits, program.width(program.result()), options.prefix_reuse),
    ))
}

#[cfg(test)]
mod tests {
    use gruffle_core::{Executable, Precision, Program};

    use super::*;

    struct Full;

    impl Backend for Full {
        fn describe(&self) -> String {
            "a full GPU".into()
        }

        fn precision(&self) -> Precision {
            Precision::Int8
        }

        fn load(&self, _: &Program, _: Limits) -> gruffle_core::Result<Box<dyn Executable>> {
            Err(gruffle_core::Error::OutOfMemory {
                device: self.describe(),
                purpose: "weights".into(),
                bytes: 1,
            })
        }
    }

    #[test]
    fn a_model_too_large_for_the_gpu_takes_the_cpu_only_if_no_gpu_was_asked_for() {
        let (model, auto) = (Model::synthetic("tiny:f32").unwrap(), Options::default().context(64));
        let load =
            |options| Engine::with_backend(&model, options, |_| Ok((Device::Cuda(0), Box::new(Full) as _)));
        assert_eq!(load(auto.clone()).unwrap().device, Device::Cpu);
        for asked in [auto.clone().device(Device::Cuda(0)), auto.tier(Tier::Dp4a)] {
            assert!(matches!(load(asked), Err(Error::OutOfMemory(_))));
        }
    }
}
