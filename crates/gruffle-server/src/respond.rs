//! Runs a job, and sends its answer whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::Value as Json;

use crate::answer::{Answer, Choice};
use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::service::Service;
use crate::worker::Updates;

/// A protocol's way of writing an answer.
pub trait Wire: Send + 'static {
    fn whole(&mut self, answer: &Answer) -> impl Serialize;

    fn start(&mut self, _answer: &Answer, _out: &mut Frames) {}

    /// Writes what one update adds to a choice. The answer already holds it.
    fn delta(&mut self, answer: &Answer, index: usize, added: &Choice, out: &mut Frames);

    fn end(&mut self, answer: &Answer, out: &mut Frames);

    /// Writes what precedes the event with the error.
    fn fail(&mut self, _answer: &Answer, _error: &ApiError, _out: &mut Frames) {}
}

#[derive(Default)]
pub struct Frames(Vec<Event>);

impl Frames {
    pub fn data(&mut self, data: impl ToString) {
        self.0.push(Event::default().data(data.to_string()));
    }

    /// An event that is named after its `type`.
    pub fn event(&mut self, data: Json) {
        self.0.push(Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string()));
    }
}

/// When the client leaves, this future or its stream is dropped, and with it the updates.
pub async fn respond(service: &Arc<Service>, job: Job, mut wire: impl Wire) -> Result<Response> {
    let streams = job.stream;
    let (mut answer, mut updates) = service.start(job).await?;
    if !streams {
        while !answer.is_complete() {
            advance(&mut answer, &mut updates).await?;
        }
        return Ok(axum::Json(wire.whole(&answer)).into_response());
    }
    let mut opening = Frames::default();
    wire.start(&answer, &mut opening);
    let rest = stream::unfold(Some((answer, updates, wire)), |state| async {
        let (mut answer, mut updates, mut wire) = state?;
        let mut out = Frames::default();
        match advance(&mut answer, &mut updates).await {
            Ok((index, added)) => wire.delta(&answer, index, &added, &mut out),
            Err(error) => {
                wire.fail(&answer, &error, &mut out);
                out.event(error.to_json());
                return Some((out, None));
            }
        }
        if answer.is_complete() {
            wire.end(&answer, &mut out);
            return Some((out, None));
        }
        Some((out, Some((answer, updates, wire))))
    });
    let events = stream::iter([opening]).chain(rest).flat_map(|frames| stream::iter(frames.0));
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
    // nginx would otherwise hold the events back.
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

async fn advance(answer: &mut Answer, updates: &mut Updates) -> Result<(usize, Choice)> {
    let (index, update) = updates.recv().await.ok_or_else(ApiError::engine_stopped)??;
    Ok((index, answer.push(index, update)?))
}
