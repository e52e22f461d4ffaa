//! Compiles the schemas of one reply, each as far as it can be enforced.

use std::collections::BTreeSet;
use std::iter;
use std::ops::Range;

use serde_json::{Value as Json, json};
use tracing::debug;

use super::keyword::Keyword;
use super::limits::{check_schema, check_size};
use super::normalize::normalize;
use super::subschemas::subschemas;
use crate::error::{Error, Result};

/// A search for one keyword compiles about ten grammars, and a request may cause no more than these.
const MAX_TRIALS: usize = 128;
/// The keywords that give a value its shape, and so are the last to be blamed.
const SHAPE: &[&str] = &["type", "properties", "required", "items", "prefixItems", "anyOf", "$ref"];

/// A schema that a part of a reply must fit.
pub struct Demand<'a> {
    /// The tool whose arguments it describes, or None for the answer.
    pub tool: Option<&'a str>,
    pub schema: Json,
    /// Whether a keyword that cannot be enforced is an error.
    pub is_strict: bool,
}

/// `compile` makes a grammar of some of the demands, each as its index and its normalized schema.
pub fn compile_all<T>(demands: &[Demand], compile: impl Fn(&[(usize, &Json)]) -> Result<T>) -> Result<T> {
    let mut schemas = demands.iter().map(Demand::normalize).collect::<Result<Vec<_>>>()?;
    let compile_whole = |schemas: &[Json]| compile(&Vec::from_iter(schemas.iter().enumerate()));
    match compile_whole(&schemas) {
        Err(Error::Invalid(_)) => {}
        outcome => return outcome,
    }
    let mut trials = MAX_TRIALS;
    // Halving finds the few schemas at fault without compiling each of a few hundred.
    let mut failing = Vec::from_iter(iter::once(0..demands.len()));
    while let Some(Range { start, end }) = failing.pop() {
        if end - start == 1 {
            let compiles = |schema: &Json| compile(&[(start, schema)]).is_ok();
            schemas[start] = demands[start].relax(&schemas[start], &mut trials, compiles)?;
        } else if end > start {
            let fails = |half: &Range<usize>| {
                compile(&Vec::from_iter(half.clone().map(|it| (it, &schemas[it])))).is_err()
            };
            let middle = start.midpoint(end);
            failing.extend([middle..end, start..middle].into_iter().filter(fails));
        }
    }
    // Schemas that compile one by one can be too much together. The largest of the lenient tools then go free.
    let is_lenient_tool = |&index: &usize| demands[index].tool.is_some() && !demands[index].is_strict;
    let mut held = Vec::from_iter((0..demands.len()).filter(is_lenient_tool));
    held.sort_by_cached_key(|&index| schemas[index].to_string().len());
    loop {
        match compile_whole(&schemas) {
            Err(Error::Invalid(_)) if !held.is_empty() => {}
            outcome => return outcome,
        }
        for index in held.split_off(held.len() * 2 / 3) {
            debug!("the grammar is too large, so a tool's arguments may be any object");
            schemas[index] = json!({ "type": "object" });
        }
    }
}

impl Demand<'_> {
    /// Checks the limits that make a schema safe to take from a client.
    pub fn check_limits(&self) -> Result<()> {
        check_schema(&self.schema).map_err(|fault| self.error(&fault))
    }

    fn normalize(&self) -> Result<Json> {
        let (schema, passed_over) = normalize(&self.schema, self.is_strict);
        for keyword in &passed_over {
            // A tool from elsewhere must not fail a whole chat, but the answer's schema is the client's own.
            if self.tool.is_none() && ["type", "$ref"].contains(&keyword.name.as_str()) {
                return Err(self.error(&format!("has an invalid {}", keyword.show(&self.schema))));
            }
            self.allow_passing_over(keyword)?;
        }
        if self.tool.is_none() {
            check_size(&schema.to_string())?;
        }
        log(&passed_over);
        Ok(schema)
    }

    /// Takes out the keywords that keep a schema from compiling, each found by bisection.
    fn relax(&self, schema: &Json, trials: &mut usize, compiles: impl Fn(&Json) -> bool) -> Result<Json> {
        let mut keywords = keywords(schema);
        let mut culprits = Vec::new();
        // The schema compiles with this many of the keywords.
        let mut good = 0;
        while good < keywords.len() && !compiles(&without(schema, &culprits)) {
            let mut bad = keywords.len();
            while bad - good > 1 && *trials > 0 {
                *trials -= 1;
                let middle = good.midpoint(bad);
                let fits = compiles(&without(schema, culprits.iter().chain(&keywords[middle..])));
                *(if fits { &mut good } else { &mut bad }) = middle;
            }
            if *trials == 0 && self.is_strict {
                return Err(self.error("cannot be enforced"));
            }
            self.allow_passing_over(&keywords[good])?;
            let end = if *trials == 0 { keywords.len() } else { bad };
            culprits.extend(keywords.drain(good..end));
            *trials = trials.saturating_sub(1);
        }
        log(&culprits);
        Ok(without(schema, &culprits))
    }

    fn allow_passing_over(&self, keyword: &Keyword) -> Result<()> {
        match self.is_strict {
            true => Err(self.error(&format!("has {}, which cannot be enforced", keyword.show(&self.schema)))),
            false => Ok(()),
        }
    }

    fn error(&self, fault: &str) -> Error {
        Error::Invalid(match self.tool {
            Some(name) if self.is_strict => format!("the schema of the strict tool {name:?} {fault}"),
            Some(name) => format!("the schema of the tool {name:?} {fault}"),
            None => format!("the schema {fault}"),
        })
    }
}

/// The log has no text of a request, so it gets only the keywords' names.
fn log(passed_over: &[Keyword]) {
    let names = BTreeSet::from_iter(passed_over.iter().map(|keyword| keyword.name.as_str()));
    if !names.is_empty() {
        debug!("a schema is enforced without {}", Vec::from_iter(names).join(", "));
    }
}

/// The keywords of a normalized schema, from the most basic on.
fn keywords(schema: &Json) -> Vec<Keyword> {
    let mut keywords = Vec::new();
    for (place, inner) in subschemas(schema) {
        let names = inner.as_object().into_iter().flat_map(|it| it.keys()).filter(|name| *name != "$defs");
        keywords.extend(names.map(|name| Keyword { place: place.clone(), name: name.clone() }));
    }
    keywords.sort_by_key(|keyword| !SHAPE.contains(&keyword.name.as_str()));
    keywords
}

/// The schema without these keywords, which allows all that it did.
fn without<'a>(schema: &Json, keywords: impl IntoIterator<Item = &'a Keyword>) -> Json {
    let mut schema = schema.clone();
    for Keyword { place, name } in keywords {
        let Some(Json::Object(own)) = schema.pointer_mut(place) else { continue };
        own.shift_remove(name);
        // These speak of whatever the keyword left over.
        match name.as_str() {
            "properties" | "patternProperties" => own.shift_remove("additionalProperties"),
            "prefixItems" => own.shift_remove("items"),
            _ => None,
        };
    }
    schema
}
