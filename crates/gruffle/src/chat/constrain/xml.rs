//! Arguments as `<parameter=key>` elements, in which a string is bare text and any other value is JSON.
//!
//! Each value's lexeme runs through `</parameter>` to the next `<`, since only what follows tells whether it ended.

use serde_json::{Value as Json, json};

use super::keywords::{constrains, is_exclusive};
use super::lark::{ANY_TEXT, any_of};
use super::members::{self, Member, Punctuation};
use super::values::{Values, additional_schema, other_than};
use crate::grammar::literal;
use crate::grammar::schema::{self, KINDS, Variant, pattern};

/// The next tag starts its line, which tells a value's end from the indented or minified XML that it may hold.
const END: &str = r"/\n?<\/parameter>\n</";
const NEXT: &str = r#""parameter=""#;
const CLOSE: &str = r#""/function>""#;

/// The string formats of OpenAI's strict mode. Each expression allows only valid texts, and all the usual ones.
const FORMATS: &[(&str, &[&str])] = &[
    ("date", &[DATE]),
    ("time", &[TIME]),
    ("date-time", &[DATE, "T", TIME]),
    ("duration", &["P([0-9]+W|([0-9]+[YMD]){1,3}|([0-9]+[YMD]){0,3}T([0-9]+[HMS]){1,3})"]),
    ("email", &[r"[A-Za-z0-9_%+\-]+(\.[A-Za-z0-9_%+\-]+)*@", HOSTNAME]),
    ("hostname", &[HOSTNAME]),
    ("ipv4", &[OCTET, r"(\.", OCTET, "){3}"]),
    ("ipv6", &["(", HEX, "(:", HEX, "){7}|(", HEX, "(:", HEX, "){0,3})?::(", HEX, "(:", HEX, "){0,2})?)"]),
    ("uri", &[r"[A-Za-z][A-Za-z0-9+.\-]*:([A-Za-z0-9._~:\/?#@!$&'()*+,;=\-]|%[0-9a-fA-F]{2})*"]),
    ("uuid", &["[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"]),
];
const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+\-]([01][0-9]|2[0-3]):[0-5][0-9])";
const HOSTNAME: &str = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-+[A-Za-z0-9]+)*)*";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]{1,4}";

/// The elements of one variant of a tool's schema, through `</function>`. None if they cannot be held to it.
pub fn elements(values: &mut Values, object: &Variant) -> Option<String> {
    let key = |key: &str| literal(&format!("{key}>\n"));
    let mut named = Vec::new();
    for property in object.properties() {
        if property.key.starts_with(|first: char| !first.is_whitespace())
            && !property.key.contains(['>', '\n'])
        {
            named.push(element(values, &key(property.key), &property.schema, property.is_required)?);
        } else if property.is_required {
            // No tag can spell this key.
            return None;
        }
    }
    let mut additional = None;
    if let Some(schema) = additional_schema(object, false) {
        let other_key =
            values.lark.terminal(&other_than(r"/[^>\s][^>\n]*>\n/", object.named_keys().map(key)));
        additional = Some(element(values, &other_key, schema, false)?);
    }
    let more_text = [
        format!(r"/[^p\/]/ {ANY_TEXT} {END}"),
        format!(r#"("p" {ANY_TEXT} {END}) & ~({NEXT} {ANY_TEXT})"#),
        format!(r#"("/" {ANY_TEXT} {END} | /\/parameter>\n</) & ~({CLOSE} {ANY_TEXT})"#),
    ];
    let punctuation = Punctuation {
        open: literal("<"),
        first: NEXT.into(),
        comma: NEXT.into(),
        close: CLOSE.into(),
        more_text: Some(more_text.map(|body| values.lark.lazy(&body))),
    };
    Some(members::any_order(values.lark, named, additional, &punctuation))
}

fn element(values: &mut Values, key: &str, schema: &Json, is_required: bool) -> Option<Member> {
    let variants = match schema::variants(schema, values.root) {
        Some(variants)
            if !variants.is_empty() && !variants.iter().any(|it| is_exclusive(it, values.is_strict)) =>
        {
            variants
        }
        _ if values.is_strict => return None,
        _ => vec![Variant::default()],
    };
    let mut choices = Vec::new();
    for variant in &variants {
        if variant.admits("string") {
            if is_open_text(variant, values.is_strict) {
                // Any text covers the values of all other types too.
                let value = values.lark.lazy(&format!("{ANY_TEXT} {END}"));
                return Some(Member {
                    expression: format!("{key} {value}"),
                    is_required,
                    is_open_text: true,
                });
            }
            choices.push(values.lark.terminal(&text(variant)?));
        }
        // These words are one lexeme with their end, or the lexer would take them for the start of a text.
        // The templates write them as Python does, and so do the models.
        if variant.admits("boolean") && variant.choices().is_none() {
            choices.push(values.lark.terminal(&format!("/[Tt]rue|[Ff]alse/ {END}")));
        }
        if variant.admits("null") {
            choices.push(values.lark.terminal(&format!("/null|None/ {END}")));
        }
        choices.extend(other_values(values, variant).map(|value| format!("{value} {END}")));
    }
    if choices.is_empty() {
        choices.push(format!("{} {END}", values.json(schema)));
    }
    Some(Member { expression: format!("{key} {}", any_of(choices)), is_required, is_open_text: false })
}

/// Text under a condition cannot hold `</parameter>`, which is too high a price for a least length unless it is strict.
fn is_open_text(variant: &Variant, is_strict: bool) -> bool {
    variant.choices().is_none()
        && conditions(variant).all(|(keyword, _)| keyword == "minLength" && !is_strict)
}

fn conditions<'a>(variant: &Variant<'a>) -> impl Iterator<Item = (&'static str, &'a Json)> {
    let values = move |keyword| variant.values(keyword).map(move |value| (keyword, value));
    ["minLength", "maxLength", "pattern", "format"].into_iter().flat_map(values)
}

/// The body of a terminal for the strings that a variant allows, with their end. None if there may be none.
fn text(variant: &Variant) -> Option<String> {
    let mut regexes =
        conditions(variant).map(|(keyword, value)| condition(keyword, value)).collect::<Option<Vec<_>>>()?;
    if let Some(choices) = variant.choices() {
        let escaped =
            |text: &str| String::from_iter(text.chars().map(|it| format!(r"\x{{{:X}}}", it as u32)));
        let texts = Vec::from_iter(choices.into_iter().filter_map(Json::as_str).map(escaped));
        regexes.push((!texts.is_empty()).then(|| format!("({})", texts.join("|")))?);
    }
    regexes.push(text_without("</parameter>"));
    if !pattern::can_match_all(&regexes) {
        return None;
    }
    let text = Vec::from_iter(regexes.iter().map(|regex| format!("/{regex}/"))).join(" & ");
    // The parser takes one last line break for layout, so the text must fit without it.
    Some(format!(r#"(({text}) "\n" | ({text} & /(?s:.*[^\n])?/)) /<\/parameter>\n</"#))
}

/// An expression for any text that lacks a tag. A negated one would do, but beside a large `maxLength` the lexer
/// would run out of fuel to see that nothing can follow the tag.
fn text_without(tag: &str) -> String {
    let starts = Vec::from_iter((1..tag.len()).map(|length| &tag[..length]));
    let near_miss = |start: &&str| format!("{start}[^<{}]", &tag[start.len()..=start.len()]);
    let (near_misses, starts) = (Vec::from_iter(starts.iter().map(near_miss)).join("|"), starts.join("|"));
    format!("([^<]|({starts})*({near_misses}))*({starts})*").replace('/', r"\/")
}

/// A regular expression for a keyword about strings.
fn condition(keyword: &str, value: &Json) -> Option<String> {
    Some(match keyword {
        "minLength" => format!("(?s:.{{{},}})", value.as_u64()?),
        "maxLength" => format!("(?s:.{{0,{}}})", value.as_u64()?),
        "format" => FORMATS.iter().find(|(name, _)| value == name)?.1.concat(),
        "pattern" => pattern::as_whole(value.as_str()?),
        _ => return None,
    })
}

/// The values of a variant that are no strings, if it has any.
fn other_values(values: &mut Values, variant: &Variant) -> Option<String> {
    let kinds = Vec::from_iter(KINDS.iter().filter(|&&kind| kind != "string" && variant.admits(kind)));
    if kinds.is_empty() {
        return None;
    }
    let is_telling =
        |part: &Json| part.as_object().into_iter().flatten().any(|it| constrains(it.0, None, true));
    let mut parts = Vec::from_iter(variant.subschemas().map(Json::from).filter(is_telling));
    let mut schema = if parts.len() == 1 { parts.remove(0) } else { json!({ "allOf": parts }) };
    match &mut schema["type"] {
        Json::Array(listed) => listed.retain(|kind| kind != "string"),
        absent @ Json::Null => *absent = json!(kinds),
        _ => {}
    }
    Some(values.value(&schema))
}
