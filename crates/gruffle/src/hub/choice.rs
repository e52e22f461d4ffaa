//! Picks a model among a repository's GGUF files, by the customs of their names.

use std::collections::{BTreeMap, BTreeSet};

/// A GGUF file, or a set of shards.
struct Model<'a> {
    /// The path without shard numbers and extension.
    stem: &'a str,
    shards: Option<usize>,
    files: Vec<&'a str>,
}

impl Model<'_> {
    /// The type in its name, such as `Q4_K_M`.
    fn kind(&self) -> Option<String> {
        let stem = self.stem.to_uppercase();
        let kind = stem.rsplit(['-', '.', '/', ' ']).find_map(|word| {
            let after_underscores = word.match_indices('_').map(|(at, _)| &word[at + 1..]);
            [word].into_iter().chain(after_underscores).find(|end| is_type(end))
        })?;
        // This prefix marks a publisher's own mix, which may sit beside the usual one.
        Some(Some(format!("UD-{kind}")).filter(|marked| stem.contains(marked)).unwrap_or(kind.into()))
    }

    fn is_whole(&self) -> bool {
        self.files.len() == self.shards.unwrap_or(1)
    }
}

fn is_type(word: &str) -> bool {
    let digits = ["Q", "IQ", "TQ", "MXFP", "NVFP"].iter().find_map(|family| word.strip_prefix(family));
    digits.is_some_and(|digits| digits.starts_with(|c: char| c.is_ascii_digit()))
        || ["F16", "BF16", "FP16", "F32", "FP32"].contains(&word)
}

/// Why no model was picked, as the end of a sentence about the repository.
#[derive(Debug, PartialEq, Eq)]
pub enum Miss {
    NoGguf,
    /// It has other types only.
    Lacks(String),
    /// It has this type, but several times or in part.
    Unusable(String),
}

/// The files, first shard first, of the one model that has this type or this file name. `files` is sorted.
pub fn choose<'a>(files: &'a [String], wanted: &str) -> Result<Vec<&'a str>, Miss> {
    let models = models(files);
    if models.is_empty() {
        return Err(Miss::NoGguf);
    }
    let of_kind = |kind: String| models.iter().filter(|model| model.kind().as_ref() == Some(&kind)).collect();
    let by_name = models.iter().filter(|model| model.files.contains(&wanted)).collect();
    let upper = wanted.to_uppercase();
    let ways: [Vec<&Model>; 3] = [by_name, of_kind(upper.clone()), of_kind(format!("UD-{upper}"))];

    let Some(mut matches) = ways.into_iter().find(|matches| !matches.is_empty()) else {
        let kinds: BTreeSet<_> =
            models.iter().map(|model| model.kind().unwrap_or(model.files[0].into())).collect();
        return Err(Miss::Lacks(format!(
            "has no {wanted} file; it has {}",
            Vec::from_iter(kinds).join(", ")
        )));
    };
    // One model may be there both whole and in shards.
    matches.sort_by_key(|model| (model.stem, !model.is_whole()));
    matches.dedup_by_key(|model| model.stem);
    match matches[..] {
        [model] if model.is_whole() => Ok(model.files.clone()),
        [model] => Err(Miss::Unusable(format!("lacks some of the shards of {}", model.stem))),
        _ => {
            let names: Vec<_> = matches.iter().map(|model| model.files[0]).collect();
            Err(Miss::Unusable(format!(
                "has several {wanted} files; name one after the colon: {}",
                names.join(", ")
            )))
        }
    }
}

fn models(files: &[String]) -> Vec<Model<'_>> {
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for file in files {
        let Some((stem, _)) = file.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf"))
        else {
            continue;
        };
        let model = split_shard(stem).map_or((stem, None), |(stem, count)| (stem, Some(count)));
        groups.entry(model).or_default().push(file);
    }
    // Image projectors and importance matrices are GGUF files, but no models.
    let is_model = |model: &Model| {
        let stem = model.stem.to_lowercase();
        !stem.contains("mmproj") && (!stem.contains("imatrix") || model.kind().is_some())
    };
    groups.into_iter().map(|((stem, shards), files)| Model { stem, shards, files }).filter(is_model).collect()
}

/// The stem and the count of `stem-00001-of-00003`.
fn split_shard(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    index.parse::<usize>().ok()?;
    Some((stem, count.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(files: &str, wanted: &str) -> Result<String, Miss> {
        choose(&files.split(' ').map(String::from).collect::<Vec<_>>(), wanted).map(|files| files.join(" "))
    }

    #[test]
    fn a_type_matches_itself_alone() {
        let files = "m-BF16.gguf m-IQ4_XS.gguf m-Q4_0.gguf m-Q4_0_4_4.gguf m-Q4_K.gguf m-UD-Q2_K_XL.gguf \
                     m.i1-Q4_K_M.gguf m.f16.gguf m_q8_0.gguf mmproj-m-f16.gguf q2-tuned-Q5_0-imatrix.gguf";
        let expected = [
            ("q4_k_m", "m.i1-Q4_K_M.gguf"),
            ("Q4_K", "m-Q4_K.gguf"),
            ("Q4_0", "m-Q4_0.gguf"),
            ("F16", "m.f16.gguf"),
            ("Q8_0", "m_q8_0.gguf"),
            ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
            ("Q5_0", "q2-tuned-Q5_0-imatrix.gguf"),
            ("m-BF16.gguf", "m-BF16.gguf"),
        ];
        for (wanted, file) in expected {
            assert_eq!(pick(files, wanted).unwrap(), file);
        }
    }

    #[test]
    fn shards_come_together() {
        let shards = "Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf";
        assert_eq!(pick(shards, "Q6_K").unwrap(), shards);
        assert_eq!(pick(&format!("{shards} Q6_K/m.gguf"), "Q6_K").unwrap(), "Q6_K/m.gguf");
        let miss = Miss::Unusable("lacks some of the shards of m-Q6_K".into());
        assert_eq!(pick("m-Q6_K-00002-of-00002.gguf", "Q6_K"), Err(miss));
    }

    #[test]
    fn a_miss_says_what_there_is() {
        let files = "a-Q8_0.gguf b-Q8_0.gguf imatrix.gguf mmproj-F16.gguf plain.gguf";
        assert_eq!(pick(files, "F16"), Err(Miss::Lacks("has no F16 file; it has Q8_0, plain.gguf".into())));
        assert!(
            matches!(pick(files, "Q8_0"), Err(Miss::Unusable(text)) if text.ends_with("a-Q8_0.gguf, b-Q8_0.gguf"))
        );
        assert_eq!(pick("mmproj-F16.gguf README.md", "F16"), Err(Miss::NoGguf));
    }
}
