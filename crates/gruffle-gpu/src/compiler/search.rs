//! Where NVRTC may be, in the order of preference.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use super::install;
use super::nvrtc::{MAJORS, Nvrtc, file_name};

/// Where a toolkit or a conda environment keeps its libraries.
const LIBRARY_FOLDERS: &[&str] =
    if cfg!(windows) { &["bin", "bin/x64", "Library/bin"] } else { &["lib64", "lib"] };

/// Where NVIDIA's wheels for CUDA 13 and 12 put the library, below `site-packages`.
const WHEEL_FOLDERS: [&str; 2] = if cfg!(windows) {
    ["nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin"]
} else {
    ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"]
};

/// A search that found nothing usable.
pub struct Absence {
    /// Why each library that was there could not be used.
    rejected: Vec<String>,
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "found no usable NVRTC 12 or 13 beside the program, in CUDA_HOME, CUDA_PATH or /usr/local/cuda*, on \
             the loader's path, in pip's or conda's folders or in gruffle's cache",
        )?;
        if !self.rejected.is_empty() {
            write!(f, " ({})", self.rejected.join("; "))?;
        }
        Ok(())
    }
}

/// The library that the user named: a file, its folder, a toolkit's root or a `site-packages`.
pub fn named(path: &Path, driver: Option<u32>) -> Result<Nvrtc, String> {
    // A bare file name would send the loader searching.
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    match path.metadata() {
        Err(error) => Err(format!("{} cannot be read: {error}", path.display())),
        Ok(found) if found.is_file() => Nvrtc::open(&path, driver),
        Ok(_) => {
            let folders =
                [path.clone()].into_iter().chain(library_folders(&path)).chain(wheel_folders(&path));
            first_usable(libraries_in(folders), driver).map_err(|absence| {
                if absence.rejected.is_empty() {
                    format!("{} holds neither {}", path.display(), MAJORS.map(file_name).join(" nor "))
                } else {
                    absence.rejected.join("; ")
                }
            })
        }
    }
}

/// The first usable library in any of the usual places.
pub fn everywhere(driver: Option<u32>) -> Result<Nvrtc, Absence> {
    let machine = Machine {
        var: &|name| std::env::var_os(name),
        root: PathBuf::from("/"),
        home: std::env::home_dir(),
        program: std::env::current_exe().ok(),
        installed: install::folder(),
    };
    first_usable(machine.candidates(), driver)
}

fn first_usable(candidates: Vec<PathBuf>, driver: Option<u32>) -> Result<Nvrtc, Absence> {
    let mut rejected = Vec::new();
    for candidate in candidates {
        match Nvrtc::open(&candidate, driver) {
            Ok(nvrtc) => return Ok(nvrtc),
            // A bare name is only a guess, and most machines do not have it.
            Err(why) if candidate.is_relative() && !why.contains(" is NVRTC ") => {}
            Err(why) if rejected.contains(&why) => {}
            Err(why) => rejected.push(why),
        }
    }
    Err(Absence { rejected })
}

/// All that the search depends on.
struct Machine<'a> {
    var: &'a dyn Fn(&str) -> Option<OsString>,
    root: PathBuf,
    home: Option<PathBuf>,
    program: Option<PathBuf>,
    installed: Option<PathBuf>,
}

impl Machine<'_> {
    /// Libraries that exist, and at their place in the order the bare names for the loader to look up.
    fn candidates(&self) -> Vec<PathBuf> {
        let beside = self.program.iter().filter_map(|program| program.parent()).map(Path::to_owned);
        let toolkits = [self.paths("CUDA_HOME"), self.paths("CUDA_PATH")]
            .into_iter()
            .flatten()
            .chain(children(&self.root.join("usr/local"), "cuda"))
            .chain([self.root.join("opt/cuda")]);

        let mut found = libraries_in(beside);
        found.extend(libraries_in(toolkits.flat_map(|toolkit| library_folders(&toolkit))));
        found.extend(libraries_in(self.paths("LD_LIBRARY_PATH")));
        found.extend(MAJORS.map(|major| PathBuf::from(file_name(major))));
        found.extend(libraries_in(self.site_packages().iter().flat_map(|site| wheel_folders(site))));
        found.extend(libraries_in(self.conda_prefixes().iter().flat_map(|prefix| library_folders(prefix))));
        found.extend(libraries_in(self.installed.iter().flat_map(|site| wheel_folders(site))));
        found
    }

    /// The folders that a variable lists. Relative ones are left out: code is never loaded from wherever the
    /// user happens to be.
    fn paths(&self, name: &str) -> Vec<PathBuf> {
        std::env::split_paths(&(self.var)(name).unwrap_or_default())
            .filter(|path| path.is_absolute())
            .collect()
    }

    fn in_home(&self, folder: &str) -> Option<PathBuf> {
        self.home.as_ref().map(|home| home.join(folder))
    }

    fn conda_prefixes(&self) -> Vec<PathBuf> {
        let on_path = self.prefixes_on_path().filter(|prefix| prefix.join("conda-meta").is_dir());
        self.paths("CONDA_PREFIX").into_iter().chain(on_path).collect()
    }

    /// The folder above each `bin` on `PATH`.
    fn prefixes_on_path(&self) -> impl Iterator<Item = PathBuf> {
        self.paths("PATH").into_iter().filter_map(|bin| bin.parent().map(Path::to_owned))
    }

    /// Python's package folders, found by their layout: starting each interpreter to ask would be slow.
    fn site_packages(&self) -> Vec<PathBuf> {
        let pyenv = self.paths("PYENV_ROOT").pop().or_else(|| self.in_home(".pyenv"));
        let prefixes = (self.paths("VIRTUAL_ENV").into_iter())
            .chain(self.paths("CONDA_PREFIX"))
            .chain(self.paths("PYTHONUSERBASE").pop().or_else(|| self.in_home(".local")))
            .chain(self.prefixes_on_path())
            .chain(pyenv.iter().flat_map(|pyenv| children(&pyenv.join("versions"), "")))
            .chain([self.root.join("usr/local"), self.root.join("usr")]);

        let mut sites = self.paths("PYTHONPATH");
        for prefix in prefixes {
            sites.push(prefix.join("Lib/site-packages"));
            for python in ["lib", "lib64"].iter().flat_map(|lib| children(&prefix.join(lib), "python3")) {
                sites.extend(["site-packages", "dist-packages"].map(|site| python.join(site)));
            }
        }
        sites
    }
}

fn library_folders(prefix: &Path) -> Vec<PathBuf> {
    LIBRARY_FOLDERS.iter().map(|folder| prefix.join(folder)).collect()
}

fn wheel_folders(site_packages: &Path) -> [PathBuf; 2] {
    WHEEL_FOLDERS.map(|folder| site_packages.join(folder))
}

fn libraries_in(folders: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let libraries = folders.into_iter().flat_map(|folder| MAJORS.map(|major| folder.join(file_name(major))));
    libraries.filter(|library| library.is_file()).collect()
}

/// The entries whose names start with `stem`: the plain stem first, then the highest version.
fn children(folder: &Path, stem: &str) -> Vec<PathBuf> {
    let names = folder
        .read_dir()
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.starts_with(stem)).collect();
    names.sort_by_cached_key(|name| {
        let version: Vec<u32> = name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect();
        (name != stem, std::cmp::Reverse(version))
    });
    names.into_iter().map(|name| folder.join(name)).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn candidates_come_in_the_documented_order() {
        let expected = [
            "app/libnvrtc.so.12",
            "toolkit/lib64/libnvrtc.so.13",
            "toolkit/lib64/libnvrtc.so.12",
            "usr/local/cuda/lib64/libnvrtc.so.12",
            "usr/local/cuda-12.10/lib64/libnvrtc.so.12",
            "usr/local/cuda-12.9/lib64/libnvrtc.so.12",
            "loader/libnvrtc.so.12",
            "libnvrtc.so.13",
            "libnvrtc.so.12",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "home/.local/lib/python3.9/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "on path/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "home/.pyenv/versions/3.11.7/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "usr/local/lib/python3.10/dist-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "conda/lib/libnvrtc.so.13",
            "cache/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ];
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        for file in expected.iter().chain(&["usr/local/cuda-11.8/lib64/libnvrtc.so.11.2"]) {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), "").unwrap();
        }
        let var = |name: &str| {
            let folder = match name {
                "CUDA_HOME" => "toolkit",
                "LD_LIBRARY_PATH" => "loader",
                "VIRTUAL_ENV" => "venv",
                "PATH" => "on path/bin",
                "CONDA_PREFIX" => "conda",
                _ => return None,
            };
            Some(root.join(folder).into())
        };
        let machine = Machine {
            var: &var,
            root: root.to_owned(),
            home: Some(root.join("home")),
            program: Some(root.join("app/gruffle")),
            installed: Some(root.join("cache")),
        };
        let found = machine.candidates();
        let found: Vec<_> = found.iter().map(|path| path.strip_prefix(root).unwrap_or(path)).collect();
        assert_eq!(found, expected.map(Path::new));
    }
}
