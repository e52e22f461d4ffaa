//! Renders a chat so that the text of every message reaches the prompt.

use serde_json::json;

use super::caps::{TemplateCaps, ToolListing};
use super::check::Check;
use super::continuation::{self, Prefill};
use super::guard::guard_messages;
use super::mark::Mark;
use super::preamble::Preambles;
use super::rewrite::{self, ATTEMPTS, Rewrite};
use super::source::Templates;
use super::variables::{self, Variables};
use crate::chat::conversation::{Chat, Ending};
use crate::chat::error::{ChatError, Result};
use crate::chat::exact_json::ExactJson;
use crate::chat::format::{ReplyStart, harmony};
use crate::chat::message::{Message, Role};
use crate::chat::tool::Tool;
use crate::grammar::AnswerFormat;
use crate::tokenizer::Tokenizer;

/// A rendered chat.
pub struct Prompt {
    pub text: String,
    /// The offsets of control tokens that a message spelled out, and that must stay text.
    typed: Vec<usize>,
    pub reply_start: ReplyStart,
    /// The start of the answer, if the prompt ends within it.
    pub answer_so_far: String,
}

impl Prompt {
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(tokenizer.encode_chat(&self.text, &self.typed)?)
    }
}

pub fn render(
    templates: &Templates,
    caps: TemplateCaps,
    tokenizer: &Tokenizer,
    chat: &Chat,
) -> Result<Prompt> {
    let mark = Mark::random();
    let guard = |text: &str| mark.guard(tokenizer, text);
    let history = &chat.messages[..chat.messages.len() - usize::from(chat.continued().is_some())];
    let mut messages = guard_messages(history, &mark, &guard)?;
    if messages.is_empty() && chat.continued().is_some() {
        // Most templates fail on a chat without messages.
        messages.push(Message::user(""));
    }
    let renderer = Renderer::new(templates, caps, tokenizer, chat, &guard);
    // The tools go in before the check, since a template may drop a system message without an error.
    let added = renderer.add_tools(&mut messages);
    let mut text = renderer.render_every_message(&messages).map_err(|error| match error {
        ChatError::Refused(reason) => ChatError::Refused(mark.remove(&reason).0),
        ChatError::Omitted(index) => ChatError::Omitted(index.saturating_sub(added)),
        other => other,
    })?;

    let mut reply_start = continuation::reply_start(&text, caps.format(), tokenizer);
    let mut answer_so_far = String::new();
    if let Some(last) = chat.continued() {
        let mut named = last.clone();
        rewrite::inline_name(&mut named);
        reply_start = Prefill::new(&named.reasoning, &named.content).write(&mut text, reply_start, &guard);
        answer_so_far = Prefill::new(&last.reasoning, &last.content).answer.unwrap_or_default().into();
    }
    // A grammar that the user wrote knows nothing of harmony's headers.
    if reply_start == ReplyStart::Header && matches!(chat.answer_format, AnswerFormat::Grammar(_)) {
        text += harmony::FINAL;
        reply_start = ReplyStart::Answer;
    }
    let (text, typed) = mark.remove(&text);
    Ok(Prompt { text, typed, reply_start, answer_so_far })
}

/// A template with all variables of one chat but its messages.
struct Renderer<'a> {
    templates: &'a Templates,
    caps: TemplateCaps,
    variables: Variables,
    /// The tools as text, if the template does not take them as a variable.
    tools_text: Option<String>,
}

impl<'a> Renderer<'a> {
    fn new(
        templates: &'a Templates,
        caps: TemplateCaps,
        tokenizer: &Tokenizer,
        chat: &Chat,
        guard: &dyn Fn(&str) -> String,
    ) -> Self {
        let spell =
            |token: Option<u32>| String::from_utf8_lossy(token.map_or(&[], |id| tokenizer.spelling(id)));
        let mut variables = Variables::new(&spell(tokenizer.bos()), &spell(tokenizer.eos()));
        for (name, value) in chat.variables.iter().filter(|(name, _)| *name != "tools") {
            variables.set_json(name, value, guard);
        }
        variables.set_json("add_generation_prompt", &json!(chat.ending != Ending::Closed), guard);

        let tools = chat.offered_tools();
        let tools_text = match caps.tool_listing {
            ToolListing::Variable => {
                if !tools.is_empty() || caps.needs_tools && !chat.tools.is_empty() {
                    variables.set_json("tools", &variables::tools_json(tools), guard);
                }
                None
            }
            _ if tools.is_empty() => None,
            ToolListing::SystemField => Some(guard(&variables::tools_field(tools))),
            ToolListing::Nowhere => Some(tool_instructions(tools, caps, guard)),
        };
        Self { templates, caps, variables, tools_text }
    }

    /// Tries ever plainer forms of the messages, until the template writes them all. If it writes none, the
    /// error is that of the messages as they were given.
    fn render_every_message(&self, messages: &[Message]) -> Result<String> {
        let check = Check::new(messages);
        let mut tried = Vec::new();
        let mut first_error = None;
        for &rewrites in ATTEMPTS {
            // A template that refuses a chat says why, which serves better than a chat without its turns.
            if rewrites.contains(&Rewrite::Transcript) && !matches!(first_error, Some(ChatError::Omitted(_)))
            {
                break;
            }
            let rewritten = self.rewrite(messages.to_vec(), rewrites);
            if tried.contains(&rewritten) {
                continue;
            }
            let outcome = self.render(rewritten.clone()).and_then(|text| {
                check.verify(&self.render(self.rewrite(check.tagged.clone(), rewrites))?)?;
                Ok(text)
            });
            match outcome {
                Ok(_) | Err(ChatError::TooMuchWork) => return outcome,
                Err(error) => first_error = first_error.or(Some(error)),
            }
            tried.push(rewritten);
        }
        Err(first_error.expect("the first attempt is always made"))
    }

    /// Gives the tools a system message to stand in, if they need one. Returns how many messages that added.
    fn add_tools(&self, messages: &mut Vec<Message>) -> usize {
        let given = messages.len();
        let has_system = messages.first().is_some_and(|first| first.role == Role::System);
        match (&self.tools_text, self.caps.tool_listing) {
            (Some(text), ToolListing::Nowhere) if has_system => {
                messages[0].content.insert_str(0, &format!("{text}\n\n"))
            }
            (Some(text), ToolListing::Nowhere) => messages.insert(0, Message::system(text)),
            (Some(_), _) if !has_system => {
                messages.insert(0, Message::system("You are an assistant with tools."))
            }
            _ => {}
        }
        messages.len() - given
    }

    fn rewrite(&self, messages: Vec<Message>, rewrites: &[Rewrite]) -> Vec<Message> {
        rewrites.iter().fold(messages, |messages, rewrite| rewrite.apply(messages, self.caps.format()))
    }

    /// Renders once, and makes up for what the template is known not to do with calls.
    fn render(&self, mut messages: Vec<Message>) -> Result<String> {
        let caps = self.caps;
        let format = caps.format();
        if !caps.writes_calls {
            messages = rewrite::spell_out_calls(messages, format);
        } else if !caps.writes_parallel_calls {
            messages = rewrite::one_call_at_a_time(messages);
        }
        if caps.native_format.is_none() {
            messages = rewrite::results_from_the_user(messages);
        }
        let render = |messages: &[Message]| {
            let tools_field =
                self.tools_text.as_deref().filter(|_| caps.tool_listing == ToolListing::SystemField);
            let mut variables = self.variables.clone();
            variables.set_messages(messages, format, tools_field);
            self.templates.render(variables)
        };
        if caps.writes_preamble {
            return render(&messages);
        }
        let (messages, preambles) = Preambles::take(messages, format);
        Ok(preambles.splice(&render(&messages)?))
    }
}

/// The instructions name no tag for results, since a small model would then write its calls in that tag.
fn tool_instructions(tools: &[Tool], caps: TemplateCaps, guard: &dyn Fn(&str) -> String) -> String {
    let list: String = tools.iter().map(|tool| format!("{}\n", variables::function_json(tool))).collect();
    let arguments = ExactJson::Object(vec![("a parameter".into(), ExactJson::String("its value".into()))]);
    let example = caps.format().write(&[("the tool's name", arguments)]);
    format!(
        "Answer in plain words, unless you need one of these tools:\n{}\nTo use one, write:\n{example}\n\
         Once you have its result, tell the user in plain words.",
        guard(&list)
    )
}
