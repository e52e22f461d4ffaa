//! What a standalone op demands of its caller's numbers.

use gruffle_core::{Error, Result};

use crate::driver::Address;

/// Kernels count tokens in 32 bits, with room to pad them.
pub const MAX_TOKENS: usize = 1 << 30;

pub fn check_tokens(tokens: usize, limit: usize) -> Result<()> {
    if tokens > limit {
        return Err(Error::Batch(format!("{tokens} tokens, where the limit is {limit}")));
    }
    Ok(())
}

/// Kernels load 16 bytes at a time. `what` names the buffers in the error.
pub fn check_addresses(what: &str, addresses: &[Address]) -> Result<()> {
    if addresses.iter().any(|&address| address == 0 || !address.is_multiple_of(16)) {
        return Err(Error::Batch(format!("{what} must be device addresses aligned to 16 bytes")));
    }
    Ok(())
}
