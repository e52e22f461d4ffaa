//! Opens model files, and recognizes what people take for a model by mistake.

use std::fs;
use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::error::{Error, Fault, Result};
use crate::mapping;

/// Maps a model file of any format. Refuses what a failed download leaves in a model's place.
pub fn map_file(path: &Path) -> Result<Bytes> {
    let mistaken = |what: &str| Err(Fault::Mistaken(what.to_owned()).at(path));
    let io_error = |cause| Error::Io { path: path.to_owned(), cause };
    // Opening a pipe would block, so the file's type is checked first.
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => return mistaken("a folder, not a model file"),
        Ok(found) if !found.is_file() => return mistaken("a pipe or device, not a regular file"),
        Ok(found) if found.len() == 0 => return Err(Fault::Incomplete("it is empty".into()).at(path)),
        Ok(_) => {}
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
            let target = fs::read_link(path).map_err(io_error)?;
            return mistaken(&format!("a broken link: {} does not exist", target.display()));
        }
        Err(cause) => return Err(io_error(cause)),
    }
    let bytes = mapping::map(path).map_err(io_error)?;
    match placeholder(&bytes) {
        Some(fault) => Err(fault.at(path)),
        None => Ok(bytes),
    }
}

/// Recognizes what a failed or unfinished download leaves behind.
fn placeholder(bytes: &[u8]) -> Option<Fault> {
    let head = &bytes[..bytes.len().min(256)];
    let text =
        head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    let starts_with = |prefix: &str| text.starts_with(prefix.as_bytes());
    if starts_with("version https://git-lfs") {
        Some(Fault::Mistaken(
            "a Git LFS pointer, not the model itself: run `git lfs pull` to fetch it".into(),
        ))
    } else if ["<!doctype", "<html", "<head", "<?xml"].into_iter().any(starts_with) {
        Some(Fault::Mistaken("a web page (HTML), not a model: fetch the file from its download link".into()))
    } else if head.iter().all(|&byte| byte == 0) {
        Some(Fault::Incomplete("it starts with nothing but zeros".into()))
    } else {
        None
    }
}

/// Says what a file is that lacks GGUF's signature.
pub(crate) fn identify(bytes: &[u8]) -> Fault {
    Fault::Mistaken(match bytes {
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "in the obsolete GGML format that GGUF replaced: get a GGUF version of the model".into()
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "a safetensors file, not GGUF: convert its folder with `gruffle quantize`".into()
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive or a PyTorch checkpoint, not a GGUF file".into(),
        [0x1f, 0x8b, ..] => "compressed with gzip: unpack it first".into(),
        _ => format!("not a GGUF file: it starts with \"{}\"", bytes[..bytes.len().min(16)].escape_ascii()),
    })
}
