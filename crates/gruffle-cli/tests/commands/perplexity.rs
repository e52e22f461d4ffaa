use std::fs;

use crate::Folder;

const SAVE: &str = "perplexity -m m.gguf -f text -c 32 --kl-divergence-base base";
const COMPARE: &str = "perplexity --kl-divergence-base base --kl-divergence";

/// With a text of three chunks and a bit.
fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("text", "The-quick-brown-fox\n".repeat(5));
    folder
}

#[test]
fn a_model_agrees_with_its_own_base_file_at_any_step_size_and_another_does_not() {
    let folder = folder();
    let saved = folder.json(SAVE);
    assert_eq!(saved["tokens"], 3 * 15);
    assert_eq!(fs::read(folder.path("base")).unwrap().len(), 20 + 3 * (32 * 4 + 15 * (8 + 320 * 2)));
    for step in [1, 7, 512] {
        let same = folder.json(&format!("{COMPARE} -m m.gguf -ub {step}"));
        assert!(same["mean_kld"].as_f64().unwrap().abs() < 1e-4, "{same}");
        assert!(
            (same["ppl"].as_f64().unwrap() / saved["ppl"].as_f64().unwrap() - 1.0).abs() < 1e-3,
            "{same}"
        );
    }
    folder.stdout("synthetic tiny:q4_0 other.gguf");
    let other = folder.json(&format!("{COMPARE} -m other.gguf --chunks 2"));
    assert!(other["mean_kld"].as_f64() > Some(0.01) && other["same_top"].as_f64() < Some(0.5), "{other}");
    assert_eq!(other["tokens"], 2 * 15);
}

#[test]
fn each_half_of_a_q8_0_cache_moves_the_probabilities_a_little() {
    let folder = folder();
    folder.stdout("synthetic tiny:f32 exact.gguf");
    folder.stdout(&SAVE.replace("m.gguf", "exact.gguf"));
    let divergences = ["", "-ctk q8_0", "-ctv Q8_0", "-ctk q8_0 --cache-type-v q8_0"]
        .map(|flags| folder.json(&format!("{COMPARE} -m exact.gguf {flags}"))["mean_kld"].as_f64().unwrap());
    for (index, divergence) in divergences.iter().enumerate() {
        assert!(*divergence < 1e-5 && !divergences[..index].contains(divergence), "{divergences:?}");
    }
}

#[test]
fn a_text_scores_the_same_as_windows_saves_it() {
    let folder = folder();
    folder.write("windows", format!("\u{FEFF}{}", "The-quick-brown-fox\r\n".repeat(5)));
    let score = |name| folder.stdout(&format!("perplexity -m m.gguf -c 32 -f {name}"));
    assert_eq!(score("windows"), score("text"));
}

#[test]
fn a_base_file_is_replaced_only_when_asked_and_never_left_unfinished() {
    let folder = folder();
    folder.refuses(&format!("{SAVE} -c 200"), 1, "the text has 103 tokens, but one chunk needs 200");
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 3);
    folder.write("base", "mine");
    folder.refuses(SAVE, 1, "base exists");
    assert_eq!(fs::read(folder.path("base")).unwrap(), b"mine");
    folder.stdout(&format!("{SAVE} --overwrite"));
    assert!(fs::read(folder.path("base")).unwrap().starts_with(b"_logits_"));
}

#[test]
fn a_damaged_base_file_is_refused() {
    let folder = folder();
    folder.stdout(SAVE);
    let whole = fs::read(folder.path("base")).unwrap();
    let half = &whole[..whole.len() / 2];
    for (content, cause) in [
        (b"some text".to_vec(), "`_logits_` header"),
        (half.to_vec(), "incomplete"),
        ([half, &vec![0; whole.len() - half.len()]].concat(), "damaged"),
    ] {
        folder.write("base", content);
        folder.refuses(&format!("{COMPARE} -m m.gguf"), 1, cause);
    }
}
