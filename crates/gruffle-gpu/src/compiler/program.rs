//! The calls that NVRTC and hipRTC have in common: they differ in a prefix.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use super::toolchain::Unit;
use crate::loader::functions::functions;

pub type Status = c_int;
pub type RawProgram = *mut c_void;

functions! {
    pub struct Api {
        fn GetErrorString(Status) -> *const c_char;
        fn CreateProgram(
            *mut RawProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char,
        ) -> Status;
        fn CompileProgram(RawProgram, c_int, *const *const c_char) -> Status;
        fn GetProgramLogSize(RawProgram, *mut usize) -> Status;
        fn GetProgramLog(RawProgram, *mut c_char) -> Status;
        fn DestroyProgram(*mut RawProgram) -> Status;
    }
}

impl Api {
    pub fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: for any status, known or not, this returns a static C string.
        Err(unsafe { CStr::from_ptr((self.GetErrorString)(status)) }.to_string_lossy().into_owned())
    }
}

/// The two calls that fetch one of a program's results: its size, then its bytes.
pub type Output = (
    unsafe extern "C" fn(RawProgram, *mut usize) -> Status,
    unsafe extern "C" fn(RawProgram, *mut c_char) -> Status,
);

/// A unit that has compiled. The compilers are thread-safe as long as threads share no program.
pub struct Program<'a> {
    api: &'a Api,
    raw: RawProgram,
}

impl<'a> Program<'a> {
    /// Compiles a unit. An error holds the compiler's messages.
    pub fn compile(api: &'a Api, unit: &Unit, options: &[String]) -> Result<Self, String> {
        let (name, source) = (c_string(unit.name)?, c_string(unit.source)?);
        let names = StringArray::new(unit.headers.iter().map(|&(name, _)| name))?;
        let texts = StringArray::new(unit.headers.iter().map(|&(_, text)| text))?;
        let options = StringArray::new(options.iter().map(String::as_str))?;

        let mut raw = ptr::null_mut();
        // SAFETY: all strings are terminated and outlive the call, and both arrays have the length given.
        api.check(unsafe {
            (api.CreateProgram)(
                &mut raw,
                source.as_ptr(),
                name.as_ptr(),
                names.len(),
                texts.as_ptr(),
                names.as_ptr(),
            )
        })?;
        let program = Self { api, raw };

        // SAFETY: the program is live, and the array has the length given.
        match api.check(unsafe { (api.CompileProgram)(raw, options.len(), options.as_ptr()) }) {
            Ok(()) => Ok(program),
            Err(status) => Err(program.log().ok().filter(|log| !log.is_empty()).unwrap_or(status)),
        }
    }

    pub fn bytes(&self, (get_size, get_bytes): Output) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the program is live, and the pointer is to a live integer.
        self.api.check(unsafe { get_size(self.raw, &mut size) })?;
        let mut bytes = vec![0u8; size];
        if size > 0 {
            // SAFETY: the buffer has the size that the compiler asked for.
            self.api.check(unsafe { get_bytes(self.raw, bytes.as_mut_ptr().cast()) })?;
        }
        Ok(bytes)
    }

    pub fn text(&self, output: Output) -> Result<String, String> {
        Ok(String::from_utf8_lossy(&self.bytes(output)?).trim_end_matches(['\0', '\n']).to_owned())
    }

    pub fn log(&self) -> Result<String, String> {
        self.text((self.api.GetProgramLogSize, self.api.GetProgramLog))
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is live, and nothing uses it after this.
        unsafe { (self.api.DestroyProgram)(&mut self.raw) };
    }
}

/// C strings, with the array of pointers to them that a compiler takes.
struct StringArray {
    pointers: Vec<*const c_char>,
    _owner: Vec<CString>,
}

impl StringArray {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let owner = strings.into_iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owner.iter().map(|string| string.as_ptr()).collect(), _owner: owner })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn as_ptr(&self) -> *const *const c_char {
        if self.pointers.is_empty() { ptr::null() } else { self.pointers.as_ptr() }
    }
}

fn c_string(text: &str) -> Result<CString, String> {
    CString::new(text).map_err(|_| "its text holds a NUL byte".into())
}
