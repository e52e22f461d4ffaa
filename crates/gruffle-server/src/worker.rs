//! The thread that owns the engine. Between two steps it takes new submissions and drops abandoned ones.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use axum::http::StatusCode;
use gruffle::{Engine, Error, Request, RequestId, Update};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::error::{ApiError, Result};
use crate::metrics::Metrics;

/// The engine never waits for a slow reader.
pub type Updates = UnboundedReceiver<Result<Delivery>>;

/// An update on its way to a client.
pub struct Delivery {
    /// The request's index in the submission.
    pub index: usize,
    pub update: Update,
    /// When the engine gave it, which may be long before the client reads it.
    pub time: Instant,
}

/// Requests that are accepted or refused together.
pub struct Submission {
    pub requests: Vec<Request>,
    /// A permit for each request.
    pub permits: OwnedSemaphorePermit,
    pub accepted: oneshot::Sender<Result<()>>,
    pub updates: UnboundedSender<Result<Delivery>>,
}

/// Where an open request's updates go.
struct Client {
    index: usize,
    updates: UnboundedSender<Result<Delivery>>,
    /// When the request was queued, until its first token comes.
    waiting_since: Option<Instant>,
    _permit: Option<OwnedSemaphorePermit>,
}

pub struct Worker {
    engine: Engine,
    inbox: mpsc::Receiver<Submission>,
    metrics: Arc<Metrics>,
    clients: HashMap<RequestId, Client>,
}

impl Worker {
    pub fn new(engine: Engine, inbox: mpsc::Receiver<Submission>, metrics: Arc<Metrics>) -> Self {
        metrics.show(engine.occupancy());
        Self { engine, inbox, metrics, clients: HashMap::new() }
    }

    /// Returns when no submission can come any more, or with the device's fault.
    pub fn run(mut self) -> gruffle::Result<()> {
        loop {
            if self.engine.is_idle() {
                let Ok(submission) = self.inbox.recv() else { return Ok(()) };
                self.accept(submission);
            }
            while let Ok(submission) = self.inbox.try_recv() {
                self.accept(submission);
            }
            for (request, _) in self.clients.extract_if(|_, client| client.updates.is_closed()) {
                self.engine.cancel(request);
                self.metrics.cancelled.inc();
            }
            let result = self.engine.advance();
            self.metrics.show(self.engine.occupancy());
            match result {
                Ok(updates) => updates.into_iter().for_each(|update| self.deliver(update)),
                Err(fault) => return Err(self.fail(fault)),
            }
        }
    }

    fn accept(&mut self, Submission { requests, mut permits, accepted, updates }: Submission) {
        let mut ids = Vec::new();
        let verdict =
            requests.into_iter().try_for_each(|request| self.engine.submit(request).map(|id| ids.push(id)));
        for (index, id) in ids.into_iter().enumerate() {
            if verdict.is_ok() {
                let waiting_since = Some(Instant::now());
                let client =
                    Client { index, updates: updates.clone(), waiting_since, _permit: permits.split(1) };
                self.clients.insert(id, client);
            } else {
                self.engine.cancel(id);
            }
        }
        drop(permits);
        // A client that has left is noticed by its closed updates.
        let _ = accepted.send(verdict.map_err(ApiError::from));
    }

    fn deliver(&mut self, update: Update) {
        let client = self.clients.get_mut(&update.request).expect("each open request has a client");
        if let Some(cause) = update.failure {
            tracing::error!("{cause}; the request was dropped");
            let updates = client.updates.clone();
            self.clients.remove(&update.request);
            let _ = updates.send(Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause)));
            return;
        }
        self.metrics.count(&update, client.waiting_since.take());
        let index = client.index;
        let updates = client.updates.clone();
        // The permit is free before the client hears of the end, and so before it can ask again.
        if update.finish.is_some() {
            self.clients.remove(&update.request);
        }
        let _ = updates.send(Ok(Delivery { index, update, time: Instant::now() }));
    }

    /// Tells every client that the device has failed.
    fn fail(&mut self, fault: Error) -> Error {
        let failure = ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, fault.to_string());
        for (_, client) in self.clients.drain() {
            let _ = client.updates.send(Err(failure.clone()));
        }
        fault
    }
}
