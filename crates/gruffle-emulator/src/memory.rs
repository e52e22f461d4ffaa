//! Memory that shows a stray access: pages that fault on both sides, and canaries in what alignment leaves over.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{ptr, slice};

/// A byte of NaN in every float format. Fresh memory holds it, and so do the canaries.
pub const GARBAGE: u8 = 0xff;

/// The size of a guard, and a multiple of every page size.
const GUARD: usize = 64 << 10;
/// The widest access that a kernel makes.
const VECTOR: usize = 16;
/// How far before its start a stray write is noticed.
const CANARY_BEFORE: usize = 256;

/// Bytes that end where a guard begins, or less than a vector before it.
pub struct Region {
    mapping: Range<usize>,
    usable: Range<usize>,
}

impl Region {
    /// Maps a region, or gives `None` if the system has no room. The bytes start as zeros, and cost nothing until they are touched.
    pub fn reserve(bytes: usize) -> Option<Self> {
        let inside = bytes.checked_add(CANARY_BEFORE + VECTOR)?.checked_next_multiple_of(GUARD)?;
        let whole = inside.checked_add(2 * GUARD)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), whole, libc::PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        let first = start as usize + GUARD + inside - bytes.next_multiple_of(VECTOR);
        let region = Self { mapping: start as usize..start as usize + whole, usable: first..first + bytes };
        // SAFETY: the range lies inside the mapping.
        let status = unsafe { libc::mprotect(start.add(GUARD), inside, libc::PROT_READ | libc::PROT_WRITE) };
        (status == 0).then_some(region)
    }

    /// A region that is full of garbage, or `None` if the system has no room.
    pub fn new(bytes: usize) -> Option<Self> {
        Self::reserve(bytes).inspect(Self::spoil)
    }

    pub fn range(&self) -> Range<usize> {
        self.usable.clone()
    }

    /// The whole mapping, with the guards.
    pub fn mapping(&self) -> Range<usize> {
        self.mapping.clone()
    }

    /// Fills the bytes and the canaries with garbage.
    pub fn spoil(&self) {
        let [before, after] = self.canaries();
        // SAFETY: all of it is writable, and no reference points into it.
        unsafe { (before.start as *mut u8).write_bytes(GARBAGE, after.end - before.start) };
    }

    /// The address of a canary that was overwritten.
    pub fn trampled(&self) -> Option<usize> {
        self.canaries().into_iter().find_map(|canary| {
            // SAFETY: it is readable, and kernels that might write it run on this thread.
            let bytes = unsafe { slice::from_raw_parts(canary.start as *const u8, canary.len()) };
            Some(canary.start + bytes.iter().position(|&byte| byte != GARBAGE)?)
        })
    }

    /// Where an address lies, if it is near.
    pub fn locate(&self, address: usize, what: &str) -> Option<String> {
        let (offset, bytes) = (address.wrapping_sub(self.usable.start).cast_signed(), self.usable.len());
        self.mapping.contains(&address).then(|| format!("byte {offset} of {what} of {bytes} bytes"))
    }

    fn canaries(&self) -> [Range<usize>; 2] {
        [self.usable.start - CANARY_BEFORE..self.usable.start, self.usable.end..self.mapping.end - GUARD]
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's only owner.
        unsafe { libc::munmap(self.mapping.start as *mut _, self.mapping.len()) };
    }
}

/// A device's allocations, by where their mappings start.
#[derive(Default)]
pub struct Heap(BTreeMap<usize, Region>);

impl Heap {
    pub fn insert(&mut self, region: Region) {
        self.0.insert(region.mapping.start, region);
    }

    pub fn remove(&mut self, address: usize) -> Option<Region> {
        let key = self.around(address).filter(|region| region.usable.start == address)?.mapping.start;
        self.0.remove(&key)
    }

    /// The allocation that holds the address, or whose guards do.
    pub fn around(&self, address: usize) -> Option<&Region> {
        let (_, region) = self.0.range(..=address).next_back()?;
        region.mapping.contains(&address).then_some(region)
    }

    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        self.around(address).is_some_and(|region| is_within(&region.usable, address, bytes))
    }
}

pub fn is_within(range: &Range<usize>, address: usize, bytes: usize) -> bool {
    range.start <= address && address.checked_add(bytes).is_some_and(|end| end <= range.end)
}
