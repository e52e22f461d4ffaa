//! The markers around a model's reasoning, and where a prompt leaves the model among them.

use super::harmony;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningMarkers {
    pub open: &'static str,
    /// Plain text that follows the opening marker.
    pub label: &'static str,
    pub close: &'static str,
}

/// The markers of all known models but gpt-oss.
pub const REASONING_MARKERS: &[ReasoningMarkers] = &[
    ReasoningMarkers { open: "<think>", label: "", close: "</think>" },
    ReasoningMarkers { open: "[THINK]", label: "", close: "[/THINK]" },
    ReasoningMarkers { open: "<|channel>", label: "thought", close: "<channel|>" },
];

impl ReasoningMarkers {
    pub const HARMONY: Self = Self { open: harmony::ANALYSIS, label: "", close: harmony::END };

    /// The opening marker with its label.
    pub fn opener(self) -> String {
        [self.open, self.label].concat()
    }

    /// The offset after the closing marker, if an assistant's text starts with reasoning between these markers.
    pub fn end_of_reasoning(self, text: &str) -> Option<usize> {
        let (before, _) = text.split_once(self.close)?;
        // Where the prompt opened the reasoning, the model wrote only the closing marker, at a line's start.
        let is_reasoning = before.trim_start().starts_with(self.open)
            || before.ends_with('\n') && !before.contains(self.open);
        is_reasoning.then_some(before.len() + self.close.len())
    }
}

/// Where the end of a prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyStart {
    /// At or within its answer.
    Answer,
    /// Free to open reasoning or to answer at once.
    MayReason(ReasoningMarkers),
    /// Within reasoning that the prompt has opened.
    InReasoning(ReasoningMarkers),
    /// At the header of a [`harmony`] message.
    Header,
}
