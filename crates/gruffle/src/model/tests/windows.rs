//! Sliding windows, whose pages are handed on while a sequence runs.

use gruffle_core::{Backend, Limits, PAGE_TOKENS, Reference};

use super::recurrent::{assert_same, last_logits, request, text};
use super::{File, cpu};
use crate::placement::limits_for;
use crate::{Device, Engine, Options};

#[test]
fn only_the_layers_without_a_window_grow_with_the_context() {
    // One layer of six is global, and each has one head of 8 keys and 8 values. The window is 10.
    const PAGE_BYTES: usize = PAGE_TOKENS * 2 * 8 * size_of::<f32>();
    let model = File::open("gemma3").model().unwrap();
    let bytes = |options: Options| {
        let limits = limits_for(&options, model.program(), 256, Device::Cpu).unwrap();
        Reference.load(model.program(), limits).unwrap().memory()
    };
    // A step's 8 pages, the two that a window touches, and two to start later prompts from.
    assert_eq!(bytes(cpu().context(131_072)), (2048 + 5 * (8 + 2 + 2)) * PAGE_BYTES);
    assert_eq!(bytes(cpu().context(8192).prefix_reuse(false)), (128 + 5 * (8 + 2)) * PAGE_BYTES);
    assert_eq!(bytes(cpu().context(256)), 6 * 4 * PAGE_BYTES);
}

#[test]
fn prompts_that_outgrow_the_window_pages_match_a_run_that_keeps_every_page() {
    for name in ["gemma3", "gemma4", "gpt-oss"] {
        let (model, options) = (File::open(name).model().unwrap(), cpu().context(900));
        let [small, whole] = [options.clone().step_tokens(100), options.step_tokens(900).prefix_reuse(false)];
        let limits = |options: &Options| limits_for(options, model.program(), 900, Device::Cpu).unwrap();
        assert!(matches!(
            [&small, &whole].map(limits),
            [Limits { window_pages: 6, .. }, Limits { window_pages: 15, .. }]
        ));
        let [mut small, mut whole] = [small, whole].map(|options| Engine::new(&model, options).unwrap());

        let mut chat = text(650, 1);
        let answer = small.generate(request(&chat)).unwrap().filter_map(|update| update.unwrap().token);
        chat.extend(answer.chain([5; 20]));
        let next_turn = small.generate(request(&chat).max_tokens(1)).unwrap().last().unwrap().unwrap();
        assert_eq!(next_turn.finish.unwrap().reused_tokens, 704, "{name}");
        for edit in [739, 660, 600, 300, 310] {
            chat[edit] = 0;
            assert_same(&last_logits(&mut small, &chat), &last_logits(&mut whole, &chat));
        }
    }
}
