//! Where ROCm's libraries may be, in the order of preference.

use std::path::{Path, PathBuf};

use libloading::Library;

use super::library::first_usable;
use super::machine::{Machine, children, library_folders, setting};

/// The setting that names ROCm's root, or the folder of its libraries.
const SETTING: &str = "GRUFFLE_ROCM";
/// The first release of ROCm that gruffle can use.
pub const OLDEST: (u32, u32) = (6, 3);
/// The releases in the libraries' names. The last is looked for only to say that it is too old.
const MAJORS: [u32; 3] = [7, 6, 5];

/// What `open` makes of the first `lib{stem}.so.N` that it accepts.
pub fn find<T>(stem: &str, open: impl Fn(&Path, &'static Library) -> Result<T, String>) -> Result<T, String> {
    let named = setting(SETTING);
    let candidates = match &named {
        Some(root) => libraries_in(stem, [root.clone()].into_iter().chain(library_folders(root))),
        None => candidates(&Machine::this(), stem),
    };
    first_usable(candidates, open).map_err(|rejected| match (named, rejected.join("; ")) {
        (Some(root), why) if why.is_empty() => {
            format!("{SETTING} is set, but {} holds no lib{stem}", root.display())
        }
        (Some(_), why) => format!("{SETTING} is set, but {why}"),
        (None, why) if why.is_empty() => format!("ROCm's lib{stem} is not installed"),
        (None, why) => why,
    })
}

/// Refuses a library of a release that is too old.
pub fn check_release(path: &Path, (major, minor): (u32, u32)) -> Result<(), String> {
    if (major, minor) >= OLDEST {
        return Ok(());
    }
    Err(format!(
        "{} is of ROCm {major}.{minor}, and gruffle needs {}.{} or later",
        path.display(),
        OLDEST.0,
        OLDEST.1
    ))
}

fn candidates(machine: &Machine, stem: &str) -> Vec<PathBuf> {
    let roots =
        [machine.paths("ROCM_PATH"), machine.paths("HIP_PATH"), children(&machine.root.join("opt"), "rocm")];
    let mut found = libraries_in(stem, roots.iter().flatten().flat_map(|root| library_folders(root)));
    found.extend(libraries_in(stem, machine.paths("LD_LIBRARY_PATH")));
    found.extend(file_names(stem).map(PathBuf::from));
    found.extend(libraries_in(
        stem,
        machine.conda_prefixes().iter().flat_map(|prefix| library_folders(prefix)),
    ));
    found
}

fn file_names(stem: &str) -> [String; 3] {
    MAJORS.map(|major| format!("lib{stem}.so.{major}"))
}

fn libraries_in(stem: &str, folders: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let libraries = folders.into_iter().flat_map(|folder| file_names(stem).map(|name| folder.join(name)));
    libraries.filter(|library| library.is_file()).collect()
}
