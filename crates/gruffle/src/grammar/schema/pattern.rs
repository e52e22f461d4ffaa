//! A schema's regular expressions.

use std::collections::BTreeSet;

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

/// llguidance's own limit on the work of telling whether an expression matches anything.
const FUEL: u64 = 10_000;

/// The pattern without its lookarounds and word boundaries, which a lexer lacks. It matches all that it did before.
pub fn without_assertions(pattern: &str) -> String {
    let mut kept = String::new();
    // This counts the open groups from the outermost lookaround on.
    let mut depth = 0;
    let mut in_class = false;
    let mut rest = pattern;
    while !rest.is_empty() {
        let length = rest.chars().take(if rest.starts_with('\\') { 2 } else { 1 }).map(char::len_utf8).sum();
        let opens_lookaround = ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|opener| rest.starts_with(opener));
        let (piece, after) = rest.split_at(length);
        rest = after;
        in_class = if in_class { piece != "]" } else { piece == "[" };
        match piece {
            "(" if !in_class && (depth > 0 || opens_lookaround) => depth += 1,
            ")" if !in_class && depth > 0 => depth -= 1,
            r"\b" | r"\B" if !in_class => {}
            _ if depth > 0 => {}
            _ => kept += piece,
        }
    }
    kept
}

/// Those of `names` that a pattern matches, if it matches nothing else.
pub fn only_matches<'a>(pattern: &str, names: &BTreeSet<&'a str>) -> Option<Vec<&'a str>> {
    let search = RegexAst::SearchRegex(regex_to_lark(pattern, "dw"));
    let mut regex = compile(&search)?;
    let matched = Vec::from_iter(names.iter().copied().filter(|name| regex.is_match(name)));
    let listed = RegexAst::Or(matched.iter().map(|&name| RegexAst::Literal(name.into())).collect());
    compile(&RegexAst::And(vec![search, RegexAst::Not(listed.into())]))?.always_empty().then_some(matched)
}

/// Whether some text is known to match all these expressions as a whole.
pub fn can_match_all(regexes: &[String]) -> bool {
    let all = RegexAst::And(regexes.iter().cloned().map(RegexAst::Regex).collect());
    compile(&all).is_some_and(|mut regex| !regex.always_empty())
}

fn compile(ast: &RegexAst) -> Option<Regex> {
    let mut builder = RegexBuilder::new();
    let expression = builder.mk(ast).ok()?;
    builder.into_regex_limited(expression, FUEL).ok()
}
