//! The flags that replace a model's chat template.

use std::path::PathBuf;

use anyhow::{Result, bail};
use gruffle::ChatTemplate;

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(clap::Args)]
pub struct TemplateFlags {
    /// A file with a Jinja template that replaces the model's
    #[arg(long, value_name = "FILE", overrides_with = "chat_template")]
    chat_template_file: Option<PathBuf>,
    /// The text of such a template, or chatml
    #[arg(long, value_name = "JINJA", value_parser = parse_source)]
    chat_template: Option<String>,
}

impl TemplateFlags {
    pub fn compile(&self) -> Result<Option<ChatTemplate>> {
        let from_file = self.chat_template_file.as_ref().map(ChatTemplate::open);
        Ok(from_file.or_else(|| self.chat_template.as_deref().map(ChatTemplate::new)).transpose()?)
    }
}

fn parse_source(text: &str) -> Result<String> {
    match text {
        "chatml" => Ok(CHATML.into()),
        _ if text.contains("{{") || text.contains("{%") => Ok(text.into()),
        _ => bail!("no built-in template but chatml is supported: leave the flag out for the model's own"),
    }
}
