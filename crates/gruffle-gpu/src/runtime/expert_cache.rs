//! Keeps a cache of experts up to date as steps run.
//!
//! A short step leaves all its misses to the CPU, and the host does not wait for it. Experts that have come into use
//! are uploaded beside such steps. A long step stops at each mixture, to upload the missing experts with the most
//! tokens. The device's table changes only in the order of the step's stream, so all kernels of a mixture see the same.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{mem, slice};

use gruffle_core::split::HostExperts;
use gruffle_core::{ExpertHits, Experts, Result};

use super::miss_server::{MissServer, RowSizes};
use crate::driver::{Address, Event, Stream};
use crate::heuristics::expert_cache::{Admission, Directory, ExpertCosts, MixtureShape};
use crate::kernel::{Launch, Library};
use crate::lower::{LoweredSegment, Pause};
use crate::memory::{CacheLayout, ExpertCopy, MixtureSlots};
use crate::plan::{CachedMixture, FusionPlan};

/// The most that is uploaded beside one short step, which should end before the next does.
const BACKGROUND_BYTES: usize = 48 << 20;
/// An expert's copy is short, so the bus would rest between those of one stream.
const COPY_STREAMS: usize = 2;

/// Where the experts are that replace others beside short steps. Each step takes them one stage further.
#[derive(Default)]
enum Replacement {
    #[default]
    None,
    /// Their slots are out of the table, but an earlier step may still be reading those.
    Vacated(Vec<Admission>),
    Sent(Vec<Admission>),
}

pub struct RunningCache {
    /// The streams that upload experts in turn, each with the end of its uploads that are waited for next.
    copies: Vec<(Stream, Event)>,
    /// The point in the step's stream that is waited for next.
    reached: Event,
    server: MissServer,
    directory: Directory,
    /// Whether the directory's table differs from the device's.
    is_stale: bool,
    replacement: Replacement,
    /// The uploads that have yet to be queued. Any that a failure leaves are queued before the next step.
    unsent: VecDeque<Admission>,
    /// Whether an upload may still be running.
    is_sending: bool,
    hits: ExpertHits,
    layout: CacheLayout,
    library: Arc<Library>,
}

impl RunningCache {
    /// Fills the cache. It must be dropped after the steps' stream, and before the layout's allocations.
    pub fn start(
        library: &Arc<Library>,
        plan: &FusionPlan,
        layout: CacheLayout,
        host: Box<dyn HostExperts>,
    ) -> Result<Self> {
        let context = &library.context;
        let mixtures = plan.cached.iter().map(|cached| &cached.mixture);
        let sizes = mixtures.map(|it| RowSizes { top_k: it.experts.chosen, width: plan.program.width(it.x) });
        let copy_stream = |_| Ok((Stream::new(context)?, Event::sleeping(context)?));
        let mut cache = Self {
            copies: (0..COPY_STREAMS).map(copy_stream).collect::<Result<_>>()?,
            reached: Event::sleeping(context)?,
            // SAFETY: the server is dropped with the cache, and so before the mailbox.
            server: unsafe { MissServer::start(layout.workspace.mailbox, sizes.collect(), host)? },
            directory: Directory::new(mixture_shapes(plan, &layout), layout.workspace.stride()),
            is_stale: true,
            replacement: Replacement::None,
            unsent: VecDeque::new(),
            is_sending: false,
            hits: ExpertHits::default(),
            layout,
            library: library.clone(),
        };
        let admissions = cache.directory.first_admissions(&cache.layout.pools);
        cache.directory.commit(&admissions);
        cache.unsent.extend(admissions);
        cache.settle()?;
        Ok(cache)
    }

    pub fn hits(&self) -> ExpertHits {
        self.hits
    }

    /// Prepares a step that has no pauses, and has this place in the queue.
    pub fn begin_short_step(&mut self, stream: &Stream, queue_index: usize) -> Result<()> {
        self.server.wake();
        if self.send_replacement(stream, queue_index)? {
            return Ok(());
        }
        self.settle()?;
        let admissions = self.directory.replace(BACKGROUND_BYTES);
        if !admissions.is_empty() {
            self.is_stale = true;
            self.replacement = Replacement::Vacated(admissions);
        }
        self.update_table(stream, queue_index)
    }

    /// Runs a step, and uploads experts at each of its pauses.
    ///
    /// # Safety
    /// The launches meet the demands of [`Library::run`].
    pub unsafe fn run_long_step(
        &mut self,
        stream: &Stream,
        queue_index: usize,
        LoweredSegment { launches, pauses, .. }: &LoweredSegment,
    ) -> Result<()> {
        self.send_replacement(stream, queue_index)?;
        self.settle()?;
        self.update_table(stream, queue_index)?;
        let library = self.library.clone();
        // SAFETY: the caller's promise.
        let run = |launches: &[Launch]| unsafe { library.run(stream, launches) };
        let mut done = 0;
        for (index, &pause @ Pause { launch, mixture, .. }) in pauses.iter().enumerate() {
            run(&launches[done..launch])?;
            stream.record(&self.reached)?;
            self.reached.wait()?;
            let (used, hits) = self.directory.admit_used(mixture, &self.routed_counts(pause));
            self.hits += hits;
            let needed_now = used.len();
            self.unsent.extend(used);
            if let Some(next) = pauses.get(index + 1).filter(|next| next.mixture == mixture + 1) {
                self.unsent.extend(self.directory.prefetch(next.mixture, next.tokens));
            }
            self.is_stale = true;
            self.update_table(stream, queue_index)?;
            // The CPU starts on its share before the uploads are queued, which takes a while.
            self.server.wake();
            done = launch + 1;
            run(&launches[launch..done])?;
            self.send(needed_now)?;
            self.mark_uploads()?;
            self.send(self.unsent.len())?;
            self.wait_for_marks()?;
        }
        self.server.wake();
        run(&launches[done..])
    }

    /// Queues the handing over of a step's counts, behind all its other launches.
    pub fn end_step(&self, stream: &Stream, queue_index: usize) -> Result<()> {
        let launch = self.layout.workspace.take_uses(self.layout.uses[queue_index].address);
        // SAFETY: both ends are the layout's, and the last step with this place has been collected.
        unsafe { self.library.run(stream, &[launch]) }
    }

    /// Takes the counts of a step that is done.
    pub fn count_uses(&mut self, queue_index: usize) {
        // SAFETY: the step is done, and no later one has its place yet.
        let words = unsafe { self.layout.uses[queue_index].as_slice::<u32>() };
        let (&misses, uses) = words.split_last().expect("the misses follow the uses");
        for (mixture, counts) in uses.chunks(self.layout.workspace.stride()).enumerate() {
            self.directory.count(mixture, counts);
        }
        self.hits += ExpertHits { hits: (uses.iter().sum::<u32>() - misses).into(), misses: misses.into() };
    }

    /// Starts the uploads into vacated slots, and returns whether there were any.
    fn send_replacement(&mut self, stream: &Stream, queue_index: usize) -> Result<bool> {
        let Replacement::Vacated(admissions) = &self.replacement else { return Ok(false) };
        let admissions = admissions.clone();
        // A step that failed may not have given the device the table without these slots.
        self.update_table(stream, queue_index)?;
        self.reached.wait()?;
        self.unsent.extend(&admissions);
        self.replacement = Replacement::Sent(admissions);
        self.send(self.unsent.len()).map(|()| true)
    }

    /// Waits until all uploads have arrived, and enters a replacement that has been sent.
    fn settle(&mut self) -> Result<()> {
        self.send(self.unsent.len())?;
        if self.is_sending {
            self.mark_uploads()?;
            self.wait_for_marks()?;
            self.is_sending = false;
        }
        if let Replacement::Sent(admissions) = mem::take(&mut self.replacement) {
            self.directory.commit(&admissions);
            self.is_stale = true;
        }
        Ok(())
    }

    fn mark_uploads(&self) -> Result<()> {
        self.copies.iter().try_for_each(|(stream, mark)| stream.record(mark))
    }

    fn wait_for_marks(&self) -> Result<()> {
        self.copies.iter().try_for_each(|(_, mark)| mark.wait())
    }

    /// Queues the first so many unsent uploads.
    fn send(&mut self, count: usize) -> Result<()> {
        self.is_sending |= count > 0;
        for (stream, _) in self.copies.iter().cycle().take(count) {
            let Admission { mixture, expert, slot } = self.unsent[0];
            for &ExpertCopy { from, to, bytes } in &self.layout.mixtures[mixture].copies {
                // SAFETY: the pinned experts were written at load alone, and no kernel reads the slot now.
                unsafe {
                    let matrix = slice::from_raw_parts((from as *const u8).add(expert * bytes), bytes);
                    stream.upload(to + (slot as usize * bytes) as Address, matrix)?;
                }
            }
            self.unsent.pop_front();
        }
        Ok(())
    }

    /// Queues the table for the device, if it has changed, and marks the point after which no kernel reads the old one.
    fn update_table(&mut self, stream: &Stream, queue_index: usize) -> Result<()> {
        if self.is_stale {
            let staged = self.layout.tables[queue_index];
            // SAFETY: the kernel that last read this place's table has been waited for.
            unsafe {
                staged.as_slice().copy_from_slice(self.directory.table());
                self.library.run(stream, &[self.layout.workspace.set_table(staged.address)])?;
            }
            stream.record(&self.reached)?;
            self.is_stale = false;
        }
        Ok(())
    }

    /// The tokens of each expert, from the routes that a step has left at a pause.
    fn routed_counts(&self, Pause { mixture, tokens, .. }: Pause) -> Vec<u32> {
        let Experts { count, chosen } = self.directory.experts(mixture);
        // SAFETY: the stream has been waited for.
        let routes = unsafe { self.layout.workspace.routes.as_slice::<f32>() };
        let mut counts = vec![0; count];
        for route in routes.chunks(2 * chosen).take(tokens) {
            route[..chosen].iter().for_each(|&expert| counts[expert as usize] += 1);
        }
        counts
    }
}

fn mixture_shapes(plan: &FusionPlan, layout: &CacheLayout) -> Vec<MixtureShape> {
    let rates = plan.expert_cache.expect("the plan has a cache").rates;
    let shape =
        |(CachedMixture { mixture, .. }, MixtureSlots { pool, copies }): (&CachedMixture, &MixtureSlots)| {
            let expert_bytes: usize = copies.iter().map(|copy| copy.bytes).sum();
            let seconds = |work: usize, rate: u64| work as f64 / rate as f64;
            let costs = ExpertCosts {
                upload: seconds(expert_bytes, rates.bus_bytes),
                read: seconds(expert_bytes, rates.read_bytes),
                multiply: seconds(mixture.expert_weights(&plan.program), rates.products),
                return_row: seconds(plan.program.width(mixture.x) * size_of::<f32>(), rates.bus_bytes),
            };
            MixtureShape { pool: *pool, experts: mixture.experts, expert_bytes, costs }
        };
    plan.cached.iter().zip(&layout.mixtures).map(shape).collect()
}
