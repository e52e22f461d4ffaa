//! Prompts for fill-in-the-middle (FIM), with which a code model writes the text at an editor's cursor.

use super::error::{Result, TokenizerError};
use super::fim::{FimTokens, Infill, MISTRAL};
use super::{EncodeOptions, Tokenizer};

impl Tokenizer {
    /// The prompt after which the model writes the text of a gap. A control token that the texts spell out stays
    /// text. Fails if the vocabulary has no tokens for fill-in-the-middle (FIM).
    pub fn encode_infill(&self, infill: &Infill) -> Result<Vec<u32>> {
        let fim = self.fim.ok_or(TokenizerError::NoInfill)?;
        let mut ids = Vec::from_iter(self.bos.filter(|_| self.adds_bos));
        ids.extend(self.encode_files(fim, &infill.files)?);
        let suffix = self.encode_continuation(&infill.suffix)?;
        // Codestral reads the suffix first, and then continues the prefix.
        if self.spelling(fim.prefix) == MISTRAL[0].as_bytes() {
            let prefix = self.encode_code(&format!("{}{}", infill.prefix, infill.start))?;
            ids.extend([vec![fim.suffix], suffix, vec![fim.prefix], prefix].concat());
        } else {
            let prefix = self.encode_code(&infill.prefix)?;
            ids.extend([vec![fim.prefix], prefix, vec![fim.suffix], suffix, vec![fim.middle]].concat());
            ids.extend(self.encode_continuation(&infill.start)?);
        }
        Ok(ids)
    }

    /// Models that were trained on whole repositories have tokens that start one, and each of its files.
    fn encode_files(&self, fim: FimTokens, files: &[(String, String)]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        if files.is_empty() {
            return Ok(ids);
        }
        if let Some(repository) = fim.repository {
            ids.push(repository);
            ids.extend(self.encode_code("project\n")?);
        }
        for (name, text) in files {
            ids.extend(fim.file);
            ids.extend(self.encode_code(&format!("{name}\n{}\n", text.strip_suffix('\n').unwrap_or(text)))?);
        }
        if let Some(file) = fim.file {
            ids.push(file);
            ids.extend(self.encode_code("current\n")?);
        }
        Ok(ids)
    }

    fn encode_code(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default().add_special(false).parse_special(false))
    }

    /// SentencePiece puts a space before a text, which would change the indentation of one that goes on from
    /// another. Here a character that merges with nothing takes that space, and is dropped with it.
    fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        let lead = self.encode_code("\u{1}").unwrap_or_default();
        if !self.decode(&lead).starts_with(' ') {
            return self.encode_code(text);
        }
        Ok(self.encode_code(&format!("\u{1}{text}"))?.split_off(lead.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing;
    use super::*;

    /// The prompt for one gap, spelled out, in a vocabulary that adds spaces and has these tokens.
    fn prompt(tokens: &[&str], files: &[(&str, &str)]) -> Result<String> {
        let pieces = Vec::from_iter(tokens.iter().chain(&[" "]).map(|&token| (token, 0.0)));
        let tokenizer = testing::load(&testing::sentencepiece(&pieces));
        let files = files.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        let ids =
            tokenizer.encode_infill(&Infill { start: "m".into(), files, ..Infill::new("a</s>", "z") })?;
        assert!(!ids.contains(&testing::EOS));
        Ok(String::from_utf8(ids.iter().flat_map(|&id| tokenizer.spelling(id)).copied().collect()).unwrap())
    }

    #[test]
    fn the_tokens_after_a_gaps_text_end_it() {
        let ends = ["▁<EOT>", "<|file_separator|>", "<file_sep>"].map(|token| (token, 0.0));
        assert_eq!(testing::load(&testing::sentencepiece(&ends)).ends().len(), ends.len() + 2);
    }

    #[test]
    fn a_marker_that_the_file_takes_for_text_is_still_none_in_a_users_code() {
        // The test vocabulary has `<think>` as a user-defined token, as DeepSeek Coder's has its three markers.
        let mut metadata = testing::bpe("gpt-2", &[]);
        let markers = [testing::IM_START, testing::THINK, testing::IM_END];
        for (role, id) in ["pre", "suf", "mid"].into_iter().zip(markers) {
            metadata.insert(format!("tokenizer.ggml.fim_{role}_token_id"), id);
        }
        let mut ids = testing::load(&metadata).encode_infill(&Infill::new("<think>", "")).unwrap();
        ids.retain(|&id| id < testing::FIRST_BYTE);
        assert_eq!(ids, markers);
    }

    #[test]
    fn each_family_gets_its_own_order() {
        let code_llama = ["▁<PRE>", "▁<SUF>", "▁<MID>"];
        assert_eq!(prompt(&code_llama, &[]).unwrap(), "<s> <PRE> a</s> <SUF>z <MID>m");
        assert_eq!(prompt(&MISTRAL, &[("b.c", "x")]).unwrap(), "<s> b.c\nx\n[SUFFIX]z[PREFIX] a</s>m");
        let star_coder = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"];
        assert_eq!(
            prompt(&star_coder, &[("b.c", "x\n")]).unwrap(),
            "<s><repo_name> project\n<file_sep> b.c\nx\n<file_sep> current\n<fim_prefix> a</s><fim_suffix>z<fim_middle>m"
        );
        assert!(matches!(prompt(&code_llama[..2], &[]), Err(TokenizerError::NoInfill)));
    }
}
