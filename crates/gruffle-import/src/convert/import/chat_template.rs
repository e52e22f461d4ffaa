//! A folder's chat templates.

use std::collections::BTreeSet;
use std::path::Path;

use gruffle_gguf::Metadata;
use serde::Deserialize;

use super::json::{Json, read_text};
use crate::convert::error::Result;

const KEY: &str = "tokenizer.chat_template";
/// transformers saves each named template, such as `tool_use`, as a file in this folder.
pub const TEMPLATE_FOLDER: &str = "additional_chat_templates";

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

/// Imports the chat templates. As in transformers, a template in a file of its own wins over `tokenizer_config.json`.
pub(super) fn import(folder: &Path, settings: &Json, metadata: &mut Metadata) -> Result<()> {
    let templates = match read_text(&folder.join("chat_template.jinja"))? {
        Some(template) => Some(Templates::One(template)),
        None => {
            settings.get("chat_template")?.or(Json::read(folder, "chat_template.json")?.get("chat_template")?)
        }
    };
    let mut named = match templates {
        None => vec![],
        Some(Templates::One(template)) => vec![Named { name: "default".into(), template }],
        Some(Templates::Several(named)) => named,
    };
    for further in further_templates(folder)? {
        named.retain(|known| known.name != further.name);
        named.push(further);
    }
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

fn further_templates(folder: &Path) -> Result<Vec<Named>> {
    let entries = folder.join(TEMPLATE_FOLDER).read_dir().into_iter().flatten().flatten();
    let mut named = Vec::new();
    for path in BTreeSet::from_iter(entries.map(|entry| entry.path())) {
        if let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja"))
            && let Some(template) = read_text(&path)?
        {
            named.push(Named { name: name.into(), template });
        }
    }
    Ok(named)
}
