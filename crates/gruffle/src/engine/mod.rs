//! A model on a device, with its requests: text in, text out.

mod load;
mod reply;
mod request;
mod score;
mod stop;
#[cfg(test)]
mod tests;
mod transcript;
mod update;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::{fmt, mem};

pub use reply::Reply;
pub use request::Request;
pub use update::{Finish, FinishReason, Update};

use crate::chat::{ChatFormat, PreparedChat};
use crate::options::Sampling;
use crate::scheduler::Sampler;
use crate::scheduler::{Event, Goal, Occupancy, Output, Scheduler};
use crate::{ChatTemplate, Device, Error, RequestId, Result, Tokenizer};
use request::Prompt;
use transcript::Transcript;

/// A model on a device, with its KV cache and its open requests.
///
/// [`generate`](Self::generate) streams one reply. For several at once, [`submit`](Self::submit) each and
/// call [`step`](Self::step) until the engine [is idle](Self::is_idle). An engine works only inside those
/// calls, and can be moved to another thread.
pub struct Engine {
    scheduler: Scheduler,
    tokenizer: Arc<Tokenizer>,
    /// A model's template that does not compile is an error only for chats.
    chat_format: Option<Result<Arc<ChatFormat>, String>>,
    device: Device,
    context: usize,
    /// The settings of a request that has none of its own.
    sampling: Sampling,
    /// The tokens that the model's file forbids to draw.
    suppressed: Vec<u32>,
    open: BTreeMap<RequestId, Transcript>,
    /// Updates that nobody has been given yet.
    ready: VecDeque<Update>,
}

impl Engine {
    /// Starts a request, and returns its reply as an iterator. Other requests go on meanwhile, and their
    /// updates wait for the next [`step`](Self::step).
    pub fn generate(&mut self, request: Request) -> Result<Reply<'_>> {
        Ok(Reply { request: Some(self.submit(request)?), engine: self })
    }

    /// Checks a request and queues it.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        let mut sampling = request.sampling.take().unwrap_or_else(|| self.sampling.clone());
        sampling.bias.extend(self.suppressed.iter().map(|&token| (token, f32::NEG_INFINITY)));
        self.check_settings(&request, &sampling)?;
        let prepared = self.prepare(&mut request)?;
        self.check_prompt(prepared.tokens())?;
        let transcript = Transcript::new(&request, &prepared);
        let PreparedChat { tokens, grammar, .. } = prepared;
        let mut sampler = Sampler::new(sampling);
        (sampler.grammar, sampler.logprobs) = (grammar, request.logprobs);
        // The last token is never an input, so it needs no place in the context.
        let mut goal = Goal::generate(request.max_tokens.clamp(1, self.context - tokens.len() + 1), sampler);
        goal.scored.end = request.prompt_logprobs.map_or(0, |_| tokens.len() - 1);
        let id = self.scheduler.add(tokens, goal, request.prefix_reuse.then_some(request.cache_salt));
        self.open.insert(id, transcript);
        Ok(id)
    }

    /// Waits for one step of the model, and returns what it gave: nothing, while it works on prompts.
    ///
    /// An error ends every open request. If the model's numbers overflow for one request of several, that
    /// one alone ends, with [`FinishReason::Failed`]. The failure of a lone request is returned as an error.
    pub fn step(&mut self) -> Result<Vec<Update>> {
        let mut updates = self.advance()?;
        match &mut updates[..] {
            [Update { failure: Some(cause), .. }] if self.is_idle() => Err(Error::Model(mem::take(cause))),
            _ => Ok(updates),
        }
    }

    /// Runs a [`step`](Self::step) for a program that outlives its requests, such as a server.
    ///
    /// A request that fails always ends with [`FinishReason::Failed`], even if it is the only one. So an error
    /// means that the device itself has failed, which ends every open request.
    pub fn advance(&mut self) -> Result<Vec<Update>> {
        if self.ready.is_empty() && !self.open.is_empty() {
            self.compute().inspect_err(|_| self.ready.clear())?;
        }
        Ok(self.ready.drain(..).collect())
    }

    /// Ends a request at once, if it is still open. It gets no further update.
    pub fn cancel(&mut self, request: RequestId) {
        self.close(request);
        self.ready.retain(|update| update.request != request);
    }

    /// Whether every request has had its last update, or was cancelled.
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.ready.is_empty()
    }

    /// The model's tokenizer, which other threads may share.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// The template that chats go through. Fails if there is none, or if the model's is invalid.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        Ok(self.chat_format()?.template())
    }

    /// The format that chats go through, which other threads may share. Fails if there is no valid template.
    pub fn chat_format(&self) -> Result<&Arc<ChatFormat>> {
        let format = self.chat_format.as_ref().ok_or(Error::NoChatTemplate)?;
        format.as_ref().map_err(|fault| Error::Model(fault.clone()))
    }

    /// Where the model runs, or the first GPU of a split: never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.device
    }

    /// How many requests run and wait, and how much of the KV cache they hold.
    pub fn occupancy(&self) -> Occupancy {
        self.scheduler.occupancy()
    }

    /// Computes the first `depth` tokens of each open request, and waits for the device.
    pub(crate) fn prefill(&mut self, depth: usize) -> Result<()> {
        Ok(self.scheduler.prefill(depth).inspect_err(|_| self.forget_requests())?)
    }

    /// The most tokens in a prompt. A reply ends when the two together pass this.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Takes the prompt and the grammar out of a request.
    fn prepare(&self, request: &mut Request) -> Result<PreparedChat> {
        let prompt = mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new()));
        let prepared = match (prompt, request.grammar.take()) {
            (Prompt::Chat(chat), None) => self.chat_format()?.prepare(&chat)?,
            (Prompt::Chat(chat), Some(grammar)) => self.chat_format()?.prepare_under(*chat, grammar)?,
            (Prompt::Prepared(chat), None) => *chat,
            (Prompt::Prepared(_), Some(_)) => {
                return Err(Error::Invalid(
                    "a prepared chat takes its grammar from its answer format".into(),
                ));
            }
            (Prompt::Text(text), grammar) => PreparedChat::plain(self.tokenizer.encode(text)?, grammar),
            (Prompt::Tokens(tokens), grammar) => PreparedChat::plain(tokens, grammar),
        };
        if prepared.grammar.as_ref().is_some_and(|it| it.vocabulary != self.tokenizer.vocabulary_size()) {
            return Err(Error::Invalid("the grammar was compiled for another vocabulary".into()));
        }
        Ok(prepared)
    }

    fn check_settings(&self, request: &Request, sampling: &Sampling) -> Result<()> {
        let Request { stops, stop_tokens, .. } = request;
        sampling.check()?;
        if stops.iter().any(String::is_empty) {
            return Err(Error::Invalid("a stop string must not be empty".into()));
        }
        self.check_tokens(sampling.bias.keys().chain(stop_tokens))?;
        let banned = sampling.bias.values().filter(|&&bias| bias == f32::NEG_INFINITY).count();
        if banned == self.tokenizer.vocabulary_size() {
            return Err(Error::Invalid("the logit biases ban every token".into()));
        }
        Ok(())
    }

    fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::Invalid(
                "the prompt is empty, and this model needs a token to start from".into(),
            ));
        }
        Error::unless_within(tokens.len(), self.context)?;
        self.check_tokens(tokens)
    }

    fn check_tokens<'a>(&self, tokens: impl IntoIterator<Item = &'a u32>) -> Result<()> {
        let size = self.tokenizer.vocabulary_size();
        match tokens.into_iter().find(|&&token| token as usize >= size) {
            Some(token) => Err(Error::Invalid(format!("token {token} is beyond the vocabulary of {size}"))),
            None => Ok(()),
        }
    }

    /// Runs one step of the scheduler, and queues its updates.
    fn compute(&mut self) -> Result<()> {
        let events = self.scheduler.step().inspect_err(|fault| self.fail_open_requests(fault))?;
        events.into_iter().for_each(|event| self.record(event));
        Ok(())
    }

    fn record(&mut self, event: Event) {
        let transcript = self.open.get_mut(&event.id).expect("each sequence belongs to an open request");
        let Some(update) = transcript.push(&self.tokenizer, event) else { return };
        if update.finish.is_some() {
            self.close(update.request);
        }
        self.ready.push_back(update);
    }

    /// Gives every open request its last update, since a fault of the device drops all sequences.
    fn fail_open_requests(&mut self, fault: &gruffle_core::Error) {
        while let Some(&id) = self.open.keys().next() {
            let output = Output::Failed(gruffle_core::Error::Device(fault.to_string()));
            self.record(Event { id, output, reused: 0, last: true });
        }
    }

    /// The request must be open, or have an update waiting.
    fn next_update(&mut self, request: RequestId) -> Result<Update> {
        let mut searched = 0;
        loop {
            let found = self.ready.range(searched..).position(|update| update.request == request);
            if let Some(update) = found.and_then(|index| self.ready.remove(searched + index)) {
                return update.failure.clone().map_or(Ok(update), |cause| Err(Error::Model(cause)));
            }
            searched = self.ready.len();
            self.compute().inspect_err(|_| self.cancel(request))?;
        }
    }

    fn close(&mut self, request: RequestId) {
        self.scheduler.cancel(request);
        self.open.remove(&request);
    }

    /// Follows the scheduler, which drops every sequence when it fails.
    fn forget_requests(&mut self) {
        self.open.clear();
        self.ready.clear();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("device", &self.device)
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}
