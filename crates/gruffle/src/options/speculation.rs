//! The choice of drafters.

/// Which drafters speculative decoding uses.
///
/// A drafter guesses a reply's next tokens, and one step of the model verifies them all. The tokens are those that
/// the model would have drawn anyway, with any sampling. A draft is as long as its acceptance and the load make pay.
///
/// Only the CPU verifies drafts so far. With any part of the model on a GPU, [`Auto`](Self::Auto) does not speculate,
/// and a drafter that is asked for by name, or a draft model, is an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// As [`Lookup`](Self::Lookup) where the device can verify drafts, and else none.
    #[default]
    Auto,
    /// No speculation, even with a draft model.
    Off,
    /// Lookups in the request's own text, and the [draft model](crate::Options::draft_model) if there is one.
    Lookup,
    /// The [draft model](crate::Options::draft_model) alone.
    DraftModel,
}
