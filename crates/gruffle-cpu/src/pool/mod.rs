//! A work-stealing thread pool that runs one job at a time.
//!
//! Each thread is dealt a contiguous run of tasks, so it reads memory in one stream, and steals from the others
//! only when it has run out. A job ends when its tasks have, without a barrier, so a worker that the system has
//! paused between two jobs holds up no other.

mod event_count;
mod task_queue;

use std::any::Any;
use std::ops::{Range, RangeInclusive};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use gruffle_core::{Error, Result};

use crate::memory::Disjoint;
use event_count::{Backoff, EventCount, SPIN_TIME};
use task_queue::{End, TaskQueue};

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

/// A pool that several programs take turns on. With one each, the idle pool's threads would spin on the cores that the
/// busy one needs.
#[derive(Clone)]
pub struct SharedPool(Arc<Mutex<Pool>>);

impl SharedPool {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Pool::new(threads)?))))
    }

    pub fn lock(&self) -> MutexGuard<'_, Pool> {
        // A task's panic is passed on only once its job has ended, so the pool is still sound.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The state that all of a pool's threads share.
#[derive(Default)]
struct Shared {
    /// One queue for each thread. The first belongs to the thread that calls the pool.
    queues: Vec<TaskQueue>,
    progress: Progress,
    dealt: EventCount,
    finished: EventCount,
    closed: AtomicBool,
}

/// The fields that change with every job, in a cache line of their own to avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
struct Progress {
    job: AtomicPtr<Job<'static>>,
    max_run: AtomicUsize,
    unfinished: AtomicUsize,
}

struct Job<'a> {
    tasks: &'a (dyn Fn(Range<usize>) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// Starts a pool. The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let shared =
            Shared { queues: (0..threads).map(|_| TaskQueue::default()).collect(), ..Shared::default() };
        let mut pool = Self { shared: Arc::new(shared), workers: Vec::new() };
        let oversubscribed =
            thread::available_parallelism().is_ok_and(|processors| threads > processors.get());
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let backoff = Backoff::new(oversubscribed);
            let worker = thread::Builder::new()
                .name(format!("gruffle-cpu-{index}"))
                .spawn(move || shared.serve(index, backoff));
            let failure = |error| Error::Device(format!("cannot start {threads} threads: {error}"));
            pool.workers.push(worker.map_err(failure)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// A parallel for: calls `tasks` with runs that hold each number below `count` once. The start of `grain` is
    /// the fewest tasks that are worth a thread, and its end the most that a thread may take at once.
    pub fn runs(&mut self, count: usize, grain: RangeInclusive<usize>, tasks: impl Fn(Range<usize>) + Sync) {
        let shared = &*self.shared;
        let threads = self.threads().min(count / grain.start());
        if threads < 2 {
            return (0..count)
                .step_by(*grain.end())
                .for_each(|start| tasks(start..count.min(start + grain.end())));
        }
        assert!(count <= TaskQueue::MAX_TASKS);
        let job = Job { tasks: &tasks, panic: Mutex::new(None) };
        shared.progress.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.progress.max_run.store(*grain.end(), Relaxed);
        shared.progress.unfinished.store(count, Relaxed);
        for (index, queue) in shared.queues[..threads].iter().enumerate() {
            queue.deal(count * index / threads..count * (index + 1) / threads);
        }
        shared.dealt.notify_all();
        shared.work(0);
        // The caller spins and never yields, since every worker waits for it to deal the next job.
        shared.finished.wait(|| shared.progress.unfinished.load(Acquire) == 0, |waited| waited < SPIN_TIME);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }

    /// Calls `task` once with each number below `count`.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        self.runs(count, 1..=1, |run| run.for_each(&task));
    }

    /// Calls `task` with each chunk of `items`, and the chunk's number.
    pub fn chunks<T: Send>(&mut self, items: &mut [T], size: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let count = items.len();
        let items = Disjoint::new(items);
        self.run(count.div_ceil(size), |index| {
            // SAFETY: chunks do not overlap, and each number comes once.
            task(index, unsafe { items.slice(index * size..count.min((index + 1) * size)) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Relaxed);
        self.shared.dealt.notify_all();
        // Workers catch their tasks' panics, so there is no failure to pass on.
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

impl Shared {
    fn serve(&self, thread: usize, mut backoff: Backoff) {
        let called = || self.queues[thread].len() > 0 || self.closed.load(Relaxed);
        while !self.closed.load(Relaxed) {
            self.dealt.wait(called, |waited| backoff.stay_awake(waited));
            self.work(thread);
        }
    }

    /// Runs a thread's own tasks, and then steals from whichever queue has the most left.
    fn work(&self, thread: usize) {
        let Progress { job, max_run, unfinished } = &self.progress;
        let mut done = 0;
        let mut run = |run: Range<usize>| {
            // SAFETY: this thread has taken tasks, so `Pool::runs` published this job before, and neither
            // returns nor unwinds until they are counted as finished.
            let Job { tasks, panic } = unsafe { &*job.load(Relaxed) };
            done += run.len();
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| tasks(run))) {
                panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
            }
        };
        let (before, after) = self.queues.split_at(thread);
        while let Some(tasks) = after[0].take(End::Front, max_run) {
            run(tasks);
        }
        while let Some(queue) = fullest(after.iter().chain(before)) {
            queue.take(End::Back, max_run).into_iter().for_each(&mut run);
        }
        if done > 0 && unfinished.fetch_sub(done, Release) == done {
            self.finished.notify_all();
        }
    }
}

fn fullest<'a>(queues: impl Iterator<Item = &'a TaskQueue>) -> Option<&'a TaskQueue> {
    let busy = queues.map(|queue| (queue.len(), queue)).filter(|&(left, _)| left > 0);
    busy.max_by_key(|&(left, _)| left).map(|(_, queue)| queue)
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
    fn runs_cover_their_job_once_and_keep_to_the_grain() {
        for (threads, min_run, max_run) in [(1, 1, 7), (3, 1, 1000), (5, 40, 9)] {
            let mut pool = Pool::new(threads).unwrap();
            for count in 0..300 {
                let runs = Mutex::new(Vec::new());
                pool.runs(count, min_run..=max_run, |run| runs.lock().unwrap().push(run));
                let mut runs = runs.into_inner().unwrap();
                runs.sort_by_key(|run| run.start);
                assert!(runs.iter().all(|run| (1..=max_run).contains(&run.len())));
                assert!(runs.into_iter().flatten().eq(0..count));
            }
        }
    }

    #[test]
    fn the_others_take_over_from_a_thread_that_is_stuck() {
        let (mut pool, done) = (Pool::new(2).unwrap(), AtomicUsize::new(0));
        pool.run(20, |index| {
            while index == 0 && done.load(Relaxed) < 19 {
                thread::yield_now();
            }
            done.fetch_add(1, Relaxed);
        });
        assert_eq!(done.into_inner(), 20);
    }

    #[test]
    fn sleeping_workers_wake_for_a_job_and_its_owner_for_its_end() {
        let (mut pool, owner) = (Pool::new(3).unwrap(), thread::current().id());
        let (shared, all_three) = (Arc::clone(&pool.shared), Barrier::new(3));
        shared.dealt.await_sleeper();
        let mut done = [false; 3];
        pool.chunks(&mut done, 1, |_, done| {
            all_three.wait();
            if thread::current().id() != owner {
                shared.finished.await_sleeper();
            }
            done[0] = true;
        });
        assert_eq!(done, [true; 3]);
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
