//! The engine itself: it steps the scheduler, and turns its events into updates.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use gruffle_core::ExpertHits;

use super::embedder::Embedder;
use super::transcript::Transcript;
use super::update::Update;
use crate::chat::{ChatFormat, ChatTemplate};
use crate::error::{Error, Result};
use crate::model::Task;
use crate::options::{Device, Sampling};
use crate::placement::DevicePlan;
use crate::scheduler::{DraftCounts, Event, Occupancy, Output, Reaction, RequestId, Scheduler};
use crate::tokenizer::Tokenizer;

/// A model on a device, with its KV cache and its open requests.
///
/// [`generate`](Self::generate) streams one reply. For several at once, [`submit`](Self::submit) each and
/// call [`step`](Self::step) until the engine [is idle](Self::is_idle). An engine works only inside those
/// calls, and can be moved to another thread.
pub struct Engine {
    pub(crate) scheduler: Scheduler,
    pub(super) tokenizer: Arc<Tokenizer>,
    /// The chat format, or why its template does not compile. That is an error only for chats.
    pub(super) chat_format: Option<Result<Arc<ChatFormat>, String>>,
    /// What makes the requests of a model that embeds or reranks.
    pub(super) embedder: Option<Arc<Embedder>>,
    pub(super) device: Device,
    pub(super) devices: Vec<DevicePlan>,
    pub(super) context: usize,
    /// The settings of a request that has none of its own.
    pub(super) sampling: Sampling,
    /// The tokens that the model's file forbids to draw.
    pub(super) suppressed: Vec<u32>,
    pub(super) open: BTreeMap<RequestId, Transcript>,
    /// Updates that nobody has been given yet.
    pub(super) ready: VecDeque<Update>,
}

impl Engine {
    /// Waits for one step of the model, and returns what it gave: nothing, while it works on prompts, and
    /// several updates for a request whose [drafts](crate::Speculation) were accepted.
    ///
    /// An error ends every open request. If the model's numbers overflow for one request of several, that one alone
    /// ends, with [`FinishReason::Failed`](crate::FinishReason::Failed). The failure of a lone request is returned
    /// as an error.
    pub fn step(&mut self) -> Result<Vec<Update>> {
        let updates = self.advance()?;
        if let [lone] = &updates[..]
            && let Some(error) = lone.error()
            && self.is_idle()
        {
            return Err(error);
        }
        Ok(updates)
    }

    /// Runs a [`step`](Self::step) for a program that outlives its requests, such as a server.
    ///
    /// A request that fails always ends with [`FinishReason::Failed`](crate::FinishReason::Failed), even if it is
    /// the only one. So an error means that the device itself has failed, which ends every open request.
    pub fn advance(&mut self) -> Result<Vec<Update>> {
        if self.ready.is_empty() && !self.open.is_empty() {
            self.compute().inspect_err(|_| self.ready.clear())?;
        }
        Ok(self.ready.drain(..).collect())
    }

    /// Ends a request at once, if it is still open. It gets no further update.
    pub fn cancel(&mut self, request: RequestId) {
        self.scheduler.cancel(request);
        self.open.remove(&request);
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
        self.demand_generation()?;
        let format = self.chat_format.as_ref().ok_or(Error::NoChatTemplate)?;
        format.as_ref().map_err(|fault| Error::Model(fault.clone()))
    }

    /// Fails for a model that embeds or reranks.
    pub(super) fn demand_generation(&self) -> Result<()> {
        self.embedder.as_ref().map_or(Ok(()), |embedder| embedder.demand(Task::Generate))
    }

    /// Where the model runs, or the first GPU of a split: never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.device
    }

    /// The memory that the model takes on each device, by the [plan](crate::MemoryPlan) that it was loaded with.
    pub fn devices(&self) -> &[DevicePlan] {
        &self.devices
    }

    /// Whether the engine uses [speculative decoding](crate::Speculation) where that pays.
    pub fn speculates(&self) -> bool {
        self.scheduler.speculates()
    }

    /// Takes every draft that the drafters offer.
    #[cfg(test)]
    pub(crate) fn make_eager(&mut self) {
        self.scheduler.make_eager();
    }

    /// How many requests run and wait, and how much of the KV cache they hold.
    pub fn occupancy(&self) -> Occupancy {
        self.scheduler.occupancy()
    }

    pub(crate) fn expert_hits(&self) -> Option<ExpertHits> {
        self.scheduler.expert_hits()
    }

    /// Computes the first `depth` tokens of each open request, and waits for the device.
    pub(crate) fn prefill(&mut self, depth: usize) -> Result<()> {
        if let Err(error) = self.scheduler.prefill(depth) {
            // The scheduler has dropped every sequence.
            self.open.clear();
            self.ready.clear();
            return Err(error.into());
        }
        Ok(())
    }

    /// The most tokens in a prompt. A reply ends when it and its prompt together pass this.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Runs one step of the scheduler, and queues its updates.
    fn compute(&mut self) -> Result<()> {
        let Self { scheduler, tokenizer, open, ready, .. } = self;
        let stepped = scheduler.step_with(|event| record(event, tokenizer, open, ready));
        Ok(stepped.inspect_err(|fault| self.fail_open_requests(fault))?)
    }

    /// Gives every open request its last update, since a fault of the device drops all sequences.
    fn fail_open_requests(&mut self, fault: &gruffle_core::Error) {
        while let Some(&id) = self.open.keys().next() {
            let output = Output::Failed(gruffle_core::Error::Device(fault.to_string()));
            let event = Event { id, output, reused: 0, drafts: DraftCounts::default(), last: true };
            record(event, &self.tokenizer, &mut self.open, &mut self.ready);
        }
    }

    /// Steps until a request has an update, and takes that out of the queue. The request must be open, or have an
    /// update waiting.
    pub(super) fn next_update(&mut self, request: RequestId) -> Result<Update> {
        let mut searched = 0;
        loop {
            let found = self.ready.range(searched..).position(|update| update.request == request);
            if let Some(update) = found.and_then(|index| self.ready.remove(searched + index)) {
                return match update.error() {
                    Some(error) => Err(error),
                    None => Ok(update),
                };
            }
            searched = self.ready.len();
            self.compute().inspect_err(|_| self.cancel(request))?;
        }
    }
}

/// Queues an event's update, and closes its request if that ends it.
fn record(
    event: Event,
    tokenizer: &Tokenizer,
    open: &mut BTreeMap<RequestId, Transcript>,
    ready: &mut VecDeque<Update>,
) -> Reaction {
    let transcript = open.get_mut(&event.id).expect("each sequence belongs to an open request");
    let Some(update) = transcript.push(tokenizer, event) else { return Reaction::Continue };
    let reaction = if update.finish.is_some() {
        open.remove(&update.request);
        Reaction::End
    } else {
        transcript.steering(tokenizer, update.token).map_or(Reaction::Continue, Reaction::Steer)
    };
    ready.push_back(update);
    reaction
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("device", &self.device)
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}
