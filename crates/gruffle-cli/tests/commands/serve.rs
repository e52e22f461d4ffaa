//! The server's flags and variables.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use assert_cmd::assert::OutputAssertExt;

use crate::{Folder, text};

pub struct Server {
    process: Child,
    address: String,
}

impl Server {
    pub fn start(folder: &Folder, flags: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = folder.command(&format!("serve -m m.gguf --device cpu --port 0 -c 64 {flags}"));
        let mut process = command.envs(variables.iter().copied()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.as_mut().unwrap()).lines();
        let address =
            log.find_map(|line| Some(line.unwrap().strip_prefix("listening on http://")?.to_owned()));
        Self { process, address: address.unwrap() }
    }

    pub fn get(&self, path: &str, key: &str) -> String {
        self.get_with(path, &format!("X-Api-Key: {key}"))
    }

    fn get_with(&self, path: &str, header: &str) -> String {
        self.ask(&format!("GET {path} HTTP/1.0\r\n{header}\r\n\r\n"))
    }

    pub fn post(&self, path: &str, body: &str) -> String {
        self.ask(&format!("POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    fn ask(&self, request: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    fn status(&self, path: &str, key: &str) -> u16 {
        self.get(path, key)[9..12].parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn llama_servers_variables_close_the_server() {
    let folder = Folder::new();
    folder.write("keys", "\u{FEFF}# staff\r\nthird\r\n\r\n");
    let variables = [
        ("LLAMA_API_KEY", "first,second"),
        ("LLAMA_ARG_API_KEY_FILE", "keys"),
        ("LLAMA_ARG_NO_WEBUI", "1"),
        ("LLAMA_ARG_ENDPOINT_SLOTS", "0"),
        ("LLAMA_ARG_ENDPOINT_METRICS", "false"),
    ];
    let statuses =
        |server: &Server| ["wrong", "second", "third", "flag"].map(|key| server.status("/props", key));
    let server = Server::start(&folder, "", &variables);
    assert_eq!(statuses(&server), [401, 200, 200, 401]);
    assert_eq!(["/", "/metrics", "/slots"].map(|path| server.status(path, "first")), [404; 3]);
    assert_eq!(statuses(&Server::start(&folder, "--api-key flag", &variables)), [401, 401, 401, 200]);
}

#[test]
fn each_file_of_keys_counts_however_it_was_saved() {
    let folder = Folder::new();
    folder.write("a", "# keys\rfirst\rsec#ond\t# Ann's\r");
    folder.write("b", "third");
    let server = Server::start(&folder, "--api-key-file a --api-key-file b", &[]);
    let statuses = ["first", "sec#ond", "third", "sec", "Ann's"].map(|key| server.status("/props", key));
    assert_eq!(statuses, [200, 200, 200, 401, 401]);
    folder.write("b", "first\r\n\r\nsecond Ann\r\n");
    folder.refuses("serve -m m.gguf --port 0 --api-key-file b", 1, "see line 3 of b");
}

#[test]
fn a_command_line_of_llama_servers_defaults_starts_the_server() {
    let flags = "-t -1 -np -1 -n -1 -b 2048 -ub 512 -ngl auto -sm layer -mg 0 -ts 0 -fit on -fitt 1024 -fitc 4096 \
        --keep 0 -fa auto --rope-freq-base 0 --yarn-orig-ctx 0 --yarn-ext-factor -1.00 --yarn-attn-factor -1.00 \
        --samplers penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature -s -1 --top-nsigma -1.00 \
        --xtc-probability 0.00 --typical 1.00 --dry-multiplier 0 --dry-penalty-last-n -1 --mirostat 0 \
        --dynatemp-range 0.00 --adaptive-target -1.00 --spec-type none --sleep-idle-seconds -1 --timeout 3600 \
        --cache-ram 8192 --threads-http -1 -lv 3 --op-offload --webui --slots --jinja --no-mmproj --top_k 40";
    assert_eq!(Server::start(&Folder::new(), flags, &[]).status("/", ""), 200);
}

#[test]
fn variables_set_what_the_flags_leave_out() {
    let variables =
        [("LLAMA_ARG_CTX_SIZE", "32"), ("LLAMA_ARG_TOP_K", "7"), ("LLAMA_ARG_ALIAS", "first,second")];
    let props = Server::start(&Folder::new(), "", &variables).get("/props", "");
    for part in [r#""n_ctx":64"#, r#""top_k":7"#, r#""model_alias":"first""#] {
        assert!(props.contains(part), "{props}");
    }
}

#[test]
fn the_origin_localhost_lets_in_only_this_machines_pages() {
    let server =
        Server::start(&Folder::new(), "", &[("LLAMA_ARG_CORS_ORIGINS", "https://a.example, localhost")]);
    for (origin, status) in [("localhost:3000", "200"), ("[::1]", "200"), ("localhost.example", "403")] {
        assert_eq!(
            &server.get_with("/props", &format!("Origin: http://{origin}"))[9..12],
            status,
            "{origin}"
        );
    }
}

#[test]
fn a_protection_that_cannot_be_given_stops_the_start() {
    let folder = Folder::new();
    folder.write("keys", "# none yet\n");
    for (name, value, code, cause) in [
        ("LLAMA_API_KEY", "", 1, "not empty: see LLAMA_API_KEY"),
        ("LLAMA_ARG_API_KEY", "", 1, "not empty: see LLAMA_ARG_API_KEY"),
        ("GRUFFLE_API_KEY", ",", 1, "not empty: see GRUFFLE_API_KEY"),
        ("LLAMA_ARG_API_KEY_FILE", "keys", 1, "keys holds no API key"),
        ("LLAMA_ARG_API_KEY_FILE", "lost", 1, "cannot read lost"),
        ("LLAMA_ARG_SSL_KEY_FILE", "key.pem", 2, "asks for TLS"),
        ("LLAMA_ARG_HOST", "llama.sock", 2, "asks for a Unix socket"),
    ] {
        let assert = folder.command("serve -m absent.gguf --port 0").env(name, value).assert().code(code);
        let log = text(assert.get_output().stderr.clone());
        assert!(log.contains(cause), "{log}");
    }
}

#[test]
fn the_defaults_come_from_the_flags_and_then_from_the_file() {
    let folder = Folder::new();
    folder.edit_model(|metadata| {
        metadata.insert("general.sampling.temp", 0.5_f32);
        metadata.insert("general.sampling.top_k", 20);
    });
    let props = Server::start(&folder, "--top-k 7", &[]).get("/props", "");
    assert!(props.contains(r#""temperature":0.5,"top_k":7,"top_p":0.95"#), "{props}");
}
