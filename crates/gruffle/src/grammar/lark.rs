//! Writes Lark: schemas, strings, and GBNF's rules so that they allow the same texts.
//!
//! llguidance cuts a text into terminals, each as long as it can be, and never goes back. With a terminal for
//! each of GBNF's, `("a" | "ab") "bc"` would refuse `abc`. Two ways of cutting leave nothing to choose:
//! a grammar without recursion becomes a single terminal, which is fastest, and any other has one for each character.

use serde_json::{Value as Json, json};

use super::gbnf::{Item, Rule};

/// The white space within JSON is enough to indent, and too little for a model to lose itself in.
const JSON_SPACE: &str = r"\x20|\n[\x20\t]{0,24}";

/// A schema as an expression in Lark.
pub fn json_expression(mut schema: Json) -> String {
    if let Some(keywords) = schema.as_object_mut()
        && let Some(options) = keywords.entry("x-guidance").or_insert(json!({})).as_object_mut()
    {
        options.entry("whitespace_pattern").or_insert(JSON_SPACE.into());
        // Otherwise a model that begins `\u00e9` could end it only as a control character.
        options.entry("json_allow_general_unicode_escapes").or_insert(true.into());
    }
    format!("%json {schema}")
}

pub fn write(rules: &[Rule]) -> String {
    let is_terminal = is_regular(rules);
    // Lark knows a terminal by its capital letter.
    let name = |index: usize| format!("{}{index}", if is_terminal { 'R' } else { 'r' });
    let item = |item: &Item| match item {
        Item::Text(text) if is_terminal => literal(text),
        Item::Text(text) => {
            text.split_inclusive(|_| true).map(|character| literal(character) + " ").collect()
        }
        Item::Class { ranges, negated } => {
            let range =
                |&(first, last): &(char, char)| format!("\\x{{{:X}}}-\\x{{{:X}}}", first as u32, last as u32);
            format!("/[{}{}]/", if *negated { "^" } else { "" }, String::from_iter(ranges.iter().map(range)))
        }
        Item::Token { id, negated } => format!("<[{}{id}]>", if *negated { "^" } else { "" }),
        Item::Rule(rule) => name(*rule),
        Item::Repeat { most: Some(0), .. } => String::new(),
        Item::Repeat { rule, least, most } => {
            format!("{}{{{least},{}}}", name(*rule), most.map(|most| most.to_string()).unwrap_or_default())
        }
    };
    let sequence = |items: &Vec<Item>| match Vec::from_iter(items.iter().map(item)).join(" ") {
        text if text.trim().is_empty() => literal(""),
        text => text,
    };
    let rule = |(index, rule): (usize, &Rule)| {
        format!("{}: {}\n", name(index), Vec::from_iter(rule.iter().map(sequence)).join(" | "))
    };
    format!("start: {}\n{}", name(0), String::from_iter(rules.iter().enumerate().map(rule)))
}

/// Lark's strings are JSON's, but for the one control character that JSON leaves as it is.
pub fn literal(text: &str) -> String {
    Json::from(text).to_string().replace('\x7F', "\\u007F")
}

/// Whether no rule names a token or leads back to itself, which a topological sort shows.
fn is_regular(rules: &[Rule]) -> bool {
    let mut users = vec![Vec::new(); rules.len()];
    let mut unresolved = vec![0; rules.len()];
    for (user, alternatives) in rules.iter().enumerate() {
        for item in alternatives.iter().flatten() {
            match *item {
                Item::Token { .. } => return false,
                Item::Rule(rule) | Item::Repeat { rule, .. } => {
                    users[rule].push(user);
                    unresolved[user] += 1;
                }
                Item::Text(_) | Item::Class { .. } => {}
            }
        }
    }
    let mut resolved = Vec::from_iter((0..rules.len()).filter(|&rule| unresolved[rule] == 0));
    while let Some(rule) = resolved.pop() {
        for &user in &users[rule] {
            unresolved[user] -= 1;
            resolved.extend((unresolved[user] == 0).then_some(user));
        }
    }
    unresolved.iter().all(|&count| count == 0)
}
