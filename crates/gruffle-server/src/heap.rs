//! Giving freed memory back to the system.
//!
//! glibc keeps what a thread has freed in that thread's arena, so a server would grow to the sum of its threads' peaks.

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

/// Trimming locks each arena in turn, and trimmed pages fault when they are used again, so it is rare.
const PERIOD: Duration = Duration::from_secs(5);

pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call gives back only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

pub async fn trim_regularly() {
    loop {
        sleep(PERIOD).await;
        // This fails only when the runtime is shutting down.
        let _ = spawn_blocking(trim).await;
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    /// This is a multiple of every page size.
    const ALIGNMENT: usize = 64 << 10;

    fn is_resident(address: usize) -> bool {
        let mut state = 0;
        // SAFETY: the call reads no memory, and writes one byte for the one page.
        unsafe { libc::mincore(address as *mut _, 1, &mut state) == 0 && state & 1 == 1 }
    }

    #[test]
    fn freed_memory_between_live_allocations_goes_back() {
        let page_of = |(_, block): &(usize, Vec<u8>)| block.as_ptr().addr().next_multiple_of(ALIGNMENT);
        let blocks = (0..400).map(|index| (index, vec![1; ALIGNMENT]));
        let (live, freed): (Vec<_>, Vec<_>) = blocks.partition(|(index, _)| index % 10 == 9);
        let pages = Vec::from_iter(freed.iter().map(page_of));
        drop(freed);
        trim();

        assert!(live.iter().map(page_of).any(is_resident));
        // Other tests may reuse some of the memory.
        let resident = pages.iter().filter(|&&page| is_resident(page)).count();
        assert!(resident < pages.len() / 2, "{resident} of {} freed pages are resident", pages.len());
    }
}
