//! The flags and variables that say who may use the server.
//!
//! A setup that was written for llama-server must not end up more open here. So each of its variables that
//! closes something is either followed or stops the start.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use gruffle_server::Settings;

use crate::common::input::read_text;

#[derive(clap::Args)]
pub struct AccessFlags {
    /// Demand one of these keys [default: those in GRUFFLE_API_KEY or LLAMA_API_KEY, or none]
    #[arg(long, value_name = "KEY,..", value_delimiter = ',')]
    api_key: Vec<String>,
    /// Demand one of the keys in this file, which has one on each line [default: LLAMA_ARG_API_KEY_FILE]
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let pages from these origins call the server; * is all
    #[arg(long, value_name = "ORIGIN,..", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// On loopback and without a key, answer to these names as well as to localhost
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Serve no chat page
    #[arg(long, alias = "no-ui")]
    no_webui: bool,
    /// Serve no /metrics
    #[arg(long)]
    no_metrics: bool,
    /// Keep no prompt in the cache for later requests
    #[arg(long)]
    no_cache_prompt: bool,
}

impl AccessFlags {
    /// The server's settings, with only those about access filled in.
    pub fn settings(&self) -> Result<Settings> {
        Ok(Settings {
            api_keys: self.api_keys()?,
            origins: self.allow_origin.clone(),
            hosts: self.allow_host.clone(),
            hides_page: self.no_webui || is_turned_off("UI") || is_turned_off("WEBUI"),
            hides_metrics: self.no_metrics || is_turned_off("ENDPOINT_METRICS"),
            ..Settings::default()
        })
    }

    pub fn caches_prompts(&self) -> bool {
        !self.no_cache_prompt && !is_turned_off("CACHE_PROMPT")
    }

    /// Takes the keys of the flags, or else those of the variables. A source without a key is an error.
    fn api_keys(&self) -> Result<Vec<String>> {
        let mut keys = self.api_key.clone();
        let mut file = self.api_key_file.clone();
        let mut source = "--api-key";
        if keys.is_empty() && file.is_none() {
            file = env::var_os("LLAMA_ARG_API_KEY_FILE").map(PathBuf::from);
            let names = ["GRUFFLE_API_KEY", "LLAMA_API_KEY"];
            if let Some((name, list)) = names.into_iter().find_map(|name| Some((name, variable(name)?))) {
                keys = list.split(',').map(String::from).collect();
                source = name;
            }
        }
        check_keys(&keys, source)?;
        if let Some(path) = file {
            let text = read_text(&path)?;
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
            let listed: Vec<_> = lines.map(String::from).collect();
            ensure!(!listed.is_empty(), "{} holds no API key", path.display());
            check_keys(&listed, &path.to_string_lossy())?;
            keys.extend(listed);
        }
        Ok(keys)
    }
}

fn check_keys(keys: &[String], source: &str) -> Result<()> {
    let is_usable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        keys.iter().all(is_usable),
        "an API key must be printable ASCII, without spaces, and not empty: see {source}"
    );
    Ok(())
}

/// Fails if one of llama-server's variables asks for a protection that this server lacks.
pub fn refuse_unmet_variables(has_host_flag: bool) -> Result<()> {
    for (name, feature) in [
        ("LLAMA_ARG_SSL_KEY_FILE", "TLS"),
        ("LLAMA_ARG_SSL_CERT_FILE", "TLS"),
        ("LLAMA_ARG_API_PREFIX", "routes under a prefix"),
    ] {
        ensure!(
            variable(name).is_none_or(|value| value.is_empty()),
            "{name} asks for {feature}, which is not supported: unset it, and use a proxy"
        );
    }
    // Every user of the machine can reach a port on loopback, while a socket has a file's permissions.
    ensure!(
        has_host_flag || variable("LLAMA_ARG_HOST").is_none_or(|host| !host.ends_with(".sock")),
        "LLAMA_ARG_HOST asks for a Unix socket, which is not supported: unset it, or give --host"
    );
    Ok(())
}

/// Whether one of llama-server's switches is off, as by `LLAMA_ARG_UI=0` or `LLAMA_ARG_NO_UI=1`.
fn is_turned_off(switch: &str) -> bool {
    let is_off = |value: String| ["0", "false", "off", "disabled"].contains(&value.to_lowercase().as_str());
    variable(&format!("LLAMA_ARG_{switch}")).is_some_and(is_off)
        || variable(&format!("LLAMA_ARG_NO_{switch}")).is_some_and(|value| !is_off(value))
}

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}
