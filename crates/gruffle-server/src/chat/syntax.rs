//! The ways in which models write tool calls. One description of each serves prompts, grammars and reading.

use serde_json::Value as Json;

use super::Call;

/// The marker that opens a model's reasoning, the label that follows it, and the marker that closes it.
pub const REASONING: &[[&str; 3]] =
    &[["<think>", "", "</think>"], ["[THINK]", "", "[/THINK]"], ["<|channel>", "thought", "<channel|>"]];

pub const GEMMA_QUOTE: &str = "<|\"|>";
pub const MISTRAL_ID: &str = "[CALL_ID]";

/// A turn in this format is a series of messages, each with a header that names its channel or its recipient.
pub mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const RECIPIENT: &str = "to=functions.";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    /// The header of the answer.
    pub const FINAL: &str = "<|channel|>final<|message|>";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// Qwen 2.5 and 3, Hermes, SmolLM3.
    Hermes,
    /// Qwen3-Coder, Qwen 3.5, Nemotron 3.
    Xml,
    /// Llama 3. No marker tells a call from an answer in JSON.
    Llama,
    /// An id may follow the name.
    Mistral,
    /// Mistral's older models.
    MistralList,
    /// Gemma 4, whose keys are bare and whose strings have a quote of their own.
    Gemma,
    /// LFM2: `[f(a="text", b=True)]`.
    Python,
    /// Nemotron Nano 2.
    Nemotron,
    /// Phi-4-mini.
    Phi,
    /// DeepSeek-R1.
    DeepSeek,
    /// gpt-oss.
    Harmony,
}

/// The text around a group of calls.
#[derive(Clone, Copy, Default)]
pub struct Form {
    /// The marker that opens the group, if one does.
    pub open: &'static str,
    pub grouping: Grouping,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
    pub close: &'static str,
    /// The strings in all of these, and in arguments, that may be control tokens.
    pub markers: &'static [&'static str],
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Grouping {
    /// Each call is a group.
    #[default]
    Single,
    List,
    Lines,
}

impl Grouping {
    /// What stands before, between and after the calls.
    pub fn punctuation(self) -> [&'static str; 3] {
        if self == Self::List { ["[", ", ", "]"] } else { ["", "\n", ""] }
    }
}

impl Syntax {
    /// From a rendered chat that holds a call of the tool `probe`, if its template writes the call.
    pub fn of_call(text: &str) -> Option<Self> {
        let signs = [
            (Self::Xml, "<function=probe>"),
            (Self::Gemma, "<|tool_call>call:probe{"),
            (Self::Mistral, "[TOOL_CALLS]probe["),
            (Self::MistralList, "[TOOL_CALLS][{"),
            (Self::Nemotron, "<TOOLCALL>[{\"name\":\"probe\""),
            (Self::Hermes, "<tool_call>{\"name\":\"probe\""),
            (Self::Llama, "{\"name\":\"probe\",\"parameters\":{\"key\""),
            (Self::Python, "<|tool_call_start|>[probe("),
            (Self::DeepSeek, "function<｜tool▁sep｜>probe```json"),
            (Self::Harmony, "to=functions.probe"),
        ];
        find_sign(text, &signs)
    }

    /// From the same chat, if its template drops the call but belongs to a model that is known to write them.
    pub fn of_model(text: &str) -> Option<Self> {
        let signs = [
            (Self::Python, "Listoftools:["),
            (Self::Python, "<|tool_list_start|>["),
            (Self::Hermes, "ReasoningMode:/think"),
        ];
        find_sign(text, &signs)
    }

    pub fn form(self) -> Form {
        let object = Form {
            before_name: "{\"name\": \"",
            before_arguments: "\", \"arguments\": ",
            after_arguments: "}",
            ..Form::default()
        };
        let tagged = Form {
            open: "<tool_call>",
            close: "\n</tool_call>",
            markers: &["<tool_call>", "</tool_call>"],
            ..object
        };
        let mistral =
            Form { open: "[TOOL_CALLS]", markers: &["[TOOL_CALLS]", MISTRAL_ID, "[ARGS]"], ..object };
        let list = |markers @ &[open, close]: &'static [&str; 2]| Form {
            open,
            grouping: Grouping::List,
            close,
            markers,
            ..object
        };
        match self {
            Self::Hermes => Form { before_name: "\n{\"name\": \"", ..tagged },
            Self::Xml => {
                Form { before_name: "\n<function=", before_arguments: ">\n", after_arguments: "", ..tagged }
            }
            Self::Llama => Form { before_arguments: "\", \"parameters\": ", ..object },
            Self::Mistral => {
                Form { before_name: "", before_arguments: "[ARGS]", after_arguments: "", ..mistral }
            }
            Self::MistralList => Form { grouping: Grouping::List, ..mistral },
            Self::Nemotron => list(&["<TOOLCALL>", "</TOOLCALL>"]),
            Self::Phi => list(&["<|tool_call|>", "<|/tool_call|>"]),
            Self::Gemma => Form {
                open: "<|tool_call>",
                before_name: "call:",
                close: "<tool_call|>",
                markers: &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
                ..Form::default()
            },
            Self::Python => Form {
                open: "<|tool_call_start|>",
                grouping: Grouping::List,
                close: "<|tool_call_end|>",
                markers: &["<|tool_call_start|>", "<|tool_call_end|>"],
                ..Form::default()
            },
            Self::DeepSeek => Form {
                open: "<｜tool▁calls▁begin｜>",
                grouping: Grouping::Lines,
                before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                before_arguments: "\n```json\n",
                after_arguments: "\n```<｜tool▁call▁end｜>",
                close: "<｜tool▁calls▁end｜>",
                markers: &[
                    "<｜tool▁calls▁begin｜>",
                    "<｜tool▁call▁begin｜>",
                    "<｜tool▁sep｜>",
                    "<｜tool▁call▁end｜>",
                    "<｜tool▁calls▁end｜>",
                ],
            },
            Self::Harmony => {
                use harmony::*;
                Form {
                    before_name: "<|channel|>commentary to=functions.",
                    before_arguments: " <|constrain|>json<|message|>",
                    markers: &[START, CHANNEL, CONSTRAIN, MESSAGE, END],
                    ..Form::default()
                }
            }
        }
    }

    /// Whether the name and the arguments are members of one JSON object, and so may come in any order.
    pub fn has_envelope(self) -> bool {
        matches!(self, Self::Hermes | Self::Llama | Self::MistralList | Self::Nemotron | Self::Phi)
    }

    /// Calls as the model would write them. Only the format's own text goes through `markup`.
    pub fn write(self, calls: &[Call], markup: &dyn Fn(&str) -> String) -> String {
        let form = self.form();
        let [first, between, last] = form.grouping.punctuation();
        let [open, before, middle, after, close] =
            [form.open, form.before_name, form.before_arguments, form.after_arguments, form.close]
                .map(markup);
        let call = |Call { name, arguments, .. }: &Call| {
            format!("{before}{name}{middle}{}{after}", self.arguments(arguments))
        };
        let group = |calls: &[Call]| {
            format!("{open}{first}{}{last}{close}", Vec::from_iter(calls.iter().map(call)).join(between))
        };
        let size = if form.grouping == Grouping::Single { 1 } else { calls.len().max(1) };
        Vec::from_iter(calls.chunks(size).map(group)).join("\n")
    }

    fn arguments(self, arguments: &Json) -> String {
        let members = arguments.as_object().into_iter().flatten();
        match self {
            Self::Python => {
                format!("({})", list(members.map(|(key, value)| format!("{key}={}", python(value)))))
            }
            Self::Xml => {
                let text = |value: &Json| value.as_str().map_or_else(|| value.to_string(), String::from);
                let element = |(key, value)| format!("<parameter={key}>\n{}\n</parameter>\n", text(value));
                members.map(element).collect::<String>() + "</function>"
            }
            _ => arguments.to_string(),
        }
    }
}

/// Signs hold no white space, since templates differ in theirs.
fn find_sign(text: &str, signs: &[(Syntax, &str)]) -> Option<Syntax> {
    let text: String = text.split_whitespace().collect();
    signs.iter().find(|(_, sign)| text.contains(sign)).map(|&(syntax, _)| syntax)
}

fn python(value: &Json) -> String {
    match value {
        Json::Null => "None".into(),
        Json::Bool(flag) => if *flag { "True" } else { "False" }.into(),
        Json::Array(items) => format!("[{}]", list(items.iter().map(python))),
        Json::Object(members) => {
            let member =
                |(key, value): (&String, _)| format!("{}: {}", Json::from(key.as_str()), python(value));
            format!("{{{}}}", list(members.iter().map(member)))
        }
        _ => value.to_string(),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}
