//! Waiting for another thread: awake at first, since most waits take microseconds, and then asleep.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Looks at the condition between two looks at the clock.
const SPINS: usize = 64;
/// Longer than the gaps between the jobs of a token.
pub const SPIN_TIME: Duration = Duration::from_micros(100);
/// Longer than the gap between two tokens.
const LINGER_TIME: Duration = Duration::from_millis(3);
/// A yield that takes so long has given a time slice to another thread.
const LOST_SLICE: Duration = Duration::from_millis(1);
/// For so long after that, the core is taken to be contested.
const CONTESTED_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Bell {
    has_sleepers: AtomicBool,
    lock: Mutex<()>,
    rung: Condvar,
}

impl Bell {
    /// Returns once `ready` holds. Whoever makes it hold must ring afterwards. After each short spin,
    /// `stay_awake` is given the time so far.
    pub fn wait(&self, ready: impl Fn() -> bool, mut stay_awake: impl FnMut(Duration) -> bool) {
        let mut since = None;
        while !spin_until(&ready) {
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if !stay_awake(waited) {
                self.sleep(&ready);
                // The ring may have been for others. The next is likely to come soon.
                since = None;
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

/// Keeps a worker awake between tokens, unless other programs want its core. Then each yield would cost it a
/// time slice, while a sleeper keeps its share of the core and is woken at once.
pub struct Patience {
    /// With more threads than processors a yield is for the pool's own good: it comes at once, and may take long.
    oversubscribed: bool,
    contested_until: Instant,
}

impl Patience {
    pub fn new(oversubscribed: bool) -> Self {
        Self { oversubscribed, contested_until: Instant::now() }
    }

    /// Returns false if it is time to sleep. Else it may offer the core to other threads.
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
