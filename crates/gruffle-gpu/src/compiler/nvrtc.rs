//! NVIDIA's run-time compiler, loaded from its shared library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;

use super::{Cubin, Unit, Version};

/// The releases that gruffle can use, best first.
pub const MAJORS: [u32; 2] = [13, 12];

/// Whether a driver of that CUDA version loads what that release compiles. Minor versions do not matter.
pub fn suits(major: u32, driver: u32) -> bool {
    major <= driver / 1000
}

/// What the library of a release is called.
pub fn file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn builtins_name(major: u32, minor: u32) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}

type Status = c_int;
type Handle = *mut c_void;
type Strings = *const *const c_char;

/// The two calls that fetch one of a program's results: its size, then its bytes.
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
    bytes: unsafe extern "C" fn(Handle, *mut c_char) -> Status,
}

/// The functions of `nvrtc.h` that are used.
struct Api {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status,
    arch_count: unsafe extern "C" fn(*mut c_int) -> Status,
    archs: unsafe extern "C" fn(*mut c_int) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    create:
        unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    log: Output,
    ptx: Output,
    cubin: Output,
}

/// Loads a library for good: NVRTC keeps thread-local state, so unloading it is not safe.
fn load(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: this runs the library's initialisers. It bears NVRTC's name, or the user has said that it is NVRTC.
    match unsafe { Library::new(path) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

impl Api {
    fn load(path: &Path) -> Result<Self, String> {
        let library = load(path)?;
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the field's type is the declaration in nvrtc.h, and the library is never unloaded.
                *unsafe { library.get($name) }
                    .map_err(|_| format!("{} is not NVRTC: it lacks {}", path.display(), $name))?
            };
        }
        Ok(Self {
            version: function!("nvrtcVersion"),
            arch_count: function!("nvrtcGetNumSupportedArchs"),
            archs: function!("nvrtcGetSupportedArchs"),
            error_string: function!("nvrtcGetErrorString"),
            create: function!("nvrtcCreateProgram"),
            compile: function!("nvrtcCompileProgram"),
            destroy: function!("nvrtcDestroyProgram"),
            log: Output { size: function!("nvrtcGetProgramLogSize"), bytes: function!("nvrtcGetProgramLog") },
            ptx: Output { size: function!("nvrtcGetPTXSize"), bytes: function!("nvrtcGetPTX") },
            cubin: Output { size: function!("nvrtcGetCUBINSize"), bytes: function!("nvrtcGetCUBIN") },
        })
    }

    fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: for any status, known or not, this returns a static C string.
        Err(unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy().into_owned())
    }

    fn release(&self) -> Result<(u32, u32), String> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        self.check(unsafe { (self.version)(&mut major, &mut minor) })?;
        Ok((major.cast_unsigned(), minor.cast_unsigned()))
    }

    fn archs(&self) -> Result<Vec<u32>, String> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        self.check(unsafe { (self.arch_count)(&mut count) })?;
        let mut archs = vec![0u32; count as usize];
        // SAFETY: the buffer holds as many integers as NVRTC said that it writes.
        self.check(unsafe { (self.archs)(archs.as_mut_ptr().cast()) })?;
        Ok(archs)
    }

    /// The patch level, which no call gives: it is in the banner of PTX. This also proves that compiling works.
    fn patch_level(&self, major: u32, minor: u32) -> Result<u32, String> {
        let program = Program::compile(
            self,
            &Unit { name: "empty", source: "", headers: &[], arch: "", registers: 0 },
            &[],
        )?;
        let banner = program.text(&self.ptx)?;
        banner
            .split_once(&format!(" V{major}.{minor}."))
            .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok())
            .ok_or_else(|| "its output does not name its version".into())
    }
}

/// C strings, with the array of pointers to them that NVRTC takes.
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

    fn as_ptr(&self) -> Strings {
        if self.pointers.is_empty() { ptr::null() } else { self.pointers.as_ptr() }
    }
}

fn c_string(text: &str) -> Result<CString, String> {
    CString::new(text).map_err(|_| "its text holds a NUL byte".into())
}

/// A unit that has compiled. NVRTC is thread-safe as long as threads share no program.
struct Program<'a> {
    api: &'a Api,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn compile(api: &'a Api, unit: &Unit, options: &[String]) -> Result<Self, String> {
        let (name, source) = (c_string(unit.name)?, c_string(unit.source)?);
        let names = StringArray::new(unit.headers.iter().map(|&(name, _)| name))?;
        let texts = StringArray::new(unit.headers.iter().map(|&(_, text)| text))?;
        let options = StringArray::new(options.iter().map(String::as_str))?;

        let mut handle = ptr::null_mut();
        // SAFETY: all strings are terminated and outlive the call, and both arrays have the length given.
        api.check(unsafe {
            (api.create)(
                &mut handle,
                source.as_ptr(),
                name.as_ptr(),
                names.len(),
                texts.as_ptr(),
                names.as_ptr(),
            )
        })?;
        let program = Self { api, handle };

        // SAFETY: the handle is live, and the array has the length given.
        match api.check(unsafe { (api.compile)(handle, options.len(), options.as_ptr()) }) {
            Ok(()) => Ok(program),
            Err(status) => Err(program.text(&api.log).ok().filter(|log| !log.is_empty()).unwrap_or(status)),
        }
    }

    fn bytes(&self, output: &Output) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the handle is live, and the pointer is to a live integer.
        self.api.check(unsafe { (output.size)(self.handle, &mut size) })?;
        let mut bytes = vec![0u8; size];
        if size > 0 {
            // SAFETY: the buffer has the size that NVRTC asked for.
            self.api.check(unsafe { (output.bytes)(self.handle, bytes.as_mut_ptr().cast()) })?;
        }
        Ok(bytes)
    }

    fn text(&self, output: &Output) -> Result<String, String> {
        Ok(String::from_utf8_lossy(&self.bytes(output)?).trim_end_matches(['\0', '\n']).to_owned())
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and nothing uses it after this.
        unsafe { (self.api.destroy)(&mut self.handle) };
    }
}

/// An NVRTC that has shown that it works.
pub struct Nvrtc {
    api: Api,
    path: PathBuf,
    version: Version,
    archs: Vec<u32>,
}

impl Nvrtc {
    /// Loads the library at `path`; a bare file name is left to the system's loader. The error names the file.
    pub fn open(path: &Path, driver: Option<u32>) -> Result<Self, String> {
        let api = Api::load(path)?;
        let (major, minor) = api.release()?;
        let this = format!("{} is NVRTC {major}.{minor}", path.display());
        if !MAJORS.contains(&major) {
            return Err(format!("{this}, not 12 or 13"));
        }
        if let Some(driver) = driver.filter(|&driver| !suits(major, driver)) {
            return Err(format!("{this}, too new for a driver of CUDA {}", driver / 1000));
        }

        // NVRTC asks the loader for its builtins by bare name, and some builds do not look beside themselves.
        // Once they are loaded the name resolves. If they are missing, the first compile says so.
        if let Ok(real) = path.canonicalize() {
            let name = builtins_name(major, minor);
            let _ = load(&real.with_file_name(&name)).or_else(|_| load(&path.with_file_name(&name)));
        }
        let patch = api
            .patch_level(major, minor)
            .map_err(|why| format!("{this} and does not work: {}", why.lines().next().unwrap_or_default()))?;
        Ok(Self { archs: api.archs()?, api, path: path.to_owned(), version: Version { major, minor, patch } })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn archs(&self) -> &[u32] {
        &self.archs
    }

    pub fn options(&self, arch: &str, registers: usize, line_info: bool) -> Vec<String> {
        let mut options = vec![format!("--gpu-architecture={arch}"), format!("--maxrregcount={registers}")];
        options.extend(["--std=c++20", "-default-device", "--ptxas-options=-v"].map(String::from));
        if line_info {
            options.push("-lineinfo".into());
        }
        // With a driver loaded, these releases keep a cache of their own, whose hits lack the assembler's report.
        if (self.version.major, self.version.minor) >= (12, 9) {
            options.push("--no-cache".into());
        }
        options
    }

    pub fn compile(&self, unit: &Unit, options: &[String]) -> Result<Cubin, String> {
        let program = Program::compile(&self.api, unit, options)?;
        let image = program.bytes(&self.api.cubin)?;
        if image.is_empty() {
            return Err("a virtual architecture gives no machine code".into());
        }
        Ok(Cubin { image, log: program.text(&self.api.log)? })
    }
}
