//! What a JSON schema says once `$ref`, `allOf`, `anyOf` and `oneOf` are followed: its disjunctive normal form.
//!
//! A format that writes arguments one by one needs their names and types, wherever the schema keeps them.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::{Map, Value as Json, json};

/// The keywords that [`variants`] follows.
pub const COMBINATORS: &[&str] = &["$ref", "allOf", "anyOf", "oneOf"];
/// Every `type`. An integer is a number.
pub const KINDS: &[&str] = &["string", "number", "boolean", "null", "array", "object"];

/// References may form a circle, and unions within an intersection multiply.
const MAX_STEPS: usize = 4096;
/// Reading this many values of an `enum` counts as one step.
const CHOICES_PER_STEP: usize = 64;
/// Each variant of an object repeats the work on the properties that all share.
const MAX_OBJECT_VARIANTS: usize = 128;

/// One way to fit a schema: to fit the other keywords of all these subschemas.
#[derive(Clone, Default)]
pub struct Variant<'a>(Vec<&'a Map<String, Json>>);

/// A key that an object's schema names.
pub struct Property<'a> {
    pub key: &'a str,
    pub schema: Cow<'a, Json>,
    pub is_required: bool,
}

/// The ways to fit `schema`, whose references start from `root`. None if a reference leads nowhere, or if there
/// are too many.
pub fn variants<'a>(schema: &'a Json, root: &'a Json) -> Option<Vec<Variant<'a>>> {
    /// A variant must fit one schema of each of these slices.
    type Unions<'a> = Vec<&'a [Json]>;
    let mut unfinished: Vec<(Variant, Unions)> =
        vec![(Variant::default(), vec![std::slice::from_ref(schema)])];
    let mut finished = Vec::new();
    let mut steps = 0;
    while let Some((variant, mut unions)) = unfinished.pop() {
        let Some(union) = unions.pop() else {
            finished.push(variant);
            continue;
        };
        for choice in union.iter().rev().filter(|&choice| choice != false) {
            let mut variant = variant.clone();
            let mut unions = unions.clone();
            variant.0.extend(choice.as_object());
            let list = |keyword: &str| choice[keyword].as_array().map(Vec::as_slice);
            unions.extend(["anyOf", "oneOf"].into_iter().filter_map(list));
            unions.extend(list("allOf").unwrap_or_default().chunks(1).rev());
            if let Some(path) = choice["$ref"].as_str() {
                unions.push(std::slice::from_ref(resolve(path, root)?));
            }
            steps += 1 + unions.len() + list("enum").unwrap_or_default().len() / CHOICES_PER_STEP;
            if steps > MAX_STEPS {
                return None;
            }
            unfinished.push((variant, unions));
        }
    }
    Some(finished)
}

/// The [`variants`] of `schema` that are objects. It has none if they cannot be listed.
pub fn object_variants<'a>(schema: &'a Json, root: &'a Json) -> Vec<Variant<'a>> {
    let mut all = variants(schema, root).filter(|all| all.len() <= MAX_OBJECT_VARIANTS).unwrap_or_default();
    all.retain(|variant| variant.admits("object"));
    all
}

/// The subschema that a `$ref` leads to.
pub fn resolve<'a>(reference: &str, root: &'a Json) -> Option<&'a Json> {
    root.pointer(&percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
}

impl<'a> Variant<'a> {
    /// The schema's own keywords, with no combinator followed.
    pub fn of(keywords: &'a Map<String, Json>) -> Self {
        Self(vec![keywords])
    }

    /// The value of a keyword in each subschema that has it.
    pub fn values(&self, keyword: &str) -> impl Iterator<Item = &'a Json> {
        self.0.iter().filter_map(move |keywords| keywords.get(keyword))
    }

    /// Every keyword but the combinators.
    pub fn keywords(&self) -> impl Iterator<Item = &'a str> {
        let all = self.0.iter().flat_map(|keywords| keywords.keys().map(String::as_str));
        all.filter(|keyword| !COMBINATORS.contains(keyword))
    }

    /// Each subschema without its combinators.
    pub fn subschemas(&self) -> impl Iterator<Item = Map<String, Json>> {
        self.0.iter().map(|keywords| {
            let own = keywords.iter().filter(|(keyword, _)| !COMBINATORS.contains(&keyword.as_str()));
            own.map(|(keyword, value)| (keyword.clone(), value.clone())).collect()
        })
    }

    /// The values that `enum` and `const` leave, if there is either.
    pub fn choices(&self) -> Option<Vec<&'a Json>> {
        let lists = self.values("enum").filter_map(|list| Some(list.as_array()?.as_slice()));
        let mut lists = lists.chain(self.values("const").map(std::slice::from_ref));
        let mut choices = Vec::from_iter(lists.next()?);
        for list in lists {
            let allowed = HashSet::<&Json>::from_iter(list);
            choices.retain(|choice| allowed.contains(choice));
        }
        Some(choices)
    }

    /// Whether some value of this kind, which is one of [`KINDS`], may fit.
    pub fn admits(&self, kind: &str) -> bool {
        let is_kind = |name: &Json| name == kind || name == "integer" && kind == "number";
        let lists_kind =
            |names: &Json| names.as_array().map_or(is_kind(names), |all| all.iter().any(is_kind));
        self.values("type").all(lists_kind)
            && self.choices().is_none_or(|choices| choices.iter().any(|choice| kind_of(choice) == kind))
    }

    /// The keys that `properties` or `required` name. One may come several times.
    pub fn named_keys(&self) -> impl Iterator<Item = &'a str> {
        let described = self.values("properties").filter_map(Json::as_object).flat_map(Map::keys);
        described.map(String::as_str).chain(self.required_keys())
    }

    fn required_keys(&self) -> impl Iterator<Item = &'a str> {
        self.values("required").filter_map(Json::as_array).flatten().filter_map(Json::as_str)
    }

    /// Whether both list their values, and have none in common.
    fn lists_none_of(&self, other: &Self) -> bool {
        let (Some(own), Some(others)) = (self.choices(), other.choices()) else { return false };
        let others = HashSet::<&Json>::from_iter(others);
        !own.iter().any(|choice| others.contains(choice))
    }

    /// Whether it requires a key that the other forbids, or gives other values.
    fn has_key_unlike(&self, other: &Self, root: &Json) -> bool {
        let is_closed = other.values("additionalProperties").any(|it| it == false)
            && other.values("patternProperties").next().is_none();
        let schema_of = |object: &Self, key: &str| object.values("properties").find_map(|all| all.get(key));
        self.required_keys().any(|key| match [self, other].map(|object| schema_of(object, key)) {
            [_, None] => is_closed,
            [None, _] => false,
            [Some(own), Some(others)] => match [own, others].map(|it| variants(it, root).unwrap_or_default())
            {
                [own, others] if own.len() == 1 && others.len() == 1 => own[0].lists_none_of(&others[0]),
                _ => false,
            },
        })
    }

    /// The named keys in their order, without those that are forbidden.
    pub fn properties(&self) -> Vec<Property<'a>> {
        let required = HashSet::<&str>::from_iter(self.required_keys());
        let property = |key| {
            let schemas =
                Vec::from_iter(self.values("properties").filter_map(|properties| properties.get(key)));
            let schema = match &schemas[..] {
                [] => {
                    let additional = self.values("additionalProperties").find(|it| it.is_object());
                    additional.map_or(Cow::Owned(json!({})), Cow::Borrowed)
                }
                &[only] => Cow::Borrowed(only),
                several => Cow::Owned(json!({ "allOf": several })),
            };
            Property { key, schema, is_required: required.contains(key) }
        };
        let mut seen = HashSet::new();
        self.named_keys()
            .filter(|&key| seen.insert(key))
            .map(property)
            .filter(|property| *property.schema != false)
            .collect()
    }
}

/// Whether it is certain that no value fits two of these schemas. llguidance cannot tell that through a reference.
pub fn are_disjoint(schemas: &[Json], root: &Json) -> bool {
    let all = schemas.iter().map(|schema| variants(schema, root)).collect::<Option<Vec<_>>>();
    let Some(all) = all.filter(|all| all.iter().map(Vec::len).sum::<usize>() <= MAX_OBJECT_VARIANTS) else {
        return false;
    };
    let is_apart = |one: &Variant, other: &Variant| {
        let shares = |kind: &&str| one.admits(kind) && other.admits(kind);
        let keys_differ = || one.has_key_unlike(other, root) || other.has_key_unlike(one, root);
        one.lists_none_of(other)
            || KINDS.iter().copied().filter(shares).all(|it| it == "object" && keys_differ())
    };
    let is_apart_from_later = |(index, own): (usize, &Vec<Variant>)| {
        own.iter().all(|one| all[index + 1..].iter().flatten().all(|other| is_apart(one, other)))
    };
    all.iter().enumerate().all(is_apart_from_later)
}

fn kind_of(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}
