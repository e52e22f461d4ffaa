//! The sampling settings that a model's file recommends.

use super::sampling::Sampling;
use crate::model::Model;

impl Model {
    /// The sampling settings that the file recommends in its `general.sampling.*` keys, or else the built-in ones.
    pub fn sampling(&self) -> Sampling {
        self.sampling_or(Sampling::default())
    }

    /// The sampling settings that the file recommends, with `fallback`'s for those that it does not state.
    pub fn sampling_or(&self, mut fallback: Sampling) -> Sampling {
        // An engine warns of the keys that cannot be followed, once, when it loads the model.
        fallback.apply_metadata(self.metadata());
        fallback
    }
}
