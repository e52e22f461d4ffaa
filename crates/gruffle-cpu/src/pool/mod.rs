//! Threads that share out the tasks of one job at a time.
//!
//! Each thread is dealt a run of tasks, so it reads memory in one stream and meets the others only when it has
//! run out and helps them. A job ends when its tasks have, not when every worker has looked in: one that the
//! system has paused between two jobs holds up no other.

mod bell;
mod share;

use std::any::Any;
use std::ops::{Range, RangeInclusive};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use gruffle_core::{Error, Result};

use crate::memory::Disjoint;
use bell::{Bell, Patience, SPIN_TIME};
use share::{End, Share};

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

/// Where the threads meet.
#[derive(Default)]
struct Board {
    /// One for each thread. The first is for the one that runs the job.
    shares: Vec<Share>,
    progress: Progress,
    dealt: Bell,
    finished: Bell,
    closed: AtomicBool,
}

/// What changes with every job, in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Progress {
    job: AtomicPtr<Job<'static>>,
    most_at_once: AtomicUsize,
    unfinished: AtomicUsize,
}

struct Job<'a> {
    tasks: &'a (dyn Fn(Range<usize>) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// The thread that runs a job counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let board = Board { shares: (0..threads).map(|_| Share::default()).collect(), ..Board::default() };
        let mut pool = Self { board: Arc::new(board), workers: Vec::new() };
        let oversubscribed =
            thread::available_parallelism().is_ok_and(|processors| threads > processors.get());
        for index in 1..threads {
            let (board, patience) = (Arc::clone(&pool.board), Patience::new(oversubscribed));
            let worker = thread::Builder::new()
                .name(format!("gruffle-cpu-{index}"))
                .spawn(move || board.serve(index, patience));
            let failure = |error| Error::Device(format!("cannot start {threads} threads: {error}"));
            pool.workers.push(worker.map_err(failure)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.shares.len()
    }

    /// Calls `tasks` with runs that hold each number below `count` once. The start of `grain` is the fewest that
    /// are worth a thread, and its end the most that a thread may take before the others have a chance.
    pub fn runs(&mut self, count: usize, grain: RangeInclusive<usize>, tasks: impl Fn(Range<usize>) + Sync) {
        let (board, threads) = (&*self.board, self.threads().min(count / grain.start()));
        if threads < 2 {
            return (0..count)
                .step_by(*grain.end())
                .for_each(|start| tasks(start..count.min(start + grain.end())));
        }
        assert!(count <= Share::MAX_TASKS);
        let job = Job { tasks: &tasks, panic: Mutex::new(None) };
        board.progress.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        board.progress.most_at_once.store(*grain.end(), Relaxed);
        board.progress.unfinished.store(count, Relaxed);
        for (index, share) in board.shares[..threads].iter().enumerate() {
            share.deal(count * index / threads..count * (index + 1) / threads);
        }
        board.dealt.ring();
        board.work(0);
        // All threads need this one for their next job, so it never risks a yield.
        board.finished.wait(|| board.progress.unfinished.load(Acquire) == 0, |waited| waited < SPIN_TIME);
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
        let (count, items) = (items.len(), Disjoint::new(items));
        self.run(count.div_ceil(size), |index| {
            // SAFETY: chunks do not overlap, and each number comes once.
            task(index, unsafe { items.slice(index * size..count.min((index + 1) * size)) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        self.board.dealt.ring();
        // Workers catch their tasks' panics, so there is no failure to pass on.
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

impl Board {
    fn serve(&self, thread: usize, mut patience: Patience) {
        let called = || self.shares[thread].len() > 0 || self.closed.load(Relaxed);
        while !self.closed.load(Relaxed) {
            self.dealt.wait(called, |waited| patience.stay_awake(waited));
            self.work(thread);
        }
    }

    /// Does a thread's own tasks, and then helps whoever has the most left.
    fn work(&self, thread: usize) {
        let (Progress { job, most_at_once, unfinished }, mut done) = (&self.progress, 0);
        let mut run = |run: Range<usize>| {
            // SAFETY: this thread has taken tasks, so `Pool::runs` published this job before, and neither
            // returns nor unwinds until they are counted as finished.
            let Job { tasks, panic } = unsafe { &*job.load(Relaxed) };
            done += run.len();
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| tasks(run))) {
                panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
            }
        };
        let (before, after) = self.shares.split_at(thread);
        while let Some(tasks) = after[0].take(End::Front, most_at_once) {
            run(tasks);
        }
        while let Some(share) = fullest(after.iter().chain(before)) {
            share.take(End::Back, most_at_once).into_iter().for_each(&mut run);
        }
        if done > 0 && unfinished.fetch_sub(done, Release) == done {
            self.finished.ring();
        }
    }
}

fn fullest<'a>(shares: impl Iterator<Item = &'a Share>) -> Option<&'a Share> {
    let busy = shares.map(|share| (share.len(), share)).filter(|&(left, _)| left > 0);
    busy.max_by_key(|&(left, _)| left).map(|(_, share)| share)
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
        for (threads, least, most) in [(1, 1, 7), (3, 1, 1000), (5, 40, 9)] {
            let mut pool = Pool::new(threads).unwrap();
            for count in 0..300 {
                let runs = Mutex::new(Vec::new());
                pool.runs(count, least..=most, |run| runs.lock().unwrap().push(run));
                let mut runs = runs.into_inner().unwrap();
                runs.sort_by_key(|run| run.start);
                assert!(runs.iter().all(|run| (1..=most).contains(&run.len())));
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
        let (board, all_three) = (Arc::clone(&pool.board), Barrier::new(3));
        board.dealt.await_sleeper();
        let mut done = [false; 3];
        pool.chunks(&mut done, 1, |_, done| {
            all_three.wait();
            if thread::current().id() != owner {
                board.finished.await_sleeper();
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
