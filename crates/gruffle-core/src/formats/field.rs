//! The one way in which the formats spread small numbers over bytes.

/// `BITS` bits of each of a list of numbers, from bit `SHIFT` up.
///
/// The bytes come in runs of `RUN`. A run's lowest `BITS` bits belong to `RUN` numbers in a row, its next
/// bits to the `RUN` numbers after those, and so on until its bytes are full. With 4 bits and a run of 2:
///
/// ```text
///              byte 0  byte 1  byte 2  byte 3
/// low nibble     n0      n1      n4      n5
/// high nibble    n2      n3      n6      n7
/// ```
pub(super) struct Field<const BITS: usize, const SHIFT: usize, const RUN: usize>;

impl<const BITS: usize, const SHIFT: usize, const RUN: usize> Field<BITS, SHIFT, RUN> {
    const MASK: u8 = (1 << BITS) - 1;
    const NUMBERS_PER_RUN: usize = RUN * 8 / BITS;

    /// Adds the field's bits to `numbers`.
    #[inline]
    pub fn read(bytes: &[u8], numbers: &mut [u8]) {
        for (run, numbers) in bytes.chunks_exact(RUN).zip(numbers.chunks_exact_mut(Self::NUMBERS_PER_RUN)) {
            for (layer, numbers) in numbers.chunks_exact_mut(RUN).enumerate() {
                for (number, byte) in numbers.iter_mut().zip(run) {
                    *number |= (byte >> (layer * BITS) & Self::MASK) << SHIFT;
                }
            }
        }
    }

    /// The bytes that hold the field's bits of `numbers`.
    #[inline]
    pub fn write<const BYTES: usize>(numbers: &[u8]) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        for (run, numbers) in bytes.chunks_exact_mut(RUN).zip(numbers.chunks_exact(Self::NUMBERS_PER_RUN)) {
            for (layer, numbers) in numbers.chunks_exact(RUN).enumerate() {
                for (byte, number) in run.iter_mut().zip(numbers) {
                    *byte |= (number >> SHIFT & Self::MASK) << (layer * BITS);
                }
            }
        }
        bytes
    }
}
