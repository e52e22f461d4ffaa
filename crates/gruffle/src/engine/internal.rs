//! What the program and the server need beyond the public interface.

use crate::scheduler::{Goal, Output};
use crate::{Engine, Error, Occupancy, Result};

#[doc(hidden)]
impl Engine {
    pub fn occupancy(&self) -> Occupancy {
        self.scheduler.occupancy()
    }

    /// Computes the first `depth` tokens of each open request, and waits for the device.
    ///
    /// # Panics
    /// If a prompt is no longer than that.
    pub fn prefill(&mut self, depth: usize) -> Result<()> {
        Ok(self.scheduler.prefill(depth).inspect_err(|_| self.forget_requests())?)
    }

    /// Hands `take` the logits of each position from `first` on, in order and some whole rows at a time.
    ///
    /// # Panics
    /// If the engine is not idle, or `first` is no position of `tokens`.
    pub fn score<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut take: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(self.is_idle() && first < tokens.len());
        self.check_prompt(tokens)?;
        let id =
            self.scheduler.add(tokens.to_vec(), Goal::score(first..tokens.len()), Some(Default::default()));
        loop {
            for event in self.scheduler.step().map_err(Error::from)? {
                match event.output {
                    Output::Logits(rows) => take(&rows).inspect_err(|_| self.scheduler.cancel(id))?,
                    Output::Failed(error) => return Err(Error::from(error).into()),
                    Output::Token(..) | Output::DeadEnd => unreachable!("a score draws nothing"),
                }
                if event.last {
                    return Ok(());
                }
            }
        }
    }
}
