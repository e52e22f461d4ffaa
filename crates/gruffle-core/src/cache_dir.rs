//! Where gruffle keeps what it can make again.

use std::path::PathBuf;

/// gruffle's own cache: `$GRUFFLE_CACHE`, or else `gruffle` in the platform's cache folder.
///
/// The folder may not exist yet. `None` means that the user has no home folder and has set nothing.
pub fn cache_dir() -> Option<PathBuf> {
    match std::env::var_os("GRUFFLE_CACHE") {
        Some(folder) if !folder.is_empty() => std::path::absolute(folder).ok(),
        _ => Some(dirs::cache_dir()?.join("gruffle")),
    }
}
