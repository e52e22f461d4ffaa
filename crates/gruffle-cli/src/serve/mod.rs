//! `gruffle serve`: the HTTP server.

mod access;

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gruffle::{ChatTemplate, Engine, Model};
use gruffle_server::{SamplingDefaults, Settings};
use tracing::{info, warn};

use crate::common::engine::EngineFlags;
use crate::common::sampling::SamplingFlags;
use crate::common::source::SourceFlags;
use access::AccessFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 lets other machines in [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<String>,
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
    #[command(flatten)]
    access: AccessFlags,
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
    args.sampling.check()?;
    access::refuse_unmet_variables(args.host.is_some())?;
    let access = args.access.settings()?;
    let host = args.host.as_deref().unwrap_or("127.0.0.1");
    let template = args.chat_template_file.as_ref().map(ChatTemplate::open).transpose()?;
    let listener = TcpListener::bind((host, args.port))
        .with_context(|| format!("cannot listen on {host}, port {}", args.port))?;
    if !listener.local_addr()?.ip().is_loopback() && access.api_keys.is_empty() {
        warn!("anyone who can reach {host} can use this server: see --api-key");
    }

    let model = Model::open(args.source.path()?)?;
    let mut options = args.engine.options().serving().prefix_reuse(args.access.caches_prompts());
    if let Some(template) = template {
        options = options.chat_template(template);
    }
    if let Some(sequences) = args.sequences {
        options = options.sequences(sequences.get());
    }
    if let Some(tokens) = args.cache_tokens {
        options = options.cache_tokens(tokens);
    }
    let engine = Engine::new(&model, options)?;
    if let Err(error) = engine.chat_template() {
        warn!("{error}, so chats will be refused: give one with --chat-template-file");
    }
    let gruffle::Occupancy { sequences, pages, .. } = engine.occupancy();
    info!(
        "{sequences} sequences run at once, and share a cache of {} tokens",
        pages * gruffle_core::PAGE_TOKENS
    );
    let settings = Settings {
        model: args.alias.unwrap_or_else(|| args.source.name()),
        sampling: SamplingDefaults::new(|built_in| args.sampling.apply(model.sampling_or(built_in))),
        max_tokens: Some(args.sampling.max_tokens).filter(|&count| count < usize::MAX),
        queue: args.queue.into(),
        ..access
    };
    drop(model);
    Ok(gruffle_server::serve(engine, listener, settings)?)
}
