//! Surviving SIGBUS, which a read of a mapped page raises once the file no longer holds that page.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

/// Makes a faulting address readable and returns true, or returns false if the address is not its concern.
type Repair = fn(*const u8) -> bool;

static INSTALLED: OnceLock<(Repair, libc::sigaction)> = OnceLock::new();

/// Installs a handler that calls `repair`, the first time. Other faults go to the handler that was there before.
pub(crate) fn catch(repair: Repair) {
    INSTALLED.get_or_init(|| {
        // SAFETY: all zeros is a valid `sigaction`, and `handle` has the signature that SA_SIGINFO calls for.
        unsafe {
            let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            (repair, previous)
        }
    });
}

/// Returning from this handler runs the faulting instruction again.
extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Some((repair, previous)) = INSTALLED.get() else { return };
    // SAFETY: the system passes a valid `info`, and `previous` is an action that it returned.
    unsafe {
        if !repair((*info).si_addr().cast_const().cast()) {
            libc::sigaction(libc::SIGBUS, previous, ptr::null_mut());
        }
    }
}
