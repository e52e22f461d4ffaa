//! gruffle's HTTP server: the OpenAI, Anthropic and llama.cpp interfaces, and a chat page.
//!
//! This crate is internal: `gruffle serve` is its interface. A request takes this path:
//!
//! ```text
//! connection -> guard -> api (a protocol's fields) -> Job -> service (prompt, grammar) -> worker (the engine's thread)
//!            <- respond, reply <- api (a protocol's frames) <- Answer <- delivery <-
//! ```
//!
//! It builds on the `gruffle` crate's documented API alone, so any other server can do what it does.

mod answer;
mod api;
mod budget;
mod catalog;
mod connection;
mod delivery;
mod error;
mod guard;
mod heap;
mod job;
mod lanes;
mod lock;
mod log;
mod metrics;
mod models;
mod page;
mod places;
mod reasoning;
mod reply;
mod resources;
mod respond;
mod server;
mod service;
mod settings;
mod signals;
mod store;
#[cfg(test)]
mod tests;
mod truncation;
mod worker;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use axum::middleware;
use gruffle::Engine;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tracing::{info, warn};

pub use catalog::{Card, Catalog, Recipe, Settle};
use connection::Listener;
use guard::Guard;
use metrics::Metrics;
use models::{Loader, Models};
pub use reasoning::{Reasoning, ReasoningFormat};
use resources::{Resources, STACK_BYTES};
use server::Server;
pub use settings::{ModelSettings, SamplingDefaults, Settings};
use signals::Signals;

/// How many connections may be open, beside one for each sequence that may wait.
const CONNECTIONS: usize = 4096;

/// The models that a server starts with.
pub enum Start {
    /// The catalog's only model, which any name in a request means.
    Only(Box<Engine>, Box<ModelSettings>),
    /// These models of the catalog are loaded while the server already answers.
    Loading(Vec<String>),
}

/// Serves until SIGTERM or Ctrl-C, and then finishes the open requests. A fault of a device is an error.
pub fn serve(
    catalog: Arc<dyn Catalog>,
    start: Start,
    listener: TcpListener,
    settings: Settings,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime =
        runtime.worker_threads(resources::threads()).thread_stack_size(STACK_BYTES).enable_all().build()?;
    let only = if let Start::Only(_, model) = &start { Some(model.name.clone()) } else { None };
    let server = Arc::new(Server {
        resources: Resources::new(&settings).into(),
        metrics: Metrics::new(only.is_none()).into(),
        models: Arc::<Models>::default(),
        started: answer::now(),
        settings,
        catalog,
        only,
    });
    let (report, faults) = mpsc::unbounded_channel();
    let Server { models, catalog, resources, metrics, settings, .. } = &*server;
    let mut loader =
        Loader::new(models.clone(), catalog.clone(), resources.clone(), metrics.clone(), report, settings);
    match start {
        Start::Only(engine, model) => loader.admit(*engine, *model)?,
        Start::Loading(names) => {
            let models = Arc::clone(models);
            runtime.spawn(async move {
                for name in names {
                    // The loader logs a failure.
                    let _ = models.lease(&name).await;
                }
            });
        }
    }
    let loading =
        thread::Builder::new().name("loader".into()).stack_size(STACK_BYTES).spawn(|| loader.run())?;
    runtime.spawn(heap::trim_regularly());
    let outcome = runtime.block_on(listen(listener, Arc::clone(&server), faults));
    // This drops the requests that are left, and so their leases.
    drop(runtime);
    models.close();
    loading.join().map_err(|_| io::Error::other("the loader of models crashed"))?;
    outcome
}

async fn listen(
    socket: TcpListener,
    server: Arc<Server>,
    mut faults: UnboundedReceiver<String>,
) -> io::Result<()> {
    let (address, timeout) = (socket.local_addr()?, server.resources.timeout);
    let mut signals = Signals::catch()?;
    let guard = Guard::new(&server.settings, address.ip());
    let routes =
        guard.protect(api::routes(Arc::clone(&server))).layer(middleware::from_fn(api::flatten_errors));
    let routes = routes.layer(middleware::from_fn(log::record));
    let mut listener = Listener::new(socket, routes, CONNECTIONS + server.settings.queue, timeout)?;
    info!("listening on http://{address}");
    let fault = tokio::select! {
        never = listener.accept() => match never {},
        () = signals.next() => {
            info!("finishing the open requests, whose readers then have {timeout:?}; a second signal drops them");
            None
        }
        // A fault leaves a GPU of no use to any model, so only a restart helps.
        fault = faults.recv() => fault,
    };
    let patience = async {
        server.resources.open.closed().await;
        tokio::time::sleep(timeout).await;
        warn!("dropped the clients that were still reading");
    };
    tokio::select! { () = listener.close() => {}, () = patience => {}, () = signals.next() => {} }
    fault.or(faults.try_recv().ok()).map_or(Ok(()), |fault| Err(io::Error::other(fault)))
}
