//! The kinds of tool that a response may offer, as the plain functions that a template knows.

use std::collections::{HashMap, HashSet};

use gruffle::{Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::custom::CustomTool;
use crate::api::chat::Function;
use crate::api::{history, openai};
use crate::error::{ApiError, Result};
use crate::log;

/// The name under which the model sees the tool with which a client finds more tools.
pub const SEARCH: &str = "tool_search";
/// Each tool of a namespace gets copies of its name.
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Function,
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub namespace: Option<String>,
    pub name: String,
}

struct Entry {
    address: Address,
    kind: Kind,
    /// The tool as the model knows it.
    tool: Tool,
}

#[derive(Deserialize)]
struct Namespace {
    name: String,
    description: Option<String>,
    tools: Vec<Json>,
}

#[derive(Default)]
pub struct Toolbox {
    entries: Vec<Entry>,
    /// Where the first entry with each address is.
    places: HashMap<Address, usize>,
    hosted: Vec<String>,
}

impl Toolbox {
    /// Takes the request's tools, and those that the conversation's items have added.
    pub fn new<'a>(given: &[Json], items: impl Iterator<Item = &'a Json>) -> Result<Self> {
        let mut toolbox = Self::default();
        for (index, tool) in given.iter().enumerate() {
            toolbox.add(tool, None).map_err(|error| ApiError::invalid(format!("tools[{index}]: {error}")))?;
        }
        let own = toolbox.entries.len();
        let adds_tools =
            |item: &&Json| item["type"] == "tool_search_output" || item["type"] == "additional_tools";
        for tool in items.filter(adds_tools).filter_map(|item| item["tools"].as_array()).flatten() {
            toolbox
                .add(tool, None)
                .map_err(|error| ApiError::invalid(format!("a tool in the input: {error}")))?;
        }
        // Two searches may find the same tool.
        for (index, entry) in std::mem::take(&mut toolbox.entries).into_iter().enumerate() {
            if index < own || !toolbox.places.contains_key(&entry.address) {
                toolbox.places.entry(entry.address.clone()).or_insert(toolbox.entries.len());
                toolbox.entries.push(entry);
            }
        }
        toolbox.tell_namesakes_apart();
        log::hosted_tools(&toolbox.hosted);
        Ok(toolbox)
    }

    fn add(&mut self, given: &Json, namespace: Option<&str>) -> serde_json::Result<()> {
        let (kind, tool): (_, Tool) = match given["type"].as_str() {
            Some("function") => (Kind::Function, Function::deserialize(given)?.into()),
            Some("custom") => (Kind::Custom, CustomTool::deserialize(given)?.into()),
            Some(SEARCH) if given["execution"] == "client" => {
                let description = given["description"].as_str().unwrap_or_default();
                (Kind::Search, Tool::new(SEARCH, description, given["parameters"].clone()))
            }
            Some("namespace") if namespace.is_none() => {
                return self.add_namespace(Namespace::deserialize(given)?);
            }
            Some(hosted) => {
                self.hosted.push(hosted.into());
                return Ok(());
            }
            None => return Err(serde::de::Error::missing_field("type")),
        };
        let address = Address { namespace: namespace.map(String::from), name: tool.name.clone() };
        self.entries.push(Entry { address, kind, tool });
        Ok(())
    }

    /// Templates have no place for a namespace, so its tools name it, and the first describes it.
    fn add_namespace(
        &mut self,
        Namespace { name, mut description, tools }: Namespace,
    ) -> serde_json::Result<()> {
        if name.len() > MAX_NAMESPACE_BYTES {
            return Err(serde::de::Error::custom(format!(
                "a namespace's name may have at most {MAX_NAMESPACE_BYTES} bytes"
            )));
        }
        let first = self.entries.len();
        tools.iter().try_for_each(|tool| self.add(tool, Some(&name)))?;
        for Entry { tool, .. } in &mut self.entries[first..] {
            let about = format!("This tool belongs to {name}. {}", description.take().unwrap_or_default());
            history::append(&mut tool.description, about.trim_end());
        }
        Ok(())
    }

    /// A tool keeps its own name, by which the client's instructions know it, unless another has that too.
    fn tell_namesakes_apart(&mut self) {
        let mut counts = HashMap::<String, usize>::new();
        for entry in &self.entries {
            *counts.entry(entry.address.name.clone()).or_default() += 1;
        }
        for Entry { address, tool, .. } in &mut self.entries {
            if counts[&address.name] > 1 {
                tool.name = address.joined("__");
            }
        }
    }

    pub fn tools(&self) -> impl Iterator<Item = Tool> {
        self.entries.iter().map(|entry| entry.tool.clone())
    }

    /// The name by which the model knows a tool, which need no longer be on offer.
    pub fn name_for_model(&self, address: Address) -> String {
        self.places.get(&address).map_or(address.name, |&place| self.entries[place].tool.name.clone())
    }

    /// The tool that the model means by a name. It may have put the namespace before it, or have made it up.
    pub fn called(&self, name: &str) -> (Kind, Address) {
        let is_joined =
            |entry: &&Entry| ["__", ".", ""].iter().any(|joint| entry.address.joined(joint) == name);
        let exact = self.entries.iter().find(|entry| entry.tool.name == name);
        match exact.or_else(|| self.entries.iter().find(is_joined)) {
            Some(entry) => (entry.kind, entry.address.clone()),
            None => (Kind::Function, Address { namespace: None, name: name.into() }),
        }
    }

    pub fn choice(&self, given: Option<&Json>) -> Result<ToolChoice> {
        let Some(mut choice) = given.cloned() else { return Ok(ToolChoice::Auto) };
        if let Some(allowed) = choice.get_mut("tools").and_then(Json::as_array_mut) {
            let mut seen = HashSet::new();
            allowed.retain(|tool| {
                seen.insert(["type", "namespace", "name", "function"].map(|key| tool[key].to_string()))
            });
            *allowed = allowed.iter().flat_map(|tool| self.chosen(tool)).collect();
        } else if choice.is_object() && choice["type"] != "allowed_tools" {
            choice = match &self.chosen(&choice)[..] {
                [] => {
                    return Err(ApiError::invalid(
                        "tool_choice must name one of the client's own tools: hosted tools are not supported",
                    ));
                }
                [tool] => tool.clone(),
                tools => json!({ "type": "allowed_tools", "mode": "required", "tools": tools }),
            };
        }
        openai::tool_choice(Some(&choice))
    }

    /// The functions that a tool choice means by one of its entries. A hosted tool means none.
    fn chosen(&self, given: &Json) -> Vec<Json> {
        let name = given["name"].as_str().or(given["function"]["name"].as_str());
        let names = match (given["type"].as_str(), name) {
            (Some("namespace"), Some(_)) => {
                let members = self.entries.iter().filter(|entry| entry.address.namespace.as_deref() == name);
                members.map(|entry| entry.tool.name.clone()).collect()
            }
            (Some("function" | "custom") | None, Some(name)) => {
                let namespace = given["namespace"].as_str().map(String::from);
                vec![self.name_for_model(Address { namespace, name: name.into() })]
            }
            _ => Vec::new(),
        };
        names.into_iter().map(|name| json!({ "name": name })).collect()
    }
}

impl Address {
    fn joined(&self, joint: &str) -> String {
        match &self.namespace {
            Some(namespace) if joint.is_empty() || namespace.ends_with(joint) => {
                format!("{namespace}{}", self.name)
            }
            Some(namespace) => format!("{namespace}{joint}{}", self.name),
            None => self.name.clone(),
        }
    }
}
