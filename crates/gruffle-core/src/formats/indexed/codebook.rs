//! What the codes of the indexed formats stand for.
//!
//! The levels and the grids are part of the formats, which the ggml authors defined (MIT licence). The values
//! here are those of the `gguf` Python package. A file in `grids/` lists a grid's entries in order, with a
//! digit for each weight.

/// The levels of a format's codes, and the grid from which its blocks pick runs of codes, if they do.
#[derive(Clone, Copy, Debug)]
pub struct Codebook {
    /// The level of each code, of which there are 8 or 16. With a grid, a weight's sign bit moves its code to the
    /// second half.
    pub levels: &'static [i8],
    /// Weights in an entry of the grid: 4 or 8. Zero without a grid.
    pub width: usize,
    /// The grid's entries.
    pub grid: &'static [Octet],
}

/// Eight codes of 4 bits. The low nibbles of the bytes hold the first four, and the high nibbles the others.
#[derive(Clone, Copy, Debug)]
pub struct Octet(pub u32);

impl Octet {
    /// Packs bytes that each hold a code in the same nibble.
    #[inline]
    pub(super) fn from_nibbles(bytes: &[u8], high: bool) -> Self {
        let quad = |at: usize| {
            bytemuck::pod_read_unaligned::<u32>(&bytes[at..at + 4]).to_le() >> (4 * u32::from(high))
                & 0x0f0f_0f0f
        };
        Self(quad(0) | quad(4) << 4)
    }

    /// The code of one weight.
    #[inline]
    pub fn code(self, weight: usize) -> usize {
        (self.0 >> Self::shift(weight) & 15) as usize
    }

    const fn shift(weight: usize) -> usize {
        weight % 4 * 8 + weight / 4 * 4
    }
}

/// The sign bits of eight weights, each at the bottom of its nibble in an [`Octet`].
#[derive(Clone, Copy)]
pub(super) struct Signs(u32);

impl Signs {
    /// Takes a sign bit for each weight.
    #[inline]
    pub fn each(bits: u8) -> Self {
        (&const { Self::table::<256>() })[usize::from(bits)]
    }

    /// Takes the lowest seven bits as signs. The eighth is their parity, which makes the count of minus signs even.
    #[inline]
    pub fn even(bits: u32) -> Self {
        (&const { Self::table::<128>() })[bits as usize & 127]
    }

    /// Takes the lowest bit as the sign of all eight weights.
    #[inline]
    pub fn same(bit: u32) -> Self {
        Self((bit & 1) * 0x1111_1111)
    }

    const fn table<const N: usize>() -> [Self; N] {
        let (mut table, mut at) = ([Self(0); N], 0);
        while at < 8 * N {
            let (index, weight) = (at / 8, at % 8);
            let bit = if 1 << weight < N { index as u32 >> weight } else { index.count_ones() };
            table[index].0 |= (bit & 1) << Octet::shift(weight);
            at += 1;
        }
        table
    }
}

impl Codebook {
    /// The codes of an entry of eight.
    #[inline]
    pub(super) fn entry(&self, index: usize, signs: Signs) -> Octet {
        self.signed(self.grid[index].0, signs)
    }

    /// The codes of two entries of four.
    #[inline]
    pub(super) fn pair(&self, [first, second]: [usize; 2], signs: Signs) -> Octet {
        self.signed(self.grid[first].0 | self.grid[second].0 << 4, signs)
    }

    #[inline]
    fn signed(&self, codes: u32, signs: Signs) -> Octet {
        Octet(codes | (signs.0 * (self.levels.len() / 2) as u32))
    }
}

macro_rules! with_grid {
    ($file:literal, $entries:literal of $width:literal, $levels:expr) => {
        Codebook {
            levels: $levels,
            width: $width,
            grid: &parse::<$entries>(include_bytes!(concat!("grids/", $file)), $width),
        }
    };
}

pub(super) const IQ4: Codebook = Codebook {
    levels: &[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    width: 0,
    grid: &[],
};
/// Twice the floats of 4 bits, E2M1, in the Open Compute Project's microscaling formats.
pub(super) const FP4: Codebook =
    Codebook { levels: &[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], width: 0, grid: &[] };
pub(super) const IQ3_S: Codebook =
    with_grid!("iq3_s.txt", 512 of 4, &[1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15]);
pub(super) const IQ3_XXS: Codebook = with_grid!("iq3_xxs.txt", 256 of 4, &[4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62]);
pub(super) const IQ2_S: Codebook = with_grid!("iq2_s.txt", 1024 of 8, IQ2_LEVELS);
pub(super) const IQ2_XS: Codebook = with_grid!("iq2_xs.txt", 512 of 8, IQ2_LEVELS);
pub(super) const IQ2_XXS: Codebook = with_grid!("iq2_xxs.txt", 256 of 8, IQ2_LEVELS);
/// The codebook of IQ1, in eighths: -1, 0 and 1, plus an eighth that has the sign.
pub(super) const IQ1: Codebook = with_grid!("iq1.txt", 2048 of 8, &[-7, 1, 9, 0, -9, -1, 7, 0]);

const IQ2_LEVELS: &[i8] = &[8, 25, 43, 0, -8, -25, -43, 0];

const fn parse<const ENTRIES: usize>(mut text: &[u8], width: usize) -> [Octet; ENTRIES] {
    let (mut grid, mut digits) = ([Octet(0); ENTRIES], 0);
    while let [byte, rest @ ..] = text {
        if byte.is_ascii_digit() {
            grid[digits / width].0 |= ((*byte - b'0') as u32) << Octet::shift(digits % width);
            digits += 1;
        }
        text = rest;
    }
    assert!(digits == ENTRIES * width);
    grid
}
