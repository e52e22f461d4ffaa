//! One loaded model, with its engine's thread.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gruffle::{ChatFormat, DevicePlan, Engine};
use tokio::sync::mpsc::UnboundedSender;

use crate::heap;
use crate::metrics::ModelMetrics;
use crate::resources::{Resources, STACK_BYTES};
use crate::service::Service;
use crate::settings::ModelSettings;

/// What a model's last load showed of it. This outlives the load, so that monitors need not wake the model.
pub struct Profile {
    pub settings: ModelSettings,
    pub metrics: Arc<ModelMetrics>,
    pub devices: Vec<DevicePlan>,
    pub context: usize,
    pub max_running: usize,
    pub speculates: bool,
    pub takes_images: bool,
    pub bos: Option<String>,
    pub eos: Option<String>,
    pub tool_format: Option<&'static str>,
}

pub struct Resident {
    pub service: Arc<Service>,
    pub profile: Arc<Profile>,
    pub leases: usize,
    pub last_used: Instant,
    /// How long the model stays after its last use. Without a time, it stays until another needs its room.
    pub keep_alive: Option<Duration>,
    /// Whether new requests wait, so that the model's last one ends and another model can take its room.
    pub is_draining: bool,
    thread: JoinHandle<()>,
}

impl Resident {
    /// Starts the engine's thread, which reports to `faults` if its device fails.
    pub fn start(
        engine: Engine,
        settings: ModelSettings,
        metrics: Arc<ModelMetrics>,
        resources: Arc<Resources>,
        faults: UnboundedSender<String>,
    ) -> std::io::Result<Self> {
        let tokenizer = engine.tokenizer();
        let spell =
            |token: Option<u32>| token.map(|id| String::from_utf8_lossy(tokenizer.spelling(id)).into());
        let profile = Arc::new(Profile {
            settings: settings.clone(),
            metrics: Arc::clone(&metrics),
            devices: engine.devices().into(),
            context: engine.context(),
            max_running: engine.occupancy().sequences,
            speculates: engine.speculates(),
            takes_images: engine.chat_format().is_ok_and(|format| format.takes_images()),
            bos: spell(tokenizer.bos()),
            eos: spell(tokenizer.eos()),
            tool_format: engine.chat_format().ok().map(|format| ChatFormat::tool_call_format(format)),
        });
        let (service, worker) = Service::new(engine, settings, metrics, resources);
        let service = Arc::new(service);
        if service.embedder().is_err() {
            // Otherwise the first request with a schema would wait for this.
            let service = Arc::clone(&service);
            thread::Builder::new().name("grammars".into()).spawn(move || drop(service.grammar_compiler()))?;
        }
        let work = move || match panic::catch_unwind(AssertUnwindSafe(|| worker.run())) {
            Ok(Ok(())) => {}
            Ok(Err(fault)) => _ = faults.send(fault.to_string()),
            Err(_) => _ = faults.send("the engine crashed".into()),
        };
        Ok(Self {
            thread: thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES).spawn(work)?,
            keep_alive: profile.settings.idle_time,
            service,
            profile,
            leases: 0,
            last_used: Instant::now(),
            is_draining: false,
        })
    }

    /// How long the model stays if it gets no further request.
    pub fn time_left(&self) -> Option<Duration> {
        let idle = if self.leases == 0 { self.last_used.elapsed() } else { Duration::ZERO };
        self.keep_alive.map(|time| time.saturating_sub(idle))
    }

    pub fn is_due(&self) -> bool {
        self.leases == 0 && self.time_left() == Some(Duration::ZERO)
    }

    /// Returns once the engine has given back its memory.
    pub fn stop(self) {
        // The worker ends when nothing is left to send it submissions.
        drop(self.service);
        let _ = self.thread.join();
        self.profile.metrics.clear();
        // The model's small allocations, such as its vocabulary, go back before the next model loads.
        heap::trim();
    }
}
