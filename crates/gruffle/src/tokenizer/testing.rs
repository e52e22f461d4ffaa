//! Small vocabularies for tests.

use gruffle_gguf::Metadata;

use super::Tokenizer;

const CONTROL: [&str; 5] = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"];
const USER_DEFINED: [&str; 2] = ["<think>", "</think>"];

pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
pub const IM_START: u32 = 3;
pub const IM_END: u32 = 4;
pub const THINK: u32 = 5;
/// The tokens for the 256 bytes follow the special ones.
pub const FIRST_BYTE: u32 = 7;

fn vocabulary(model: &str, byte_type: i32, bytes: Vec<String>, learned: Vec<String>) -> Metadata {
    let types = [(3, CONTROL.len()), (4, USER_DEFINED.len()), (byte_type, bytes.len()), (1, learned.len())];
    let special = CONTROL.into_iter().chain(USER_DEFINED).map(String::from);
    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", model);
    metadata.insert("tokenizer.ggml.tokens", Vec::from_iter(special.chain(bytes).chain(learned)));
    metadata.insert("tokenizer.ggml.token_type", types.map(|(code, count)| vec![code; count]).concat());
    metadata.insert("tokenizer.ggml.bos_token_id", BOS);
    metadata.insert("tokenizer.ggml.eos_token_id", EOS);
    metadata
}

/// Special tokens, bytes, and `pieces` with their scores.
pub fn sentencepiece(pieces: &[(&str, f32)]) -> Metadata {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect();
    let learned = pieces.iter().map(|(piece, _)| piece.replace(' ', "▁")).collect();
    let mut metadata = vocabulary("llama", 6, bytes, learned);
    let scores = [0.0; FIRST_BYTE as usize + 256].into_iter().chain(pieces.iter().map(|&(_, score)| score));
    metadata.insert("tokenizer.ggml.scores", Vec::from_iter(scores));
    metadata
}

/// Special tokens, bytes, and the result of each of `merges`.
pub fn bpe(pre: &str, merges: &[(&str, &str)]) -> Metadata {
    let mut stand_ins = '\u{100}'..;
    let is_visible = |letter: char| !letter.is_control() && !letter.is_whitespace() && letter != '\u{AD}';
    let alphabet = ('\0'..='\u{FF}').map(|own| if is_visible(own) { own } else { stand_ins.next().unwrap() });
    let alphabet = Vec::from_iter(alphabet.map(String::from));
    let spell = |text: &str| String::from_iter(text.bytes().map(|byte| alphabet[usize::from(byte)].as_str()));

    let learned = merges.iter().map(|(first, second)| spell(first) + &spell(second)).collect();
    let merges = merges.iter().map(|(first, second)| format!("{} {}", spell(first), spell(second)));
    let mut metadata = vocabulary("gpt2", 1, alphabet.clone(), learned);
    metadata.insert("tokenizer.ggml.merges", Vec::from_iter(merges));
    metadata.insert("tokenizer.ggml.pre", pre);
    metadata
}

pub fn load(metadata: &Metadata) -> Tokenizer {
    Tokenizer::from_metadata(metadata).unwrap()
}
