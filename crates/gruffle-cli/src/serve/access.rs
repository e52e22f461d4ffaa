//! The flags and variables that say who may use the server.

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
    /// Let pages from these origins call the server; * is all, and localhost those on this machine
    #[arg(long, alias = "cors-origins", value_name = "ORIGIN,..", value_delimiter = ',')]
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
    /// Serve no /slots
    #[arg(long)]
    no_slots: bool,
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
            hides_page: self.no_webui,
            hides_metrics: self.no_metrics,
            hides_slots: self.no_slots,
            ..Settings::default()
        })
    }

    pub fn caches_prompts(&self) -> bool {
        !self.no_cache_prompt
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

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}
