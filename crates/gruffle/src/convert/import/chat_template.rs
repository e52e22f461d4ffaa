//! A folder's chat templates.

use std::path::Path;

use gruffle_gguf::Metadata;
use serde::Deserialize;

use super::json::{Json, read_text};
use crate::convert::error::Result;

const KEY: &str = "tokenizer.chat_template";

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a template, or a list of named ones")]
enum Templates {
    One(String),
    Several(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

/// As in transformers, a file of its own wins over the tokenizer's settings.
pub(super) fn import(folder: &Path, settings: &Json, metadata: &mut Metadata) -> Result<()> {
    let templates = match read_text(&folder.join("chat_template.jinja"))? {
        Some(template) => Some(Templates::One(template)),
        None => {
            settings.get("chat_template")?.or(Json::read(folder, "chat_template.json")?.get("chat_template")?)
        }
    };
    let named = match templates {
        None => vec![],
        Some(Templates::One(template)) => vec![Named { name: "default".into(), template }],
        Some(Templates::Several(named)) => named,
    };
    let mut others = Vec::new();
    for Named { name, template } in named {
        if name == "default" {
            metadata.insert(KEY, template);
        } else {
            metadata.insert(format!("{KEY}.{name}"), template);
            others.push(name);
        }
    }
    if !others.is_empty() {
        metadata.insert("tokenizer.chat_templates", others);
    }
    Ok(())
}
