//! DRY ("don't repeat yourself"): a penalty on each token that would make the text's end a longer copy of an
//! earlier passage.

use std::collections::HashMap;

use crate::options::Sampling;
use crate::tokenizer::Tokenizer;

/// A repeat counts as at most this many tokens beyond the allowed length, where its penalty has long been a ban.
const LONGEST_EXCESS: usize = 512;
/// The largest penalty, which leaves a logit finite so that some token can always be drawn.
const LARGEST_PENALTY: f32 = 1e20;

pub fn penalize(settings: &Sampling, tokenizer: &Tokenizer, text: &[u32], logits: &mut [f32]) {
    let Sampling { dry_multiplier, dry_base, dry_allowed_length, dry_window, dry_breakers, .. } = settings;
    let text = &text[text.len().saturating_sub(*dry_window)..];
    let lengths = repeat_lengths(text);
    let longest = lengths.values().copied().max().unwrap_or(0);
    let longest = longest.min(dry_allowed_length.saturating_add(LONGEST_EXCESS));
    let unbroken = tokens_after_breaker(&text[text.len() - longest..], dry_breakers, tokenizer);
    for (token, length) in lengths {
        if let Some(excess) = length.min(unbroken).checked_sub(*dry_allowed_length)
            && last_breaker_end(tokenizer.spelling(token), dry_breakers).is_none()
        {
            logits[token as usize] -= (dry_multiplier * dry_base.powi(excess as i32)).min(LARGEST_PENALTY);
        }
    }
}

/// For each token that has followed a copy of the text's end, the length of the longest such copy. This is the
/// Z-algorithm on the reversed text, which takes linear time even where the text is one long loop.
fn repeat_lengths(text: &[u32]) -> HashMap<u32, usize> {
    let reversed = Vec::from_iter(text.iter().rev().copied());
    let mut matches = vec![0; reversed.len()];
    let mut furthest = 0..0;
    let mut lengths = HashMap::new();
    for start in 1..reversed.len() {
        let known =
            if start < furthest.end { matches[start - furthest.start].min(furthest.end - start) } else { 0 };
        let pairs = reversed[start + known..].iter().zip(&reversed[known..]);
        let length = known + pairs.take_while(|(a, b)| a == b).count();
        matches[start] = length;
        if start + length > furthest.end {
            furthest = start..start + length;
        }
        if length > 0 {
            let longest = lengths.entry(reversed[start - 1]).or_default();
            *longest = length.max(*longest);
        }
    }
    lengths
}

/// How many of the last tokens come wholly after every breaker. A breaker may span tokens.
fn tokens_after_breaker(tokens: &[u32], breakers: &[String], tokenizer: &Tokenizer) -> usize {
    let spellings = Vec::from_iter(tokens.iter().map(|&token| tokenizer.spelling(token)));
    let bytes = spellings.concat();
    let free_bytes = bytes.len() - last_breaker_end(&bytes, breakers).unwrap_or(0);
    spellings
        .iter()
        .rev()
        .scan(free_bytes, |left, spelling| left.checked_sub(spelling.len()).map(|rest| *left = rest))
        .count()
}

fn last_breaker_end(bytes: &[u8], breakers: &[String]) -> Option<usize> {
    let breakers = || breakers.iter().filter(|breaker| !breaker.is_empty());
    (1..=bytes.len()).rfind(|&end| breakers().any(|breaker| bytes[..end].ends_with(breaker.as_bytes())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::synthetic::hollow;
    use crate::tokenizer::EncodeOptions;

    #[test]
    fn the_penalty_grows_with_the_repeat_and_stops_at_breakers_and_the_window() {
        let tokenizer = Tokenizer::from_metadata(hollow("tiny:f32").metadata()).unwrap();
        let usual = Sampling { dry_multiplier: 3.0, dry_base: 2.0, ..Sampling::default() };
        let breaking_at = |breaker: &str| Sampling { dry_breakers: vec![breaker.into()], ..usual.clone() };
        let long_loop = "a".repeat(2000);
        for (settings, text, expected) in [
            (usual.clone(), "abcdX-cdY-dZ-abcd", &[("X", 12.0), ("Y", 3.0)][..]),
            (usual.clone(), "a:cdX-a:cd", &[("X", 3.0)]),
            (usual.clone(), "abcd:-abcd", &[]),
            (breaking_at("bc"), "abcdefX-abcdef", &[("X", 6.0)]),
            (breaking_at(""), "a:cdX-a:cd", &[("X", 12.0)]),
            (Sampling { dry_window: 9, ..usual.clone() }, "abcdX-abcd", &[("X", 6.0)]),
            (Sampling { dry_allowed_length: 5, ..usual.clone() }, "abcdX-abcd", &[]),
            (Sampling { dry_window: usize::MAX, ..usual.clone() }, &long_loop, &[("a", LARGEST_PENALTY)]),
        ] {
            let tokens = tokenizer.encode_with(text, EncodeOptions::default().add_special(false)).unwrap();
            let mut logits = vec![0.0; tokenizer.vocabulary_size()];
            penalize(&settings, &tokenizer, &tokens, &mut logits);
            let penalized = (0..).zip(logits).filter(|&(_, logit)| logit != 0.0);
            let penalties =
                penalized.map(|(token, logit)| (str::from_utf8(tokenizer.piece(token)).unwrap(), -logit));
            assert_eq!(Vec::from_iter(penalties), expected, "{text}");
        }
    }

    proptest! {
        #[test]
        fn repeats_are_those_that_a_plain_search_finds(text in prop::collection::vec(0..3u32, 0..40)) {
            let mut expected = HashMap::new();
            for length in 1..text.len() {
                let copies = text.windows(length + 1).filter(|copy| text.ends_with(&copy[..length]));
                expected.extend(copies.map(|copy| (copy[length], length)));
            }
            prop_assert_eq!(repeat_lengths(&text), expected);
        }
    }
}
