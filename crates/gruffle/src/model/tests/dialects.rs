//! Files that spell their keys in another way, or leave some out.

use super::architectures::Expected;
use super::{File, cpu, floats};
use crate::model::synthetic;

fn logits(file: File) -> Vec<f64> {
    file.logits(cpu(), &Vec::from_iter(3..33), 29)
}

fn windows(file: &File) -> Vec<Option<usize>> {
    file.model().unwrap().program().caches().iter().map(|layer| layer.window).collect()
}

fn ollamas_gemma3() -> File {
    let file = File::open("gemma3").without("gemma3.rope.freq_base").without("gemma3.rope.freq_base_swa");
    file.key("gemma3.rope.global.freq_base", 500_f32).key("gemma3.rope.local.freq_base", 50_f32)
}

#[test]
fn ollamas_gemma3_gets_its_rope_bases_and_no_soft_cap() {
    assert!(Expected::of("gemma3").divergence(&ollamas_gemma3(), 512) < 1e-4);
    let cap = "gemma3.final_logit_softcapping";
    assert_eq!(logits(ollamas_gemma3().key(cap, 30_f32)), logits(File::open("gemma3").without(cap)));
}

#[test]
fn a_stated_scale_of_scores_is_used() {
    for name in ["llama", "qwen3", "gemma3", "gemma4"] {
        let model = File::open(name).key(&format!("{name}.attention.scale"), 0.3_f32).model().unwrap();
        let scales = Vec::from_iter(model.program().caches().iter().map(|layer| layer.scale));
        assert!(!scales.is_empty() && scales.iter().all(|&scale| scale == 0.3), "{name}: {scales:?}");
    }
}

#[test]
fn llama_and_qwen_have_the_window_that_their_files_state() {
    for name in ["llama", "qwen2", "qwen3"] {
        let file = File::open(name);
        assert_eq!(windows(&file), [None, None]);
        let file = file.key(&format!("{name}.attention.sliding_window"), 10_u32);
        assert_eq!(windows(&file), [Some(10), Some(10)]);
        let file = file.key(&format!("{name}.attention.sliding_window_pattern"), vec![false, true]);
        assert_eq!(windows(&file), [None, Some(10)]);
    }
}

#[test]
fn the_first_mistral_gets_the_window_that_its_files_leave_out() {
    let model = synthetic::hollow("llama3-8b:f16");
    let later = File { metadata: model.metadata().clone(), tensors: model.tensors().to_vec() };
    let first = later.clone().key("llama.rope.freq_base", 10_000_f32);
    let stated = first.clone().key("llama.attention.sliding_window", 0_u32);
    assert_eq!([later, first, stated].map(|file| windows(&file)[31]), [None, Some(4096), None]);
}

#[test]
fn a_published_falcon_mamba_gets_its_second_epsilon() {
    let file = || File::open("falcon-mamba").key("mamba.attention.layer_norm_rms_epsilon", 1e-5_f32);
    let stating = |epsilon: f32| logits(file().key("mamba.ssm.dt_b_c_rms_epsilon", epsilon));
    assert_eq!(logits(file()), stating(1e-6));
    assert_ne!(logits(file()), stating(1e-5));
}

#[test]
fn a_file_is_refused_rather_than_run_with_a_guess() {
    let open = File::open;
    let long_gemma = ollamas_gemma3().key("gemma3.context_length", 131_072_u32);
    for (file, cause) in [
        (open("gemma3").without("gemma3.rope.freq_base"), "lacks the key gemma3.rope.freq_base"),
        (open("qwen3").without("qwen3.rope.freq_base"), "lacks the key qwen3.rope.freq_base"),
        (open("qwen35").without("qwen35.rope.dimension_count"), "lacks the key qwen35.rope.dimension_count"),
        (open("gpt-oss").without("gpt-oss.rope.scaling.type"), "lacks the key gpt-oss.rope.scaling.type"),
        (long_gemma.without("gemma3.rope.scaling.factor"), "lacks the key gemma3.rope.scaling.factor"),
        (
            open("gemma3").tensor(floats("v.post_ln.weight", &[1], &[1.0])),
            "encoder inside (v.post_ln.weight)",
        ),
        (open("llama").key("llama.logit_scale", 8_f32), "a factor on the logits"),
        (open("llama").key("llama.attention.clamp_kqv", 8_f32), "clamping"),
        (open("qwen35").key("qwen35.ssm.v_head_reordered", false), "order of value heads"),
        (open("qwen35").key("qwen35.attention.sliding_window", 8_u32), "a sliding window"),
        (open("qwen3moe").key("qwen3moe.norm_top_k_prob", false), "a softmax over all the experts"),
        (open("qwen3moe").key("qwen3moe.expert_gating_func", 2_u32), "scoring of experts"),
    ] {
        let message = file.model().expect_err(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
