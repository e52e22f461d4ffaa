//! Runs a job, and sends its answer whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value as Json;

use crate::answer::{Answer, Choice};
use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::log::LogLine;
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

/// A job that the engine has accepted. When the client leaves it is dropped, and with it the updates.
struct Running {
    answer: Answer,
    updates: Updates,
    log: Option<LogLine>,
}

impl Running {
    async fn advance(&mut self) -> Result<(usize, Choice)> {
        let update = self.updates.recv().await.unwrap_or_else(|| Err(ApiError::engine_stopped()));
        let added = update.and_then(|delivery| Ok((delivery.index, self.answer.push(delivery)?)));
        match (&self.log, &added) {
            (Some(log), Err(error)) => log.failed(error),
            (Some(log), Ok(_)) if self.answer.is_complete() => log.answered(&self.answer),
            _ => {}
        }
        added
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.log.iter().for_each(|log| log.abandoned(&self.answer));
    }
}

pub async fn respond(service: &Arc<Service>, mut job: Job, mut wire: impl Wire) -> Result<Response> {
    let (streams, log) = (job.stream, job.log.take());
    let (answer, updates) = service.start(job).await?;
    let mut running = Running { answer, updates, log };
    if !streams {
        while !running.answer.is_complete() {
            running.advance().await?;
        }
        return Ok(axum::Json(wire.whole(&running.answer)).into_response());
    }
    let mut opening = Frames::default();
    wire.start(&running.answer, &mut opening);
    let rest = stream::unfold(Some((running, wire)), |state| async {
        let (mut running, mut wire) = state?;
        let mut out = Frames::default();
        match running.advance().await {
            Ok((index, added)) => wire.delta(&running.answer, index, &added, &mut out),
            Err(error) => {
                wire.fail(&running.answer, &error, &mut out);
                out.event(error.to_json());
                return Some((out, None));
            }
        }
        if running.answer.is_complete() {
            wire.end(&running.answer, &mut out);
            return Some((out, None));
        }
        Some((out, Some((running, wire))))
    });
    Ok(send(stream::iter([opening]).chain(rest)))
}

pub fn send(frames: impl Stream<Item = Frames> + Send + 'static) -> Response {
    let events = frames.flat_map(|frames| stream::iter(frames.0));
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
    // nginx would otherwise hold the events back.
    ([("x-accel-buffering", "no")], events).into_response()
}
