//! Spreads the work of loading over the host's cores.

use std::sync::{Mutex, PoisonError};
use std::{panic, thread};

use gruffle_core::Result;

/// The threads that the host runs at once.
pub fn available() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Hands `items` out, in their order, to a thread for each of the `workers`. Returns the first failure.
pub fn for_each<W: Send, T>(
    workers: impl IntoIterator<Item = W>,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut W, T) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(items);
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = |mut worker: W| std::iter::from_fn(next).try_for_each(|item| work(&mut worker, item));
    thread::scope(|scope| {
        let handles: Vec<_> = workers.into_iter().map(|worker| scope.spawn(move || drain(worker))).collect();
        handles.into_iter().try_for_each(join)
    })
}

/// Waits for a thread, and passes on its panic.
pub fn join<T>(handle: thread::ScopedJoinHandle<T>) -> T {
    handle.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}
