//! An answer as numbered blocks that open, grow and close, which is how responses and messages stream.

use gruffle::Part;

use crate::answer::Choice;

pub enum Step {
    /// The block begins. Its part gives its kind, and its content follows.
    Open,
    /// The block grows by its part.
    Grow,
    /// The block ends. Its part is the whole block.
    Close,
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Part>,
    index: usize,
}

impl Blocks {
    pub fn feed(&mut self, added: &Choice) -> Vec<(Step, usize, Part)> {
        let mut steps = Vec::new();
        for part in &added.parts {
            if !self.open.as_mut().is_some_and(|open| open.absorb(part)) {
                steps.extend(self.close());
                steps.push((Step::Open, self.index, part.clone()));
                self.open = Some(part.clone());
            }
            steps.push((Step::Grow, self.index, part.clone()));
        }
        steps.extend(added.finish.and_then(|_| self.close()));
        steps
    }

    fn close(&mut self) -> Option<(Step, usize, Part)> {
        let whole = self.open.take()?;
        self.index += 1;
        Some((Step::Close, self.index - 1, whole))
    }
}
