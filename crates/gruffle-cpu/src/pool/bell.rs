//! Waiting for another thread: awake at first, since most waits take microseconds, and then asleep.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Looks at the condition between two looks at the clock.
const SPINS: usize = 64;

/// How long a thread spins before it offers its core to other threads, and before it sleeps.
#[derive(Clone, Copy)]
pub struct Patience {
    pub yield_after: Duration,
    pub sleep_after: Duration,
}

#[derive(Default)]
pub struct Bell {
    has_sleepers: AtomicBool,
    lock: Mutex<()>,
    rung: Condvar,
}

impl Bell {
    /// Returns once `ready` holds. Whoever makes it hold must ring afterwards.
    pub fn wait(&self, patience: Patience, ready: impl Fn() -> bool) {
        let mut since = None;
        while !spin_until(&ready) {
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited > patience.sleep_after {
                self.sleep(&ready);
                // The ring may have been for others. The next is likely to come soon.
                since = None;
            } else if waited > patience.yield_after {
                thread::yield_now();
            }
        }
    }

    pub fn ring(&self) {
        // With the sleeper's fence: either it sees the condition, or this thread sees it.
        fence(SeqCst);
        if self.has_sleepers.load(Relaxed) {
            let guard = self.lock.lock();
            self.has_sleepers.store(false, Relaxed);
            drop(guard);
            self.rung.notify_all();
        }
    }

    fn sleep(&self, ready: impl Fn() -> bool) {
        let guard = self.lock.lock().expect("nothing panics under this lock");
        self.has_sleepers.store(true, Relaxed);
        fence(SeqCst);
        if !ready() {
            drop(self.rung.wait(guard));
        }
    }

    #[cfg(test)]
    pub fn await_sleeper(&self) {
        while !self.has_sleepers.load(Relaxed) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        hint::spin_loop();
    }
    false
}
