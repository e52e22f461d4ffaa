//! What is gathered while one schema is normalized.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ptr;

use serde_json::{Map, Value as Json};

use super::keyword::Keyword;
use super::pattern;
use super::subschemas::DEFINITIONS;

/// References and rules for keys can multiply the work, so each schema has fuel in proportion to its text. A unit
/// pays for about one subschema, key or choice.
const BASE_FUEL: usize = 4096;
const MAX_FUEL: usize = 200_000;

pub struct Context<'a> {
    pub root: &'a Json,
    pub passed_over: Vec<Keyword>,
    pub definitions: Map<String, Json>,
    pub undefined: VecDeque<Undefined<'a>>,
    /// The name of each subschema that is referred to, by its address.
    names: HashMap<*const Json, String>,
    named_keys: OnceCell<BTreeSet<&'a str>>,
    fuel: Cell<usize>,
}

/// A definition that is still to be written.
pub struct Undefined<'a> {
    pub name: String,
    pub schema: &'a Json,
    pub place: String,
}

impl<'a> Context<'a> {
    pub fn new(root: &'a Json) -> Self {
        Self {
            root,
            passed_over: Vec::new(),
            definitions: Map::new(),
            undefined: VecDeque::new(),
            names: HashMap::new(),
            named_keys: OnceCell::new(),
            fuel: Cell::new(MAX_FUEL.min(BASE_FUEL + root.to_string().len() / 2)),
        }
    }

    /// Takes fuel, and says whether there was enough.
    pub fn spend(&self, units: usize) -> bool {
        self.fuel.replace(self.fuel.get().saturating_sub(units)) >= units
    }

    pub fn pass_over(&mut self, place: &str, name: &str) {
        self.passed_over.push(Keyword { place: place.into(), name: name.into() });
    }

    /// A reference to a subschema, which is written once however often it is used.
    pub fn refer_to(&mut self, target: &'a Json, place: &str) -> Json {
        let name = self.names.entry(ptr::from_ref(target)).or_insert_with(|| {
            let last = place.rsplit('/').next().unwrap_or_default();
            let mut name = last.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
            while name.is_empty() || self.definitions.contains_key(&name) {
                name += &format!("_{}", self.definitions.len());
            }
            self.definitions.insert(name.clone(), Json::Null);
            self.undefined.push_back(Undefined { name: name.clone(), schema: target, place: place.into() });
            name
        });
        format!("{DEFINITIONS}{name}").into()
    }

    /// A keyword's pattern, as far as it can be enforced.
    pub fn pattern(&mut self, given: &str, place: &str, keyword: &str) -> String {
        let pattern = pattern::without_assertions(given);
        if pattern != given {
            self.pass_over(place, keyword);
        }
        pattern
    }

    /// Every key that is named anywhere, since an intersection can bring any two objects together.
    pub fn named_keys(&self) -> &BTreeSet<&'a str> {
        self.named_keys.get_or_init(|| {
            let mut keys = BTreeSet::new();
            let mut unread = vec![self.root];
            while let Some(value) = unread.pop() {
                keys.extend(
                    value["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str),
                );
                keys.extend(value["required"].as_array().into_iter().flatten().filter_map(Json::as_str));
                unread.extend(value.as_object().into_iter().flat_map(Map::values));
                unread.extend(value.as_array().into_iter().flatten());
            }
            keys
        })
    }
}
