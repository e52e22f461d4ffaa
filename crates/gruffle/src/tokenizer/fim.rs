//! Fill-in-the-middle (FIM): a gap in a file, and a vocabulary's tokens that mark one.

use super::vocabulary::Vocabulary;

/// The tokens before the prefix, the suffix and the middle, in vocabularies whose file does not name them.
const SPELLINGS: &[[&str; 3]] = &[
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    MISTRAL,
];
pub(super) const MISTRAL: [&str; 3] = ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"];

/// A gap in a file, for a code model to fill: see [`Tokenizer::encode_infill`](crate::Tokenizer::encode_infill).
///
/// ```no_run
/// # use gruffle::{Engine, Infill, Model, Options, Request};
/// # let mut engine = Engine::new(&Model::open("coder.gguf")?, Options::default())?;
/// let prompt = engine.tokenizer().encode_infill(&Infill::new("def area(r):\n    return ", "\n"))?;
/// println!("{}", engine.generate(Request::tokens(prompt))?.text()?);
/// # Ok::<(), gruffle::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The text after the gap.
    pub suffix: String,
    /// The start of the gap's text, which the model continues.
    pub start: String,
    /// The name and the text of each other file that the model should see.
    pub files: Vec<(String, String)>,
}

impl Infill {
    /// The gap between two texts.
    pub fn new(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), suffix: suffix.into(), start: String::new(), files: Vec::new() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct FimTokens {
    pub prefix: u32,
    pub suffix: u32,
    pub middle: u32,
    pub repository: Option<u32>,
    pub file: Option<u32>,
}

impl FimTokens {
    pub fn read(vocabulary: &Vocabulary) -> Option<Self> {
        // A wrong id under one of these keys must not keep the model from its other uses.
        let named = |role: &str| vocabulary.named(role, None).ok().flatten();
        let spelled = |spelling: &str| vocabulary.id_of(spelling).map(|id| id as u32);
        let all = |[prefix, suffix, middle]: [Option<u32>; 3]| Some([prefix?, suffix?, middle?]);
        let [prefix, suffix, middle] = all(["fim_pre", "fim_suf", "fim_mid"].map(named))
            .or_else(|| SPELLINGS.iter().find_map(|spellings| all(spellings.map(spelled))))
            .or_else(|| all(["prefix", "suffix", "middle"].map(named)))?;
        let either = |spellings: &[&str]| spellings.iter().copied().find_map(spelled);
        let repository = named("fim_rep").or_else(|| either(&["<|repo_name|>", "<repo_name>"]));
        let file = named("fim_sep").or_else(|| either(&["<|file_sep|>", "<|file_separator|>", "<file_sep>"]));
        Some(Self { prefix, suffix, middle, repository, file })
    }

    pub fn ids(self) -> impl Iterator<Item = u32> {
        [self.prefix, self.suffix, self.middle].into_iter().chain(self.repository).chain(self.file)
    }
}
