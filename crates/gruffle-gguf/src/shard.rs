//! One file on disk: a whole model, or a part of one.

use std::path::Path;

use bytes::Bytes;

use crate::error::{Fault, Result};
use crate::header::{Entry, Header};
use crate::mapping::check_unchanged;
use crate::metadata::Metadata;
use crate::recognize::map_file;
use crate::tensor::Tensor;

/// The shortest run of zeros at the end of a file that counts as damage. A shorter one may be a bias or padding.
const SUSPICIOUS_ZEROS: usize = 64 << 10;

pub(crate) struct Shard {
    pub version: u32,
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = map_file(path)?;
        let parsed = Self::parse(&file);
        // A change would also explain a fault in the header, so it is reported first.
        check_unchanged([&file[..]])?;
        parsed.map_err(|fault| fault.at(path))
    }

    fn parse(file: &Bytes) -> std::result::Result<Self, Fault> {
        let Header { version, metadata, index, data_start } = Header::parse(file)?;
        let mut by_offset: Vec<_> = index.iter().collect();
        by_offset.sort_by_key(|entry| (entry.offset, entry.bytes));
        check_extents(&by_offset, data_start, file.len())?;
        let data = file.slice(data_start.min(file.len())..);
        check_zero_tail(&by_offset, &data)?;
        let tensors = index.into_iter().map(|Entry { name, shape, kind, offset, bytes }| {
            Tensor::new(name, &shape, kind, data.slice(offset..offset + bytes))
        });
        Ok(Self { version, metadata, tensors: tensors.collect() })
    }
}

fn end(entry: &Entry) -> usize {
    entry.offset.saturating_add(entry.bytes)
}

fn check_extents(
    by_offset: &[&Entry],
    data_start: usize,
    file_size: usize,
) -> std::result::Result<(), Fault> {
    if let Some(pair) = by_offset.windows(2).find(|pair| end(pair[0]) > pair[1].offset) {
        return Err(Fault::Damaged(format!("tensors {} and {} overlap", pair[0].name, pair[1].name)));
    }
    let Some(last) = by_offset.last() else { return Ok(()) };
    let needed = data_start.saturating_add(end(last));
    if needed > file_size {
        let name = &last.name;
        return Err(Fault::Incomplete(format!(
            "it has {file_size} bytes, but tensor {name} ends at byte {needed}"
        )));
    }
    Ok(())
}

/// Download managers allocate a file at its full size, so an unfinished one ends in zeros. Sound files do too,
/// where a vocabulary is padded with unused rows, but those are far less than an eighth of their matrix.
fn check_zero_tail(by_offset: &[&Entry], data: &[u8]) -> std::result::Result<(), Fault> {
    let last_matrix = by_offset.iter().rfind(|entry| entry.shape.len() > 1);
    let (Some(matrix), Some(last)) = (last_matrix, by_offset.last()) else { return Ok(()) };
    let zeros = (end(last) - end(matrix) + matrix.bytes / 8).max(SUSPICIOUS_ZEROS);
    match end(last).checked_sub(zeros) {
        Some(start) if data[start..end(last)].iter().rev().all(|&byte| byte == 0) => {
            Err(Fault::Incomplete(format!(
                "it ends in zeros where tensor {} should be, as an unfinished download does",
                matrix.name
            )))
        }
        _ => Ok(()),
    }
}
