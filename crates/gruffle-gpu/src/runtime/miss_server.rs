//! The thread that answers a GPU's requests for the experts that its cache lacks: see `kernels/moe/cache.cuh`.
//!
//! A kernel polls for each answer. So this thread never calls the driver, whose locks another thread may hold while
//! it waits for that kernel.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, mem};

use gruffle_core::split::{HostExperts, Miss};
use gruffle_core::{Error, Result};

use crate::kernel::moe::PostedMiss;
use crate::launch::expert_cache::{HostMailbox, Request};

/// How often the thread looks for a request before it offers its core to others.
const SPINS: usize = 4096;
/// After so long with neither a request nor a launch, the thread sleeps between looks.
const SPIN_TIME: Duration = Duration::from_millis(20);
/// A sleep is this share of the quiet time before it, so a request that does still come is hardly delayed.
const SLEEP_PARTS: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// The sizes of one mixture's part of the mailbox.
#[derive(Clone, Copy, Debug)]
pub struct RowSizes {
    pub top_k: usize,
    pub width: usize,
}

pub struct MissServer {
    flags: Arc<Flags>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Flags {
    has_launched: AtomicBool,
    is_closed: AtomicBool,
}

struct Worker {
    mailbox: HostMailbox,
    mixtures: Vec<RowSizes>,
    host: Box<dyn HostExperts>,
    misses: Vec<Miss>,
}

impl MissServer {
    /// # Safety
    /// The mailbox outlives the server, and only the cache's kernels use it otherwise.
    pub unsafe fn start(
        mailbox: HostMailbox,
        mixtures: Vec<RowSizes>,
        host: Box<dyn HostExperts>,
    ) -> Result<Self> {
        let flags = Arc::<Flags>::default();
        let (worker, its_flags) = (Worker { mailbox, mixtures, host, misses: Vec::new() }, flags.clone());
        let thread =
            thread::Builder::new().name("gruffle-misses".into()).spawn(move || worker.run(&its_flags));
        let thread = thread.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        Ok(Self { flags, thread: Some(thread) })
    }

    /// Tells the thread that a request may come soon.
    pub fn wake(&self) {
        self.flags.has_launched.store(true, Relaxed);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for MissServer {
    fn drop(&mut self) {
        self.flags.is_closed.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // The thread catches the panics of its work, so there is none to pass on.
            _ = thread.join();
        }
    }
}

impl Worker {
    fn run(mut self, flags: &Flags) {
        // SAFETY: the word is aligned, outlives the thread, and is only ever accessed whole.
        let word = unsafe { AtomicU64::from_ptr(self.mailbox.request.address as *mut u64) };
        let poll = |_| {
            hint::spin_loop();
            Request::from_word(word.load(Acquire))
        };
        let mut quiet_since = Instant::now();
        while !flags.is_closed.load(Relaxed) {
            match (0..SPINS).find_map(poll) {
                Some(request) => {
                    self.answer(request);
                    word.store(0, Release);
                    quiet_since = Instant::now();
                }
                None if flags.has_launched.swap(false, Relaxed) => quiet_since = Instant::now(),
                None if quiet_since.elapsed() < SPIN_TIME => thread::yield_now(),
                None => thread::park_timeout(LONGEST_SLEEP.min(quiet_since.elapsed() / SLEEP_PARTS)),
            }
        }
    }

    fn answer(&mut self, Request { mixture, tokens }: Request) {
        let RowSizes { top_k, width } = self.mixtures[mixture];
        let HostMailbox { misses, inputs, sums, .. } = self.mailbox;
        // SAFETY: no kernel touches these from its request until the answer.
        let (posted, inputs, sums) =
            unsafe { (misses.as_slice::<PostedMiss>(), inputs.as_slice(), sums.as_slice::<f32>()) };
        self.misses.clear();
        for (assignment, posted) in posted[..tokens * top_k].iter_mut().enumerate() {
            let PostedMiss { expert_plus_one, weight } = mem::take(posted);
            let expert = (expert_plus_one as usize).checked_sub(1);
            self.misses.extend(expert.map(|expert| Miss { token: assignment / top_k, expert, weight }));
        }
        let compute = || self.host.compute(mixture, &mut self.misses, inputs, sums);
        // The GPU must get an answer in any case, and NaN makes the step fail.
        if panic::catch_unwind(AssertUnwindSafe(compute)).is_err() {
            sums[..tokens * width].fill(f32::NAN);
        }
    }
}
