//! A thread of a kernel, as a fiber, and the calls that it makes to the emulator.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::ptr;

use corosensei::stack::{self, StackPointer};
use corosensei::{Coroutine, Yielder};

use crate::instructions::{Instruction, Registers};
use crate::memory::{GARBAGE, Region};

/// Twin of `emulator::Place`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Place {
    pub thread: u32,
    pub block: u32,
    pub threads: u32,
    pub blocks: u32,
    pub shared: *mut u8,
}

/// Why a fiber stopped before its end.
#[derive(Clone, Copy)]
pub enum Stop {
    /// The thread waits for the rest of its warp.
    At(Instruction, *mut Registers),
    /// The thread has faulted, and cannot go on.
    Faulted(*const Fault),
}

/// What a thread did wrong. It lies on the fiber's stack, and owns nothing, since that is never unwound.
pub enum Fault {
    Signal { signal: i32, address: usize },
    Check { what: &'static CStr, file: &'static CStr, line: u32 },
}

/// A module's entry, which takes the kernel's parameter.
pub type Entry = unsafe extern "C" fn(*const u8);

pub struct Stack {
    region: Region,
    stagger: usize,
}

impl Stack {
    const BYTES: usize = 256 << 10;

    /// Neighbouring stacks start at different offsets, or all of a warp's frames would fall into the same sets of the cache.
    pub fn new(thread: usize) -> Option<Self> {
        Some(Self { region: Region::reserve(Self::BYTES)?, stagger: thread % 64 * 320 })
    }

    pub fn guards(&self, address: usize) -> bool {
        self.region.mapping().contains(&address)
    }
}

// SAFETY: both ends are aligned, and the lower one takes in a guard.
unsafe impl stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.region.range().end - self.stagger).expect("nothing is mapped at zero")
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.region.mapping().start).expect("nothing is mapped at zero")
    }
}

pub struct Fiber<'a> {
    /// Dropping the coroutine would unwind a kernel's frames, which own nothing.
    coroutine: ManuallyDrop<Coroutine<(), Stop, (), &'a mut Stack>>,
    thread: &'a Thread,
}

impl<'a> Fiber<'a> {
    /// # Safety
    /// `arguments` suit `entry`, and both stay valid for as long as the fiber is resumed.
    pub unsafe fn new(thread: &'a Thread, stack: &'a mut Stack, entry: Entry, arguments: *const u8) -> Self {
        let body = move |yielder: &Yielder<(), Stop>, ()| {
            thread.yielder.set(yielder);
            // SAFETY: the caller's promise.
            unsafe { entry(arguments) };
        };
        // SAFETY: the fiber borrows the thread for as long as it lives.
        Self { coroutine: ManuallyDrop::new(unsafe { Coroutine::with_stack_unchecked(stack, body) }), thread }
    }

    /// Runs the fiber until it stops, or ends with `None`.
    #[inline]
    pub fn resume(&mut self) -> Option<Stop> {
        RUNNING.set(self.thread);
        let stop = self.coroutine.resume(()).as_yield();
        RUNNING.set(ptr::null());
        stop
    }
}

/// What a fiber keeps outside its stack.
pub struct Thread {
    place: Place,
    yielder: Cell<*const Yielder<(), Stop>>,
    copies: Cell<VecDeque<Transfer>>,
    committed: Cell<u32>,
}

impl Thread {
    pub fn new(place: Place) -> Self {
        Self { place, yielder: Cell::new(ptr::null()), copies: Cell::default(), committed: Cell::new(0) }
    }

    #[inline]
    fn stop(&self, stop: Stop) {
        // SAFETY: only the fiber calls this, and its yielder lives as long as it does.
        unsafe { &*self.yielder.get() }.suspend(stop);
    }
}

/// An asynchronous copy on its way.
struct Transfer {
    to: *mut [u8; 16],
    bytes: [u8; 16],
    group: u32,
}

thread_local! {
    static RUNNING: Cell<*const Thread> = const { Cell::new(ptr::null()) };
}

/// Ends the running fiber. It returns only if there is none.
pub fn abandon(fault: Fault) {
    // SAFETY: a thread outlives its fiber.
    if let Some(thread) = unsafe { RUNNING.get().as_ref() } {
        thread.stop(Stop::Faulted(&fault));
    }
}

/// # Safety
/// A fiber is running.
unsafe fn running<'a>() -> &'a Thread {
    // SAFETY: the caller's promise, and a thread outlives its fiber.
    unsafe { &*RUNNING.get() }
}

/// Twin of `emulator::Host`. Only fibers make these calls.
#[repr(C)]
pub struct Host {
    place: unsafe extern "C" fn() -> *const Place,
    meet: unsafe extern "C" fn(Instruction, *mut Registers),
    start_copy: unsafe extern "C" fn(*mut [u8; 16], *const [u8; 16]),
    commit_copies: unsafe extern "C" fn(),
    land_copies: unsafe extern "C" fn(u32),
    fail: unsafe extern "C" fn(*const c_char, *const c_char, u32),
}

pub const HOST: Host = Host { place, meet, start_copy, commit_copies, land_copies, fail };

unsafe extern "C" fn place() -> *const Place {
    // SAFETY: a fiber calls.
    unsafe { &running().place }
}

unsafe extern "C" fn meet(instruction: Instruction, registers: *mut Registers) {
    // SAFETY: a fiber calls.
    unsafe { running() }.stop(Stop::At(instruction, registers));
}

/// A real copy lands at any time before its wait, so until then neither the old bytes nor the new may be used.
unsafe extern "C" fn start_copy(to: *mut [u8; 16], from: *const [u8; 16]) {
    // SAFETY: a fiber calls, and a bad address faults like any other of the kernel's.
    let (thread, bytes) = unsafe {
        to.write_volatile([GARBAGE; 16]);
        (running(), from.read_volatile())
    };
    let mut copies = thread.copies.take();
    copies.push_back(Transfer { to, bytes, group: thread.committed.get() });
    thread.copies.set(copies);
}

unsafe extern "C" fn commit_copies() {
    // SAFETY: a fiber calls.
    unsafe { running() }.committed.update(|groups| groups + 1);
}

/// Lands every committed group but the last `pending`.
unsafe extern "C" fn land_copies(pending: u32) {
    // SAFETY: a fiber calls.
    let thread = unsafe { running() };
    let mut copies = thread.copies.take();
    let due = copies.partition_point(|copy| copy.group + pending < thread.committed.get());
    for Transfer { to, bytes, .. } in copies.drain(..due) {
        // SAFETY: starting the copy wrote there.
        unsafe { to.write(bytes) };
    }
    thread.copies.set(copies);
}

unsafe extern "C" fn fail(what: *const c_char, file: *const c_char, line: u32) {
    // SAFETY: both are literals of the module, which outlives the report.
    abandon(unsafe { Fault::Check { what: CStr::from_ptr(what), file: CStr::from_ptr(file), line } });
}
