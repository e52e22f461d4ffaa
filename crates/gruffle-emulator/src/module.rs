//! A compiled kernel, loaded into this process.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::slice;

use libloading::Library;

use crate::fiber::{Entry, HOST, Host};

/// Twin of `emulator::Exports`.
#[repr(C)]
struct Exports {
    name: *const c_char,
    enter: Entry,
    parameter_bytes: usize,
    start_of_statics: extern "C" fn() -> usize,
}

/// The size of `emulator::anchor`, which comes before a module's `__shared__` variables.
const ANCHOR_BYTES: usize = 16;

pub struct Module {
    pub name: String,
    pub entry: Entry,
    pub parameter_bytes: usize,
    /// The size of the kernel's `__shared__` variables, which are its thread-local storage.
    pub static_bytes: usize,
    start_of_statics: extern "C" fn() -> usize,
    _library: Library,
}

impl Module {
    /// # Safety
    /// `path` names a library that the emulator's compiler made.
    pub unsafe fn load(path: &[u8]) -> Result<Self, libloading::Error> {
        // SAFETY: the caller's promise. The name is a literal.
        unsafe {
            let library = Library::new(OsStr::from_bytes(path))?;
            let connect = library.get::<unsafe extern "C" fn(&Host) -> Exports>("emulator_connect")?;
            let Exports { name, enter, parameter_bytes, start_of_statics } = connect(&HOST);
            Ok(Self {
                name: CStr::from_ptr(name).to_string_lossy().into_owned(),
                entry: enter,
                parameter_bytes,
                static_bytes: thread_local_bytes(path) - ANCHOR_BYTES,
                start_of_statics,
                _library: library,
            })
        }
    }

    /// The calling thread's copy of the `__shared__` variables.
    pub fn statics(&self) -> Range<usize> {
        let start = (self.start_of_statics)() + ANCHOR_BYTES;
        start..start + self.static_bytes
    }
}

/// The size of a loaded library's thread-local storage.
fn thread_local_bytes(path: &[u8]) -> usize {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, path: *mut c_void) -> i32 {
        // SAFETY: the loader describes an object, and `path` is what was passed below.
        let (is_wanted, segments) = unsafe {
            let libc::dl_phdr_info { dlpi_name, dlpi_phdr, dlpi_phnum, .. } = *object;
            let is_wanted = CStr::from_ptr(dlpi_name).to_bytes() == *path.cast::<&[u8]>();
            (is_wanted, slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into()))
        };
        let storage = segments.iter().find(|segment| is_wanted && segment.p_type == libc::PT_TLS);
        storage.map_or(0, |segment| segment.p_memsz as i32)
    }
    // SAFETY: the visitor only reads. The first result that is not zero ends the walk, and is returned.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw const path).cast_mut().cast()) as usize }
}
