//! Speculation changes no update, on any architecture, with any drafter, and wherever in a round a reply ends.

use std::fs;

use gruffle_core::split::{Placement, SplitProgram};
use gruffle_cpu::Cpu;

use super::*;
use crate::scheduler::scripted::{eager, knowing, repeating};
use crate::{MemoryPlan, Speculation, unstable};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const DRAFTS: usize = 5;

fn options() -> Options {
    small().device(Device::Cpu).threads(1).draft_tokens(DRAFTS).prefix_reuse(false)
}

/// A reply's updates, with what speculation may change taken out, and its drafted and accepted tokens.
fn reply(engine: &mut Engine, request: &Request) -> (Vec<String>, [usize; 2]) {
    let updates = updates(engine, request.clone());
    let Finish { drafted_tokens, accepted_tokens, .. } = finish(&updates);
    let shown = |update: Update| {
        let finish = update.finish.map(|finish| Finish { drafted_tokens: 0, accepted_tokens: 0, ..finish });
        format!("{:?}", (update.token, update.text, update.parts, update.logprobs, finish))
    };
    assert_eq!(engine.occupancy().held_pages, 0);
    (updates.into_iter().map(shown).collect(), [drafted_tokens, accepted_tokens])
}

/// Holds a request to its plain reply, with rounds that start at each place. `free` is the same request without what
/// ends it early, so that drafts run past that end.
fn assert_unchanged(
    plain: &mut Engine,
    drafting: &mut Engine,
    prompt: &[u32],
    free: &Request,
    request: &Request,
) {
    let text = [prompt, &tokens(&updates(plain, free.clone()))].concat();
    let (expected, _) = reply(plain, request);
    let mut all_accepted = 0;
    for right in 0..=DRAFTS {
        // With one wrong token and all later ones right, the reply's end falls on each place of a round in turn.
        let mut with_a_slip = text.clone();
        with_a_slip.get_mut(prompt.len() + 1 + right).into_iter().for_each(|token| *token ^= 1);
        for speculator in [eager(knowing(text.clone(), right)), eager(repeating(with_a_slip))] {
            drafting.scheduler.speculate(speculator);
            let (actual, [_, accepted]) = reply(drafting, request);
            assert_eq!(actual, expected, "from {right} right drafts");
            all_accepted += accepted;
        }
    }
    assert!(all_accepted > 0);
}

fn pair(options: Options) -> [Engine; 2] {
    [engine(options.clone().speculation(Speculation::Off)), engine(options)]
}

/// The CPU as each device of a split.
struct Split;

impl Backend for Split {
    fn describe(&self) -> String {
        "a split".into()
    }

    fn precision(&self) -> Precision {
        Precision::Int8
    }

    fn load(&self, program: &Program, limits: Limits) -> gruffle_core::Result<Box<dyn Executable>> {
        let (cpu, gpu_layers) = (Cpu::new(Some(1))?, vec![1, program.layers() - 1]);
        let placement = Placement { gpu_layers, ..Placement::default() };
        SplitProgram::new(program, &placement).load(|_| &cpu, limits)
    }
}

#[test]
fn every_architecture_says_the_same_with_every_drafter() {
    let paths = fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path());
    let paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "gguf")));
    assert!(paths.len() >= 19);
    let prompt = Vec::from_iter((0..50).map(|at| 3 + at * at % 7));
    let seeded = Sampling { seed: Some(1), temperature: 1.5, repeat_penalty: 1.1, ..Sampling::default() };
    for path in paths {
        let model = Model::open(&path).unwrap();
        let load = |options: Options| Engine::new(&model, options).unwrap();
        let mut plain = load(options().speculation(Speculation::Off));
        let mut looking_up = load(options());
        let mut split = unstable::engine_with_backend(&model, options(), &Split).unwrap();
        let itself = options().draft_model(Model::open(&path).unwrap()).speculation(Speculation::DraftModel);
        let mut by_itself = load(itself);
        by_itself.scheduler.make_eager();
        for sampling in [Sampling::greedy(), seeded.clone()] {
            let request =
                Request::tokens(prompt.clone()).sampling(sampling).max_tokens(30).ignore_end_tokens(true);
            let (expected, _) = reply(&mut plain, &request);
            let text = [&prompt[..], &tokens(&updates(&mut plain, request.clone()))].concat();
            split.scheduler.speculate(eager(knowing(text, 0)));
            assert_eq!(reply(&mut looking_up, &request).0, expected, "{path:?}");
            for engine in [&mut split, &mut by_itself] {
                let (actual, [_, accepted]) = reply(engine, &request);
                assert_eq!(actual, expected, "{path:?}");
                assert!(accepted >= 15, "{path:?} accepted {accepted}");
            }
        }
    }
}

#[test]
fn a_reply_ends_where_it_would_have_wherever_that_is_in_a_round() {
    let [mut plain, mut drafting] = pair(options());
    let endless = dictate("abcdefghi").ignore_end_tokens(true).max_tokens(20);
    let ends = [
        dictate("abcdefghi"),
        endless.clone().stop("fg"),
        endless.clone().stop("fx"),
        endless.clone().max_tokens(7),
        endless.clone().logprobs(3).stop("h"),
    ];
    for request in &ends {
        assert_unchanged(&mut plain, &mut drafting, &[BOS], &endless, request);
    }
    let [mut cramped, mut drafting] = pair(options().context(8));
    assert_unchanged(&mut cramped, &mut drafting, &[BOS], &endless, &endless);
}

#[test]
fn a_grammar_sees_only_accepted_tokens() {
    let [mut plain, mut drafting] = pair(options());
    let grammar =
        GrammarCompiler::new(plain.tokenizer()).unwrap().gbnf(r#"root ::= "abcd" [x-z]{3} "e""#).unwrap();
    let free = dictate("abcdefghi");
    let bound = free.clone().grammar(grammar);
    assert_unchanged(&mut plain, &mut drafting, &[BOS], &free, &bound);
    assert_unchanged(&mut plain, &mut drafting, &[BOS], &bound, &bound);
}

#[test]
fn a_budget_of_reasoning_is_kept_to_the_token() {
    let source = "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}<think>{% endif %}{# </think> #}";
    let [mut plain, mut drafting] = pair(options().chat_template(ChatTemplate::new(source).unwrap()));
    let chat = crate::Chat::new([Message::user("x")]);
    let prompt = plain.chat_format().unwrap().prepare(&chat).unwrap().tokens().to_vec();
    let free = Request::chat(chat).sampling(dictate("abcdefghi").sampling.unwrap()).max_tokens(20);
    for budget in 3..8 {
        let request = free.clone().reasoning_budget(budget);
        assert!(outcome(&mut plain, request.clone()).0.contains("</think>"));
        assert_unchanged(&mut plain, &mut drafting, &prompt, &free, &request);
    }
}

#[test]
fn by_default_a_repeated_text_is_drafted_and_never_for_another_request() {
    let mut engine = engine(small());
    let bias = BTreeMap::from([(9, 1000.0)]);
    let repeating = Request::tokens([BOS]).sampling(Sampling { bias, ..Sampling::greedy() }).max_tokens(100);
    let (_, [drafted, accepted]) = reply(&mut engine, &repeating);
    assert!(accepted == drafted && accepted > 60, "{accepted} of {drafted}");
    for _ in 0..2 {
        assert_eq!(reply(&mut engine, &dictate("abcdefghijklmnopqrstuvwxyz")).1, [0, 0]);
    }
}

#[test]
fn the_plan_counts_the_draft_model() {
    let tiny = || Model::synthetic("tiny:f32").unwrap();
    let part = |options| MemoryPlan::new(&tiny(), &options).unwrap().devices().remove(0);
    let (alone, drafted) = (part(options()), part(options().draft_model(tiny())));
    assert_eq!([drafted.weight_bytes, drafted.cache_bytes], [2 * alone.weight_bytes, 2 * alone.cache_bytes]);
    assert_eq!(
        part(options().draft_model(tiny()).speculation(Speculation::Off)).weight_bytes,
        alone.weight_bytes
    );
}

#[test]
fn drafters_that_cannot_serve_are_refused_with_the_reason() {
    let tiny = || Model::synthetic("tiny:f32").unwrap();
    let other = Model::open(format!("{FIXTURES}/llama.gguf")).unwrap();
    for (options, cause) in [
        (options().speculation(Speculation::DraftModel), "no draft model"),
        (options().speculation(Speculation::Head), "has no drafting head"),
        (options().speculation(Speculation::Head).draft_model(tiny()), "a whole model"),
        (options().draft_model(other), "vocabularies differ: it has 40 tokens"),
    ] {
        let message = Engine::new(&tiny(), options).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
