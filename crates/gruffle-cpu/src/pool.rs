//! Threads that share out the tasks of one job at a time.
//!
//! A token takes hundreds of jobs, some microseconds each, so idle workers spin before they park. A job ends
//! when its tasks have, not when every worker has looked in: one that the system has paused holds up no other.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use gruffle_core::{Error, Result};

use crate::memory::Disjoint;

/// Looks at a counter between two offers of the core to other threads.
const SPINS: usize = 256;
/// Longer than the gap between two tokens.
const PARK_AFTER: Duration = Duration::from_millis(3);

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

/// Where the threads meet. It has a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// Tasks of the job that no thread has taken. Threads that come too late drive it below zero.
    untaken: AtomicIsize,
    job: AtomicPtr<Job<'static>>,
    parked: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// The thread that runs a job counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new() };
        for index in 1..threads {
            let board = Arc::clone(&pool.board);
            let worker =
                thread::Builder::new().name(format!("gruffle-cpu-{index}")).spawn(move || board.serve());
            let failure = |error| Error::Device(format!("cannot start {threads} threads: {error}"));
            pool.workers.push(worker.map_err(failure)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once with each number below `tasks`, starting from the highest.
    pub fn run(&mut self, tasks: usize, task: impl Fn(usize) + Sync) {
        if tasks < 2 || self.workers.is_empty() {
            return (0..tasks).rev().for_each(task);
        }
        let job = Job { task: &task, unfinished: AtomicUsize::new(tasks), panic: Mutex::new(None) };
        self.board.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        self.board.untaken.store(tasks.cast_signed(), SeqCst);
        if self.board.parked.load(SeqCst) > 0 {
            self.wake();
        }
        self.board.work();
        while !spin_until(|| job.unfinished.load(Acquire) == 0) {}
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }

    /// Calls `task` with each chunk of `items`, and the chunk's number.
    pub fn chunks<T: Send>(&mut self, items: &mut [T], size: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let (count, items) = (items.len(), Disjoint::new(items));
        self.run(count.div_ceil(size), |index| {
            // SAFETY: chunks do not overlap, and each number comes once.
            task(index, unsafe { items.slice(index * size..count.min((index + 1) * size)) });
        });
    }

    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.wake();
        // Workers catch their tasks' panics, so there is no failure to pass on.
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

impl Board {
    fn serve(&self) {
        let called = || self.untaken.load(SeqCst) > 0 || self.closed.load(SeqCst);
        while !self.closed.load(SeqCst) {
            self.work();
            if spin_until(called) {
                continue;
            }
            let idle = Instant::now();
            while !spin_until(called) {
                if idle.elapsed() > PARK_AFTER {
                    // Either this thread sees the new job, or the job's owner sees this count.
                    self.parked.fetch_add(1, SeqCst);
                    if !called() {
                        thread::park();
                    }
                    self.parked.fetch_sub(1, SeqCst);
                    break;
                }
            }
        }
    }

    fn work(&self) {
        while let Ok(index) = usize::try_from(self.untaken.fetch_sub(1, AcqRel) - 1) {
            let job = self.job.load(Relaxed);
            // SAFETY: this thread has taken a task, so `Pool::run` published this job before, and neither
            // returns nor unwinds until the task is counted as finished. That is the last use of the job.
            let Job { task, unfinished, panic } = unsafe { &*job };
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| task(index))) {
                panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
            }
            unfinished.fetch_sub(1, Release);
        }
    }
}

/// Waits for some microseconds. If that is in vain, lets other threads have the core.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_task_of_many_jobs_runs_once() {
        let mut pool = Pool::new(4).unwrap();
        for count in (0..2000).map(|job| job % 37) {
            let mut items = vec![0; count];
            pool.chunks(&mut items, 3, |index, chunk| chunk.iter_mut().for_each(|item| *item += index + 1));
            assert!(items.into_iter().eq((0..count).map(|item| item / 3 + 1)));
        }
    }

    #[test]
    fn parked_workers_wake_for_a_job() {
        let mut pool = Pool::new(3).unwrap();
        while pool.board.parked.load(SeqCst) < 2 {
            thread::sleep(PARK_AFTER);
        }
        let (all_three, leaders) = (Barrier::new(3), AtomicUsize::new(0));
        pool.run(3, |_| _ = leaders.fetch_add(all_three.wait().is_leader().into(), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::new(3).unwrap();
        let job = AssertUnwindSafe(|| pool.run(8, |index| assert!(index != 5, "on purpose")));
        assert_eq!(panic::catch_unwind(job).unwrap_err().downcast_ref(), Some(&"on purpose"));
        let sum = AtomicUsize::new(0);
        pool.run(8, |index| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
