//! `gruffle serve`: the HTTP server.

use std::env;
use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gruffle::{ChatTemplate, Engine, Model, Options};
use gruffle_server::Settings;
use tracing::{info, warn};

use crate::common::engine::EngineFlags;
use crate::common::sampling::SamplingFlags;
use crate::common::source::SourceFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// Sequences that run at once, each with the whole context of -c [default: 64 on a GPU, 8 on the CPU]
    #[arg(long, alias = "parallel", value_name = "N")]
    sequences: Option<NonZeroUsize>,
    /// Tokens in the KV cache that they share [default: 65536 on a GPU, 16384 on the CPU, and at least -c]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// Sequences that may wait; a request beyond them gets 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    queue: u16,
    /// Demand one of these keys [default: those in GRUFFLE_API_KEY, or none]
    #[arg(long, value_name = "KEY,..", value_delimiter = ',')]
    api_key: Vec<String>,
    /// Let pages from these origins call the server; * is all
    #[arg(long, value_name = "ORIGIN,..", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// On loopback and without a key, answer to these names as well as to localhost
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The model's name for clients [default: the file's or the repository's]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// A Jinja template that replaces the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: Args) -> Result<()> {
    // Whatever can be wrong without the model is found before it is downloaded or loaded.
    let settings = args.settings()?;
    let template = args.chat_template_file.as_ref().map(ChatTemplate::open).transpose()?;
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .with_context(|| format!("cannot listen on {}, port {}", args.host, args.port))?;
    if !listener.local_addr()?.ip().is_loopback() && settings.api_keys.is_empty() {
        warn!("anyone who can reach {} can use this server: see --api-key", args.host);
    }

    let model = Model::open(args.source.path()?)?;
    let mut options = template.into_iter().fold(args.engine.options().serving(), Options::chat_template);
    options = args.sequences.map(NonZeroUsize::get).into_iter().fold(options, Options::sequences);
    let engine = Engine::new(&model, args.cache_tokens.into_iter().fold(options, Options::cache_tokens))?;
    if let Err(error) = engine.chat_template() {
        warn!("{error}, so chats will be refused: give one with --chat-template-file");
    }
    let gruffle::Occupancy { sequences, pages, .. } = engine.occupancy();
    info!(
        "{sequences} sequences run at once, and share a cache of {} tokens",
        pages * gruffle_core::PAGE_TOKENS
    );
    Ok(gruffle_server::serve(engine, listener, settings)?)
}

impl Args {
    fn settings(&self) -> Result<Settings> {
        let api_keys = match env::var_os("GRUFFLE_API_KEY").filter(|_| self.api_key.is_empty()) {
            Some(keys) => keys.to_string_lossy().split(',').map(String::from).collect(),
            None => self.api_key.clone(),
        };
        let is_usable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            api_keys.iter().all(is_usable),
            "an API key must be printable ASCII, without spaces, and not empty"
        );
        Ok(Settings {
            model: self.alias.clone().unwrap_or_else(|| self.source.name()),
            sampling: self.sampling.settings()?,
            max_tokens: Some(self.sampling.max_tokens).filter(|&count| count < usize::MAX),
            queue: self.queue.into(),
            api_keys,
            origins: self.allow_origin.clone(),
            hosts: self.allow_host.clone(),
        })
    }
}
