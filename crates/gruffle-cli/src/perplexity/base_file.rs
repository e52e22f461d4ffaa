//! llama-perplexity's file of saved probabilities, which is little-endian:
//!
//! - `_logits_`, then as i32 the chunk length, the vocabulary's size, the number of chunks, and the tokens;
//! - for each scored position an f32 scale, an f32 minimum and a u16 code for each token, padded to an even
//!   count. A token's log-probability is scale x code + minimum.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gruffle::unstable::AtomicFile;
use rayon::prelude::*;

use super::chunks::Chunks;
use super::score::{Distribution, LOG_PROBABILITY_RANGE};

const MAGIC: &[u8; 8] = b"_logits_";
const HEADER_BYTES: usize = 20;

fn row_bytes(vocabulary: usize) -> usize {
    8 + 2 * vocabulary.next_multiple_of(2)
}

/// Writes a base file atomically, so that an interrupted run leaves no file that looks finished.
pub struct BaseWriter(AtomicFile);

impl BaseWriter {
    pub fn create(path: &Path, replace: bool) -> Result<Self> {
        ensure!(
            replace || !path.is_file(),
            "{} exists: add --kl-divergence to compare with it, or --overwrite to replace it",
            path.display()
        );
        Ok(Self(AtomicFile::create(path, replace)?))
    }

    pub fn write_header(&mut self, chunks: &Chunks, vocabulary: usize) -> Result<()> {
        let sizes = [chunks.length, vocabulary, chunks.count()].map(|size| size as u32);
        let numbers = sizes.iter().chain(&chunks.tokens).flat_map(|number| number.to_le_bytes());
        self.write(&MAGIC.iter().copied().chain(numbers).collect::<Vec<_>>())
    }

    pub fn write_rows(&mut self, rows: &[Distribution]) -> Result<()> {
        rows.par_iter().map(encode).collect::<Vec<_>>().iter().try_for_each(|bytes| self.write(bytes))
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.0.publish()?)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.file().write_all(bytes).map_err(|cause| self.0.error(cause))?)
    }
}

/// Quantizes a row's log-probabilities to 16 bits.
fn encode(row: &Distribution) -> Vec<u8> {
    let top = row.logits[row.top];
    let floor = row.logits.iter().copied().fold(top, f32::min).max(top - LOG_PROBABILITY_RANGE);
    let scale = (top - floor) / f32::from(u16::MAX);
    let mut bytes = vec![0; row_bytes(row.logits.len())];
    let (head, codes) = bytes.split_at_mut(8);
    head.copy_from_slice(
        [scale, (f64::from(floor) - row.log_sum_exp) as f32].map(f32::to_le_bytes).as_flattened(),
    );
    for (code, logit) in codes.as_chunks_mut().0.iter_mut().zip(row.logits) {
        // The cast saturates, so what lies below the floor becomes 0, as does the NaN of a flat row.
        *code = (((logit - floor) / scale + 0.5) as u16).to_le_bytes();
    }
    bytes
}

pub struct BaseReader {
    file: File,
    path: PathBuf,
    vocabulary: usize,
    buffer: Vec<u8>,
}

pub struct BaseRow<'a> {
    scale: f32,
    minimum: f32,
    codes: &'a [[u8; 2]],
}

impl<'a> BaseRow<'a> {
    fn new(bytes: &'a [u8], vocabulary: usize) -> Self {
        let [scale, minimum] = [0, 1].map(|index| f32::from_le_bytes(bytes.as_chunks().0[index]));
        Self { scale, minimum, codes: &bytes[8..].as_chunks().0[..vocabulary] }
    }

    pub fn log_probabilities(&self) -> impl Iterator<Item = f32> + Clone {
        self.codes.iter().map(|&code| self.scale * f32::from(u16::from_le_bytes(code)) + self.minimum)
    }

    /// Whether the scale and the minimum are in range. The zeros of an unfinished copy would make every token certain.
    fn is_plausible(&self) -> bool {
        (0.0..1.0).contains(&self.scale) && (-100.0..0.0).contains(&self.minimum)
    }
}

impl BaseReader {
    pub fn open(path: &Path) -> Result<(Chunks, Self)> {
        Self::read_header(path).with_context(|| cannot_read(path))
    }

    fn read_header(path: &Path) -> Result<(Chunks, Self)> {
        let mut file = File::open(path)?;
        let size = u128::from(file.metadata()?.len());
        let mut header = Vec::new();
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut header)?;
        ensure!(
            header.len() == HEADER_BYTES && header.starts_with(MAGIC),
            "it does not start with a `_logits_` header"
        );
        let [length, vocabulary, count] =
            [2, 3, 4].map(|index| u32::from_le_bytes(header.as_chunks().0[index]) as usize);
        ensure!(length >= 3 && vocabulary > 0 && count > 0, "it holds no scored position");
        let chunk_bytes = 4 * length as u128 + Chunks::scored(length) as u128 * row_bytes(vocabulary) as u128;
        let expected = HEADER_BYTES as u128 + count as u128 * chunk_bytes;
        ensure!(
            size == expected,
            "it is incomplete or damaged: it has {size} bytes, where its header calls for {expected}"
        );

        let mut buffer = vec![0; 4 * length * count];
        file.read_exact(&mut buffer)?;
        let tokens: Vec<_> = buffer.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
        ensure!(
            tokens.iter().all(|&token| (token as usize) < vocabulary),
            "it holds a token beyond its vocabulary"
        );
        Ok((Chunks { tokens, length }, Self { file, path: path.into(), vocabulary, buffer }))
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    pub fn read_rows(&mut self, count: usize) -> Result<Vec<BaseRow<'_>>> {
        let size = row_bytes(self.vocabulary);
        self.buffer.resize(count * size, 0);
        self.file.read_exact(&mut self.buffer).with_context(|| cannot_read(&self.path))?;
        let rows: Vec<_> =
            self.buffer.chunks(size).map(|bytes| BaseRow::new(bytes, self.vocabulary)).collect();
        ensure!(
            rows.iter().all(BaseRow::is_plausible),
            "{}: its probabilities are damaged",
            cannot_read(&self.path)
        );
        Ok(rows)
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read the base file {}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_floored_and_padded_to_an_even_count() {
        let bytes = encode(&Distribution::new(&[-30.0, 10.0, 2.0]));
        assert_eq!(bytes[8..], [0, 0, 0xFF, 0xFF, 0x00, 0x80, 0, 0]);
        let log_sum_exp = (-8.0_f32).exp().ln_1p();
        for (read, expected) in BaseRow::new(&bytes, 3).log_probabilities().zip([-16.0, 0.0, -8.0]) {
            assert!((read - (expected - log_sum_exp)).abs() < 2e-4, "{read}");
        }
    }
}
