//! gruffle's HTTP server: the OpenAI, Anthropic and llama.cpp interfaces, and a chat page.
//!
//! This crate is internal: `gruffle serve` is its interface. A request takes this path:
//!
//! ```text
//! guard -> api (a protocol's fields) -> Job -> service (prompt, grammar) -> worker (the engine's thread)
//!       <- api (a protocol's frames) <- Answer <- updates <-
//! ```
//!
//! It builds on the `gruffle` crate's documented API alone, so any other server can do what it does.

mod answer;
mod api;
mod error;
mod guard;
mod job;
mod log;
mod metrics;
mod page;
mod reasoning;
mod respond;
mod service;
mod settings;
mod store;
#[cfg(test)]
mod tests;
mod truncation;
mod worker;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::middleware;
use axum::serve::ListenerExt;
use gruffle::Engine;
use tokio::sync::oneshot;
use tracing::info;

use guard::Guard;
pub use reasoning::{Reasoning, ReasoningFormat};
use service::Service;
pub use settings::{SamplingDefaults, Settings};

/// How long clients may take to read what is left, once the last request has been computed.
const LINGER: Duration = Duration::from_secs(5);
/// Templates and grammars are run by recursion.
const STACK_BYTES: usize = 32 << 20;

/// Serves until SIGTERM or Ctrl-C, and then finishes the open requests. A fault of the device is an error.
pub fn serve(engine: Engine, listener: TcpListener, settings: Settings) -> io::Result<()> {
    // Work off the engine's thread is all computation, so more of it at once would only take memory.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime =
        runtime.max_blocking_threads(cores.max(4)).thread_stack_size(STACK_BYTES).enable_all().build()?;
    let guard = Guard::new(&settings, listener.local_addr()?.ip());
    let (service, worker) = Service::new(engine, settings);
    let (alive, engine_stopped) = oneshot::channel::<()>();
    let worker =
        std::thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES).spawn(move || {
            let _alive = alive;
            worker.run()
        })?;
    runtime.block_on(listen(listener, Arc::new(service), guard, engine_stopped))?;
    // This drops the last senders of submissions, which ends the worker.
    drop(runtime);
    let stopped = worker.join().map_err(|_| io::Error::other("the engine crashed"))?;
    stopped.map_err(io::Error::other)
}

async fn listen(
    listener: TcpListener,
    service: Arc<Service>,
    guard: Guard,
    engine_stopped: oneshot::Receiver<()>,
) -> io::Result<()> {
    let address = listener.local_addr()?;
    let mut signals = Signals::catch()?;
    listener.set_nonblocking(true)?;
    // A token must not wait for the next to fill its packet.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
    let (close, closing) = oneshot::channel::<()>();
    let routes = guard.protect(api::routes(Arc::clone(&service))).layer(middleware::from_fn(log::record));
    let server = axum::serve(listener, routes).with_graceful_shutdown(async { drop(closing.await) });
    let shut_down = async {
        tokio::select! {
            () = signals.next() => info!("finishing the open requests; a second signal drops them"),
            _ = engine_stopped => {}
        }
        drop(close);
        let drained = async {
            service.drain().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! { () = drained => {}, () = signals.next() => {} }
    };
    info!("listening on http://{address}");
    tokio::select! { result = server => result, () = shut_down => Ok(()) }
}

/// SIGTERM, where there is one, and Ctrl-C.
struct Signals(#[cfg(unix)] [tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn catch() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

#[cfg(not(unix))]
impl Signals {
    fn catch() -> io::Result<Self> {
        Ok(Self())
    }

    async fn next(&mut self) {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    }
}
