//! One request's updates as an iterator.

use std::iter::FusedIterator;

use super::runtime::Engine;
use super::update::Update;
use crate::chat::Message;
use crate::error::Result;
use crate::scheduler::RequestId;

/// The updates of one reply, computed as they are asked for. Dropping it cancels the request.
#[derive(Debug)]
#[must_use = "a reply is computed only as it is iterated"]
pub struct Reply<'a> {
    pub(super) engine: &'a mut Engine,
    /// None once the reply has ended or failed.
    pub(super) request: Option<RequestId>,
}

impl Reply<'_> {
    /// Waits for the rest of the reply, and returns its [text](Update::text).
    pub fn text(self) -> Result<String> {
        self.map(|update| Ok(update?.text)).collect()
    }

    /// Waits for the rest of the reply, and returns it as the assistant's message, with its answer, reasoning and
    /// tool calls apart.
    pub fn message(self) -> Result<Message> {
        let mut message = Message::assistant("");
        for update in self {
            message.extend(update?.parts);
        }
        Ok(message)
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<Update>;

    fn next(&mut self) -> Option<Self::Item> {
        let update = self.engine.next_update(self.request?);
        if !matches!(update, Ok(Update { finish: None, .. })) {
            self.request = None;
        }
        Some(update)
    }
}

impl FusedIterator for Reply<'_> {}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        if let Some(request) = self.request {
            self.engine.cancel(request);
        }
    }
}
