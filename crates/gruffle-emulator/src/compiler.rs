//! Compiles a kernel with the host's C++ compiler, against the stand-in for the platform layer.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use gruffle_core::{Error, Result};
use gruffle_gpu::compiler::{Compile, Unit};
use sha2::{Digest, Sha256};

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../", $name)))),*] };
}

/// The emulator's platform headers, which take the place of a unit's own headers of the same names.
const STAND_IN: &[(&str, &str)] = embed![
    "platform/builtins.cuh",
    "platform/host.cuh",
    "platform/scalar.cuh",
    "platform/store.cuh",
    "platform/sync.cuh",
    "platform/tensor.cuh",
    "platform/warp.cuh",
];

/// More optimisation costs more time than it saves. The stand-in handles what the checks find, so no library must.
const OPTIONS: &str = "-std=c++20 -O1 -pipe -shared -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti \
    -fno-asynchronous-unwind-tables -fno-strict-aliasing -fno-math-errno -fno-gnu-unique -w -Werror=return-type \
    -fsanitize=alignment,bounds,shift-exponent -fno-sanitize-recover=all -nostdlib -I. -o kernel.so kernel.cpp -lm -lc";

/// The host's compiler, with a cache. An image is the path of a shared library in it.
pub struct HostCompiler {
    command: Vec<String>,
    version: String,
    cache: PathBuf,
}

impl HostCompiler {
    /// Takes the compiler that `CXX` names, with any options, or else `c++`.
    pub fn find(cache: &Path) -> Result<Self> {
        let named = env::var("CXX").ok().filter(|command| !command.trim().is_empty());
        let mut command: Vec<_> =
            named.as_deref().unwrap_or("c++").split_whitespace().map(String::from).collect();
        let version = Command::new(&command[0]).arg("--version").output().map_err(|error| {
            Error::Device(format!(
                "the emulator needs GCC 12 or later, and `{}` did not start: {error}",
                command[0]
            ))
        })?;
        command.splice(1..1, OPTIONS.split_whitespace().map(String::from));
        let version = String::from_utf8_lossy(&version.stdout).lines().next().unwrap_or_default().into();
        Ok(Self { command, version, cache: cache.into() })
    }

    fn key(&self, files: &BTreeMap<&str, &str>) -> String {
        let fields = self.command.iter().chain([&self.version]).map(String::as_str);
        let fields = fields.chain(files.iter().flat_map(|(&name, &text)| [name, text]));
        let hash = fields.fold(Sha256::new(), |hash, field| hash.chain_update(field).chain_update([0]));
        format!("{:x}", hash.finalize())
    }

    /// The library appears by rename, so processes need no lock.
    fn build(&self, files: &BTreeMap<&str, &str>, library: &Path) -> io::Result<()> {
        fs::create_dir_all(&self.cache)?;
        let folder = tempfile::tempdir_in(&self.cache)?;
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, text)?;
        }
        let output = Command::new(&self.command[0]).args(&self.command[1..]).current_dir(&folder).output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        fs::rename(folder.path().join("kernel.so"), library)
    }
}

impl Compile for HostCompiler {
    fn describe(&self) -> String {
        self.version.clone()
    }

    fn image(&self, unit: &Unit) -> Result<Vec<u8>> {
        let name = unit.name;
        let source = format!("#include \"platform/builtins.cuh\"\n#line 1\n{}", unit.source);
        let files = with_included(&source, &unit.headers.iter().chain(STAND_IN).copied().collect());
        let library = self.cache.join(self.key(&files)).with_extension("so");
        if !library.exists() {
            self.build(&files, &library)
                .map_err(|why| Error::Device(format!("{} could not compile {name}: {why}", self.version)))?;
        }
        Ok(library.into_os_string().into_vec())
    }
}

/// The source and only the headers that it needs, so that a change to another header leaves its library valid.
fn with_included<'a>(source: &'a str, headers: &BTreeMap<&'a str, &'a str>) -> BTreeMap<&'a str, &'a str> {
    let (mut files, mut unread) = (BTreeMap::new(), vec![("kernel.cpp", source)]);
    while let Some((name, text)) = unread.pop() {
        if files.insert(name, text).is_none() {
            let included =
                text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
            unread.extend(included.filter_map(|name| Some((name, *headers.get(name)?))));
        }
    }
    files
}
