//! The server over real connections, with a puppet in place of the device.

mod fields;
mod limits;
mod prompts;
mod puppet;
mod round_trip;
mod tools;
mod traffic;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use gruffle::{Options, Tokenizer};
use serde_json::{Value as Json, json};

use crate::Settings;
use puppet::{Markers, Strings};

const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
const CHAT: &str = "/v1/chat/completions";
const CONTEXT: usize = 2000;

struct Rig {
    address: SocketAddr,
    strings: Arc<Strings>,
    tokenizer: Arc<Tokenizer>,
    server: JoinHandle<io::Result<()>>,
}

struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Rig {
    fn new(template: &str, markers: Markers, settings: Settings) -> Self {
        Self::with_context(template, markers, settings, CONTEXT)
    }

    /// With one slot, and steps of 100 tokens.
    fn with_context(template: &str, markers: Markers, settings: Settings, context: usize) -> Self {
        let options = Options::default().context(context).step_tokens(100);
        let (engine, strings) = puppet::engine(template, markers, options);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, tokenizer) = (listener.local_addr().unwrap(), Arc::clone(engine.tokenizer()));
        Self {
            address,
            strings,
            tokenizer,
            server: thread::spawn(|| crate::serve(engine, listener, settings)),
        }
    }

    fn plain() -> Self {
        Self::new(TEMPLATE, Markers::Control, Settings { queue: 2, ..Settings::default() })
    }

    /// Makes the model want to say this next, and then to end.
    fn will_say(&self, text: &str) -> &Self {
        let options = gruffle::EncodeOptions::default().add_special(false);
        self.strings.script([self.tokenizer.encode_with(text, options).unwrap(), vec![2]].concat());
        self
    }

    /// In HTTP/1.0, whose bodies come in one piece.
    fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        let request = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn start(&self, path: &str, body: &Json) -> TcpStream {
        self.send(&format!("POST {path}"), "", &body.to_string())
    }

    fn post(&self, path: &str, body: Json) -> Reply {
        Reply::read(self.start(path, &body))
    }

    fn metric(&self, name: &str) -> u64 {
        let text = Reply::read(self.send("GET /metrics", "", "")).body;
        text.lines().find_map(|line| line.strip_prefix(&format!("gruffle_{name} "))).unwrap().parse().unwrap()
    }
}

impl Reply {
    fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    #[track_caller]
    fn json(&self) -> Json {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    fn events(&self) -> Vec<Json> {
        self.body.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }

    #[track_caller]
    fn refuses(&self, status: u16, cause: &str) {
        let error: Json = serde_json::from_str(&self.body).unwrap();
        let message = error["error"]["message"].as_str().unwrap_or(&self.body);
        assert!(self.status == status && message.contains(cause), "{} {message}", self.status);
    }
}

/// A request with one message from the user, and these fields.
fn chat(mut fields: Json) -> Json {
    fields.as_object_mut().unwrap().entry("messages").or_insert(json!([{ "role": "user", "content": "Hi" }]));
    fields
}
