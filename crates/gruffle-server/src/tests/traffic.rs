//! Queues, clients that leave, and a device that fails.

use std::io::Read;
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use gruffle_core::Error;
use serde_json::{Value as Json, json};

use super::rig::{Reply, Rig};

const COMPLETE: &str = "/v1/completions";

fn request(prompt_tokens: usize, max_tokens: usize, stream: bool) -> Json {
    json!({ "prompt": vec![5; prompt_tokens], "max_tokens": max_tokens, "ignore_eos": true, "stream": stream })
}

impl Rig {
    /// Lets single steps run until a metric has a value: orders are taken between steps.
    #[track_caller]
    fn step_until(&self, name: &str, value: u64) {
        for _ in 0..600 {
            if self.metric(name) == value {
                return self.script.allow(Some(0));
            }
            self.script.allow(Some(1));
            thread::sleep(Duration::from_millis(20));
        }
        panic!("{name} stays at {}", self.metric(name));
    }

    /// A request that runs and one that waits, with the device held.
    fn busy(stream: bool) -> (Self, [TcpStream; 2]) {
        let rig = Self::plain();
        rig.script.allow(Some(0));
        let running = rig.start(COMPLETE, &request(1, 1500, stream));
        rig.step_until("running_sequences", 1);
        let waiting = rig.start(COMPLETE, &request(2, 1500, stream));
        rig.step_until("waiting_sequences", 1);
        (rig, [running, waiting])
    }
}

/// Returns once the server has closed its side too.
fn leave(mut client: TcpStream) {
    client.shutdown(Shutdown::Write).unwrap();
    client.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_slot_is_busy_while_its_sequence_runs() {
    let slots = |rig: &Rig, query: &str| Reply::read(rig.send(&format!("GET /slots{query}"), "", ""));
    assert_eq!(slots(&Rig::plain(), "?fail_on_no_slot=1").json()[0]["is_processing"], false);
    let (rig, _clients) = Rig::busy(true);
    assert_eq!(
        slots(&rig, "").json(),
        json!([{ "id": 0, "n_ctx": 2000, "speculative": false, "is_processing": true }])
    );
    slots(&rig, "?fail_on_no_slot=1").refuses(503, "no slot is free");
}

#[test]
fn a_client_that_leaves_cancels_its_own_request_alone() {
    for (stream, leaver) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let (rig, clients) = Rig::busy(stream);
        let mut clients = Vec::from(clients);
        leave(clients.remove(leaver));
        rig.step_until("cancelled_sequences_total", 1);
        rig.script.allow(None);
        let reply = Reply::read(clients.remove(0));
        let tokens = if stream {
            json!(reply.events().len())
        } else {
            reply.json()["usage"]["completion_tokens"].take()
        };
        assert_eq!(tokens, 1500);
        assert_eq!(
            [rig.metric("held_cache_pages"), rig.metric("prompt_tokens_total")],
            [0, 2 - leaver as u64]
        );
    }
}

#[test]
fn a_prompt_is_left_unfinished_when_its_client_leaves() {
    let rig = Rig::plain();
    rig.script.allow(Some(0));
    let client = rig.start(COMPLETE, &request(1900, 1, false));
    rig.step_until("running_sequences", 1);
    leave(client);
    rig.step_until("held_cache_pages", 0);
    assert!(rig.script.computed() < 1900 && rig.metric("cancelled_sequences_total") == 1);
}

#[test]
fn a_full_queue_turns_requests_away_until_there_is_room() {
    let (rig, clients) = Rig::busy(false);
    let pair = || rig.post(COMPLETE, json!({ "prompt": "a", "n": 2, "max_tokens": 1 }));
    let refused = pair();
    refused.refuses(429, "the queue is full");
    assert!(refused.head.contains("retry-after: 1"));
    rig.script.allow(None);
    assert_eq!(clients.map(|client| Reply::read(client).status), [200, 200]);
    assert_eq!(pair().status, 200);
}

#[test]
fn after_a_fault_of_the_device_every_open_request_gets_an_error_and_the_server_fails() {
    for stream in [false, true] {
        let (rig, clients) = Rig::busy(stream);
        rig.script.fail_next_step(Error::Device("the GPU fell off the bus".into()));
        rig.script.allow(None);
        for reply in clients.map(Reply::read) {
            assert_eq!(reply.status, if stream { 200 } else { 500 });
            assert!(
                reply.body.contains("fell off the bus") && !reply.body.contains("[DONE]"),
                "{}",
                reply.body
            );
        }
        assert_eq!(rig.server.join().unwrap().unwrap_err().to_string(), "the GPU fell off the bus");
    }
}

#[test]
fn numbers_that_overflow_fail_their_request_and_neither_another_nor_the_server() {
    let (rig, clients) = Rig::busy(false);
    rig.script.fail_next_step(Error::AttentionRange);
    rig.script.allow(None);
    let [running, waiting] = clients.map(Reply::read);
    running.refuses(500, "f16");
    assert_eq!(waiting.status, 200);

    rig.script.fail_next_step(Error::NonFiniteLogits);
    rig.post(COMPLETE, request(1, 1, false)).refuses(500, "NaN");
    assert_eq!(rig.post(COMPLETE, request(1, 1, false)).status, 200);
}
