//! Runs a kernel's blocks, one after another in a shuffled order, and explains what goes wrong.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use gruffle_gpu::driver::Grid;

use crate::block::{self, Failure};
use crate::fiber::{Fault, Fiber, Place, Stack, Thread};
use crate::lock::lock;
use crate::memory::{GARBAGE, Heap, Region};
use crate::module::Module;

const NO_ROOM: &str = "the host has no room for its stacks and shared memory";

/// A kernel with its arguments.
#[derive(Clone)]
pub struct Launch {
    pub module: Arc<Module>,
    pub grid: Grid,
    pub arguments: Vec<u8>,
}

/// What a running block needs. It is kept for later launches, since mapping it costs more than most of them.
#[derive(Default)]
pub struct Workspace {
    stacks: Vec<Stack>,
    shared_by_size: HashMap<u32, Region>,
}

impl Launch {
    /// # Safety
    /// The arguments suit the kernel.
    pub unsafe fn run(
        &self,
        lanes: usize,
        heap: &Mutex<Heap>,
        Workspace { stacks, shared_by_size }: &mut Workspace,
        rng: &mut Rng,
    ) -> Result<(), String> {
        let Grid { blocks, threads, shared_bytes, .. } = self.grid;
        for thread in stacks.len()..threads as usize {
            stacks.push(Stack::new(thread).ok_or(NO_ROOM)?);
        }
        let shared = match shared_by_size.entry(shared_bytes) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Region::reserve(shared_bytes as usize).ok_or(NO_ROOM)?),
        };
        let (statics, mut order) = (self.module.statics(), Vec::from_iter(0..blocks));
        rng.shuffle(&mut order);
        for block in order {
            shared.spoil();
            // SAFETY: they are this thread's own, and plain data.
            unsafe { (statics.start as *mut u8).write_bytes(GARBAGE, statics.len()) };
            let place =
                |thread| Place { thread, block, threads, blocks, shared: shared.range().start as *mut u8 };
            let states: Vec<_> = (0..threads).map(place).map(Thread::new).collect();
            // SAFETY: the caller's promise, and `self` outlives the fibers.
            let start = |(state, stack)| unsafe {
                Fiber::new(state, stack, self.module.entry, self.arguments.as_ptr())
            };
            let mut fibers: Vec<_> = states.iter().zip(stacks.iter_mut()).map(start).collect();
            let outcome = block::run(&mut fibers, lanes, &[shared.range(), statics.clone()], rng);
            drop(fibers);
            let locate = |address| locate(address, shared, stacks, &lock(heap));
            outcome.map_err(|failure| format!("block {block}, {}", explain(failure, locate)))?;
            if let Some(address) = shared.trampled() {
                return Err(format!("block {block} wrote {}", locate(address)));
            }
        }
        self.check_canaries(&lock(heap))
    }

    /// Checks the canaries of each allocation that an argument points into.
    fn check_canaries(&self, heap: &Heap) -> Result<(), String> {
        let pointers = self.arguments.as_chunks().0.iter().map(|&bytes| usize::from_ne_bytes(bytes));
        let trampled = |region: &Region| region.locate(region.trampled()?, "an allocation");
        match pointers.filter_map(|pointer| heap.around(pointer)).find_map(trampled) {
            Some(place) => Err(format!("it wrote {place}")),
            None => Ok(()),
        }
    }
}

fn locate(address: usize, shared: &Region, stacks: &[Stack], heap: &Heap) -> String {
    let past_a_stack =
        || stacks.iter().any(|stack| stack.guards(address)).then(|| "the end of its stack".into());
    (shared.locate(address, "shared memory"))
        .or_else(|| heap.around(address)?.locate(address, "an allocation"))
        .or_else(past_a_stack)
        .unwrap_or_else(|| format!("address {address:#x}, which is near no allocation"))
}

fn explain(failure: Failure, locate: impl Fn(usize) -> String) -> String {
    let (thread, fault) = match failure {
        Failure::Warp { warp, what } => return format!("warp {warp}: {what}"),
        // SAFETY: it lies on the fiber's stack, which nothing has used since.
        Failure::Thread { thread, fault } => (thread, unsafe { &*fault }),
    };
    let what = match *fault {
        Fault::Check { what, file, line } => {
            format!("{} at {}:{line}", what.to_string_lossy(), file.to_string_lossy())
        }
        Fault::Signal { signal: libc::SIGFPE, .. } => "an integer division by zero".into(),
        Fault::Signal { signal: libc::SIGILL, .. } => "a trap".into(),
        Fault::Signal { address, .. } => format!("it touched {}", locate(address)),
    };
    format!("thread {thread}: {what}")
}
