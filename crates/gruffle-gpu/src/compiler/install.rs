//! Puts NVIDIA's NVRTC wheel into gruffle's cache. The user's pip does it, so their index and proxy apply.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::nvrtc::Nvrtc;
use super::search::{self, SETTING};
use super::toolchain::Needs;

/// Release 12 serves every GPU and every driver that gruffle does.
const PACKAGE: &str = "nvidia-cuda-nvrtc-cu12";
const RELEASE: &str = "12.9.86";
const STAGING_PREFIX: &str = "partial-";
const PIPS: [(&str, &[&str]); 4] =
    [("python3", &["-m", "pip"]), ("python", &["-m", "pip"]), ("pip3", &[]), ("pip", &[])];

/// How to get NVRTC by hand.
pub fn advice() -> String {
    format!(
        "get it with `pip install {PACKAGE}=={RELEASE}` or `conda install -c conda-forge cuda-nvrtc=12.9`, or \
         set {SETTING} to the library"
    )
}

/// Where the wheel is unpacked.
pub fn folder() -> Option<PathBuf> {
    std::path::absolute(gruffle_core::cache_dir()?.join("nvrtc-v1").join(RELEASE)).ok()
}

/// Installs the wheel, unless another process does so first, and loads it.
pub fn install(needs: Needs) -> Result<Nvrtc, String> {
    let folder = folder().ok_or("there is no cache folder: set GRUFFLE_CACHE")?;
    let parent = folder.parent().unwrap_or(&folder);
    let unwritable = |error: io::Error| format!("cannot write to {}: {error}", parent.display());

    let waiting = || tracing::info!("waiting for another process to install NVRTC");
    let _lock = gruffle_core::lock_file(&parent.join("lock"), waiting).map_err(unwritable)?;
    if let Ok(nvrtc) = search::named(&folder, needs) {
        return Ok(nvrtc);
    }
    remove_interrupted(parent);
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent).map_err(unwritable)?;
    let pip = find_pip(staging.path()).ok_or("there is no pip on PATH")?;
    tracing::info!(
        "the GPU needs NVIDIA's run-time compiler: installing {PACKAGE} {RELEASE} (90 MB) with pip into {}",
        folder.display()
    );
    let target = staging.path().join("wheel");
    run_pip(pip, &target)?;
    // An install that does not suit this GPU may suit another, so it stays until its replacement is whole.
    _ = fs::remove_dir_all(&folder);
    fs::rename(&target, &folder).map_err(unwritable)?;
    search::named(&folder, needs)
}

/// Clears away the staging folders of installs that were interrupted.
fn remove_interrupted(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Pip is run in `empty_folder`, since Python imports from its working folder and `PATH` may name that too. So no
/// code runs from wherever the user happens to be.
fn find_pip(empty_folder: &Path) -> Option<Command> {
    let command = |(program, arguments): (&str, &[&str])| {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(empty_folder).stdin(Stdio::null());
        command
    };
    let works = |&pip: &_| command(pip).arg("--version").output().is_ok_and(|output| output.status.success());
    PIPS.into_iter().find(works).map(command)
}

fn run_pip(mut pip: Command, target: &Path) -> Result<(), String> {
    let output = pip
        .args(["install", "--quiet", "--no-input", "--no-deps", "--no-user", "--only-binary=:all:"])
        .args(["--disable-pip-version-check", "--target"])
        .arg(target)
        .arg(format!("{PACKAGE}=={RELEASE}"))
        .output()
        .map_err(|error| format!("pip did not start: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    Err(match String::from_utf8_lossy(&output.stderr).lines().rfind(|line| !line.trim().is_empty()) {
        Some(last_words) => format!("pip said: {}", last_words.trim()),
        None => format!("pip ended with {}", output.status),
    })
}
