//! Moves weights from the file to the device.
//!
//! Several threads each gather a piece into pinned memory, in its resident order, send it and have the device
//! repack it. So reading the file, the bus and the repacking overlap.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use gruffle_core::{Error, Result, Tensor};

use super::{Matrix, Order, STRIP, resident_format};
use crate::driver::{Address, Buffer, Pinned, Stream};
use crate::kernel::args::{Survey, pack};
use crate::kernel::{Kernel, Launch, Library};

const PIECE_BYTES: usize = 8 << 20;
/// More would only queue for the bus.
const MOST_THREADS: usize = 8;

/// Something to put where room has been made for it.
pub enum Upload<'a> {
    /// Bytes as the file has them.
    Raw(&'a Tensor, Address),
    Matrix(&'a [Order], &'a mut Matrix),
}

enum Piece<'a> {
    Raw {
        bytes: &'a [u8],
        to: Address,
    },
    Strips {
        run: &'a Order,
        first_row: usize,
        strips: usize,
        repack: Box<dyn Fn(Address) -> Launch + Sync + 'a>,
    },
}

impl Piece<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Raw { bytes, .. } => bytes.len(),
            Self::Strips { run, strips, .. } => strips * STRIP * run.tensor().row_bytes(),
        }
    }
}

/// Returns when all is on the device. A matrix that holds NaN or infinity is an error.
pub fn upload(library: &Library, uploads: &mut [Upload]) -> Result<()> {
    send_all(library, &cut(uploads)?)?;
    let stream = Stream::new(&library.context)?;
    for upload in uploads {
        let Upload::Matrix(runs, matrix) = upload else { continue };
        let mut survey = Survey::default();
        stream.download(matrix.survey, bytemuck::bytes_of_mut(&mut survey))?;
        if let Some(row) = (survey.bad_row_end as usize).checked_sub(1) {
            let run = matrix.starts.partition_point(|&start| start <= row) - 1;
            let (tensor, _) = runs[run].source(row - matrix.starts[run]).expect("padding is finite");
            return Err(Error::NonFiniteWeight(tensor.name.clone()));
        }
        matrix.pair_bound = survey.longest[0].sqrt() * survey.longest[1].sqrt();
    }
    Ok(())
}

fn cut<'a>(uploads: &'a [Upload]) -> Result<Vec<Piece<'a>>> {
    let mut pieces = Vec::new();
    for upload in uploads {
        match upload {
            Upload::Raw(tensor, address) => {
                let parts = tensor.data.chunks(PIECE_BYTES).zip((*address..).step_by(PIECE_BYTES));
                pieces.extend(parts.map(|(bytes, to)| Piece::Raw { bytes, to }));
            }
            Upload::Matrix(runs, matrix) => cut_matrix(runs, matrix, &mut pieces)?,
        }
    }
    Ok(pieces)
}

fn cut_matrix<'a>(runs: &'a [Order], matrix: &'a Matrix, pieces: &mut Vec<Piece<'a>>) -> Result<()> {
    let mut next_slab = matrix.home;
    for (run, start) in runs.iter().zip(&matrix.starts) {
        let (tensor, all_strips) = (run.tensor(), run.padded_rows() / STRIP);
        let most_strips = (PIECE_BYTES / (STRIP * tensor.row_bytes())).max(1);
        for first in (0..all_strips).step_by(most_strips) {
            let (strips, first_row, slabs) = (most_strips.min(all_strips - first), first * STRIP, next_slab);
            let numbers = [matrix.columns as i32, (start + first_row) as i32];
            let repack = Box::new(move |rows: Address| Launch {
                kernel: Kernel::Repack(tensor.kind),
                blocks: strips,
                arguments: pack![
                    rows,
                    slabs,
                    matrix.args.row_scales,
                    matrix.survey,
                    matrix.column_tops,
                    numbers
                ],
            });
            pieces.push(Piece::Strips { run, first_row, strips, repack });
            next_slab += (strips * matrix.chunks() * resident_format(tensor)?.1) as Address;
        }
    }
    Ok(())
}

fn most_threads(bytes: usize) -> usize {
    bytes.div_ceil(4 * PIECE_BYTES).min(MOST_THREADS)
}

/// The device memory that uploading so many bytes takes for a while.
pub fn staging_bytes(bytes: usize) -> usize {
    most_threads(bytes) * PIECE_BYTES
}

fn send_all(library: &Library, pieces: &[Piece]) -> Result<()> {
    let largest = pieces.iter().map(Piece::bytes).max().unwrap_or(0);
    let most = most_threads(pieces.iter().map(Piece::bytes).sum());
    let threads = thread::available_parallelism().map_or(1, usize::from).min(most);
    let next = AtomicUsize::new(0);
    crate::on_threads(threads, || {
        let mut pinned = Pinned::new(&library.context, "uploading weights", largest)?;
        let staged = Buffer::new(&library.context, "uploading weights", largest)?;
        let stream = Stream::new(&library.context)?;
        while let Some(piece) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            let gathered = &mut pinned.bytes()[..piece.bytes()];
            match piece {
                Piece::Raw { bytes, to } => {
                    gathered.copy_from_slice(bytes);
                    // SAFETY: the tensor has room there, and the wait below comes before the next gathering.
                    unsafe { stream.upload(*to, gathered)? };
                }
                Piece::Strips { run, first_row, repack, .. } => {
                    gather(run, *first_row, gathered);
                    // SAFETY: as above; the staging buffer holds the largest piece, and the matrix these strips.
                    unsafe {
                        stream.upload(staged.address(), gathered)?;
                        library.run(&stream, &[repack(staged.address())])?;
                    }
                }
            }
            stream.wait()?;
        }
        Ok(())
    })
}

/// In every format, a row of zero bytes is a row of zeros.
fn gather(run: &Order, first_row: usize, bytes: &mut [u8]) {
    for (bytes, row) in bytes.chunks_exact_mut(run.tensor().row_bytes()).zip(first_row..) {
        match run.source(row) {
            Some((tensor, row)) => bytes.copy_from_slice(tensor.row(row)),
            None => bytes.fill(0),
        }
    }
}
