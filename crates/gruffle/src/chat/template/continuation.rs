//! The end of a prompt: where it leaves the model, and the start of a message that the model is to continue.

use crate::chat::format::{REASONING_MARKERS, ReasoningMarkers, ReplyStart, ToolCallFormat, harmony};
use crate::tokenizer::Tokenizer;

/// Where a rendered chat leaves the model.
pub fn reply_start(prompt: &str, format: ToolCallFormat, tokenizer: &Tokenizer) -> ReplyStart {
    if format == ToolCallFormat::Harmony {
        return ReplyStart::Header;
    }
    // What the prompt shows counts for more than what the vocabulary has.
    for &markers in REASONING_MARKERS {
        if prompt.trim_end().ends_with(&markers.opener()) {
            return ReplyStart::InReasoning(markers);
        } else if prompt.trim_end().ends_with(markers.close) {
            return ReplyStart::Answer;
        }
    }
    let in_vocabulary = REASONING_MARKERS.iter().find(|markers| tokenizer.token_of(markers.open).is_some());
    in_vocabulary.map_or(ReplyStart::Answer, |&markers| ReplyStart::MayReason(markers))
}

/// The start of the assistant's message, for the model to go on from.
pub struct Prefill<'a> {
    /// The markers of reasoning, if the message's content spelled them out.
    markers: Option<ReasoningMarkers>,
    /// With the line breaks around it, if the content spelled it out.
    reasoning: &'a str,
    /// None while the reasoning is still open.
    pub answer: Option<&'a str>,
}

impl<'a> Prefill<'a> {
    pub fn new(reasoning: &'a str, content: &'a str) -> Self {
        // Clients start or skip a model's reasoning with a content such as `<think>\n`.
        for &markers in REASONING_MARKERS.iter().filter(|_| reasoning.is_empty()) {
            if let Some(rest) = content.trim_start().strip_prefix(&markers.opener()) {
                let (reasoning, answer) = match rest.split_once(markers.close) {
                    Some((reasoning, answer)) => (reasoning, Some(answer)),
                    None => (rest, None),
                };
                return Self { markers: Some(markers), reasoning, answer };
            }
        }
        Self { markers: None, reasoning, answer: Some(content).filter(|content| !content.is_empty()) }
    }

    /// Appends itself to a prompt that opens the assistant's message, and returns where that leaves the model.
    pub fn write(
        &self,
        prompt: &mut String,
        start: ReplyStart,
        guard: &dyn Fn(&str) -> String,
    ) -> ReplyStart {
        let reasoning = guard(self.reasoning);
        let is_spelled = self.markers.is_some();
        let mut position = start;
        match (start, self.markers) {
            (_, None) if reasoning.is_empty() => {}
            (ReplyStart::InReasoning(_), _) if prompt.ends_with('\n') => {
                *prompt += reasoning.trim_start_matches('\n');
            }
            (ReplyStart::InReasoning(_), _) => *prompt += &reasoning,
            (ReplyStart::Header, _) => {
                prompt.extend([harmony::ANALYSIS, reasoning.trim_start()]);
                position = ReplyStart::InReasoning(ReasoningMarkers::HARMONY);
            }
            (_, Some(markers)) | (ReplyStart::MayReason(markers), None) => {
                prompt.extend([markers.open, markers.label, if is_spelled { "" } else { "\n" }, &reasoning]);
                position = ReplyStart::InReasoning(markers);
            }
            // Reasoning is off, so the template has no place for it.
            (ReplyStart::Answer, None) => {}
        }
        let Some(answer) = self.answer else { return position };
        match position {
            ReplyStart::InReasoning(ReasoningMarkers::HARMONY) => {
                prompt.extend([harmony::NEXT_MESSAGE, harmony::FINAL]);
            }
            ReplyStart::InReasoning(markers) if is_spelled => *prompt += markers.close,
            ReplyStart::InReasoning(markers) => prompt.extend(["\n", markers.close, "\n\n"]),
            ReplyStart::Header => *prompt += harmony::FINAL,
            ReplyStart::Answer | ReplyStart::MayReason(_) => {}
        }
        *prompt += &guard(answer);
        ReplyStart::Answer
    }
}
