//! How much a chat reasons, and where its reasoning goes in the answer.

use gruffle::{Message, Part, Request};

const OPEN: &str = "<think>\n";
const CLOSE: &str = "\n</think>\n\n";

/// The limit on a chat's reasoning, and its place in the answer.
#[derive(Clone, Debug, Default)]
pub struct Reasoning {
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
    /// The words that end reasoning which has used its budget.
    pub budget_message: String,
    /// Where the reasoning goes.
    pub format: ReasoningFormat,
}

/// Where reasoning goes in an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// In a field or a block of its own.
    #[default]
    Apart,
    /// In the text, between `<think>` and `</think>`, whatever the model's own markers are.
    Inline,
    /// In both places.
    Both,
}

impl Reasoning {
    /// Puts the budget on a request.
    pub fn limit(&self, request: Request) -> Request {
        let request = request.reasoning_budget_message(&self.budget_message);
        self.budget.into_iter().fold(request, Request::reasoning_budget)
    }
}

impl ReasoningFormat {
    /// The format that llama-server has this name for.
    pub fn named(name: &str) -> Result<Self, String> {
        match name {
            "auto" | "deepseek" => Ok(Self::Apart),
            "none" => Ok(Self::Inline),
            "deepseek-legacy" => Ok(Self::Both),
            _ => Err("must be auto, deepseek, deepseek-legacy or none".into()),
        }
    }

    /// Puts the reasoning among an answer's next parts in its place.
    ///
    /// While the model reasons, `owed` is the text that is to be given once it ends.
    pub(crate) fn place(self, parts: Vec<Part>, owed: &mut Option<String>, is_last: bool) -> Vec<Part> {
        let close = |owed: &mut Option<String>| owed.take().map(|text| Part::Text(text + CLOSE));
        let mut placed = Vec::new();
        for part in parts {
            match (self, &part) {
                (Self::Inline, Part::Reasoning(text)) => {
                    let open = if owed.replace(String::new()).is_none() { OPEN } else { "" };
                    placed.push(Part::Text(format!("{open}{text}")));
                }
                // The copy waits, since a protocol with blocks would otherwise open two for each token.
                (Self::Both, Part::Reasoning(text)) => {
                    *owed.get_or_insert_with(|| OPEN.into()) += text;
                    placed.push(part);
                }
                _ => placed.extend(close(owed).into_iter().chain([part])),
            }
        }
        placed.extend(is_last.then(|| close(owed)).flatten());
        placed
    }

    /// Takes the reasoning out of the text of an earlier answer, since a template knows only its own model's markers.
    pub(crate) fn take_back(self, answer: &mut Message) {
        let inline = answer.content.strip_prefix(OPEN).and_then(|rest| rest.split_once(CLOSE.trim_end()));
        if let Some((reasoning, text)) = inline.filter(|_| self != Self::Apart) {
            (answer.reasoning, answer.content) = (reasoning.into(), text.trim_start().into());
        }
    }
}
