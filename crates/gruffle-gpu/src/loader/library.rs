//! Loads shared libraries.

use std::path::{Path, PathBuf};

use libloading::Library;

/// Loads a library for good: drivers and compilers keep thread-local state, so unloading one is not safe. A
/// bare file name is left to the system's loader.
pub fn load(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: this runs the library's initialisers. It bears a vendor's name, or the user has vouched for it.
    match unsafe { Library::new(path) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

/// What `open` makes of the first library that it accepts, or else why each that is there was rejected.
pub fn first_usable<T>(
    candidates: Vec<PathBuf>,
    open: impl Fn(&Path, &'static Library) -> Result<T, String>,
) -> Result<T, Vec<String>> {
    let mut rejected = Vec::new();
    for candidate in candidates {
        let why = match load(&candidate).map(|library| open(&candidate, library)) {
            Ok(Ok(opened)) => return Ok(opened),
            // A bare name is only a guess, and most machines do not have it.
            Err(_) if candidate.is_relative() => continue,
            Ok(Err(why)) | Err(why) => why,
        };
        if !rejected.contains(&why) {
            rejected.push(why);
        }
    }
    Err(rejected)
}
