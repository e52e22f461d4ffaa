//! Spin-then-park waiting: most waits take microseconds, so a thread spins before it sleeps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// How often a thread checks its condition between two reads of the clock.
const SPINS: usize = 64;
/// How long a thread spins without yielding, which covers the gaps between the jobs of a token.
pub const SPIN_TIME: Duration = Duration::from_micros(100);
/// How long a worker stays awake in all, which covers the gap between two tokens.
const LINGER_TIME: Duration = Duration::from_millis(3);
/// A yield that takes so long has given a time slice to another thread.
const LOST_SLICE: Duration = Duration::from_millis(1);
/// For so long after a lost time slice, other programs are taken to want the core.
const CONTESTED_TIME: Duration = Duration::from_millis(250);

/// Lets threads wait for a condition, at no cost to the thread that makes it hold unless one of them sleeps.
#[derive(Default)]
pub struct EventCount {
    has_sleepers: AtomicBool,
    lock: Mutex<()>,
    notified: Condvar,
}

impl EventCount {
    /// Returns once `ready` holds. Whoever makes it hold must call [`notify_all`](Self::notify_all) afterwards.
    /// After each short spin, `stay_awake` is given the time so far.
    pub fn wait(&self, ready: impl Fn() -> bool, mut stay_awake: impl FnMut(Duration) -> bool) {
        let mut since = None;
        while !spin_until(&ready) {
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if !stay_awake(waited) {
                self.sleep(&ready);
                // The notification may have been for other threads. The next is likely to come soon, so spin again.
                since = None;
            }
        }
    }

    /// Wakes all sleepers. Without any, it takes no lock.
    pub fn notify_all(&self) {
        // This fence pairs with the sleeper's: either that thread sees the condition, or this one sees the sleeper.
        fence(SeqCst);
        if self.has_sleepers.load(Relaxed) {
            let guard = self.lock.lock();
            self.has_sleepers.store(false, Relaxed);
            drop(guard);
            self.notified.notify_all();
        }
    }

    fn sleep(&self, ready: impl Fn() -> bool) {
        let guard = self.lock.lock().expect("nothing panics under this lock");
        self.has_sleepers.store(true, Relaxed);
        fence(SeqCst);
        if !ready() {
            drop(self.notified.wait(guard));
        }
    }

    #[cfg(test)]
    pub fn await_sleeper(&self) {
        while !self.has_sleepers.load(Relaxed) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The backoff policy: spin, then yield, then sleep. It skips the yields if other programs want the core. Then each
/// yield would cost a time slice, while a sleeper keeps its share of the core and is woken at once.
pub struct Backoff {
    /// Whether there are more threads than processors. A yield then helps the pool itself, so it comes at once and
    /// may take long.
    oversubscribed: bool,
    contested_until: Instant,
}

impl Backoff {
    pub fn new(oversubscribed: bool) -> Self {
        Self { oversubscribed, contested_until: Instant::now() }
    }

    /// Returns false if it is time to sleep. Otherwise it may yield the core first.
    pub fn stay_awake(&mut self, waited: Duration) -> bool {
        if waited < SPIN_TIME && !self.oversubscribed {
            return true;
        }
        let start = Instant::now();
        if waited > LINGER_TIME || start < self.contested_until {
            return false;
        }
        thread::yield_now();
        if !self.oversubscribed && start.elapsed() > LOST_SLICE {
            self.contested_until = Instant::now() + CONTESTED_TIME;
        }
        true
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
