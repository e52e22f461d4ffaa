//! A model that overflows its cache on one token.

use std::collections::HashMap;

use super::recurrent::{request, text};
use super::{File, cpu, floats};
use crate::{Engine, Error, FinishReason, Request, Sampling};

const FATAL: u32 = 39;

/// Only [`FATAL`] has a first element, which the first layer's values multiply by far too much.
fn engine(name: &str) -> Engine {
    let file = File::open(name);
    let matrix = |name: &str, element: &dyn Fn(usize, usize) -> f32| {
        let tensor = file.tensors.iter().find(|tensor| tensor.name == name).unwrap();
        let (columns, rows) = (tensor.columns(), tensor.rows());
        let values =
            Vec::from_iter((0..rows * columns).map(|index| element(index / columns, index % columns)));
        floats(name, &[columns, rows], &values)
    };
    let ordinary = |row: usize, column: usize| ((row * 7 + column * column) as f32).sin();
    let embeddings = matrix("token_embd.weight", &|row, column| match column {
        0 => f32::from(row as u32 == FATAL),
        _ => ordinary(row, column),
    });
    let values =
        matrix("blk.0.attn_v.weight", &|row, column| if column == 0 { 1e8 } else { ordinary(row, column) });
    Engine::new(&file.tensor(embeddings).tensor(values).model().unwrap(), cpu().sequences(3)).unwrap()
}

/// It neither has nor draws the fatal token.
fn sound(length: usize) -> Request {
    let prompt = Vec::from_iter(text(length, 1).iter().map(|token| token % FATAL));
    request(&prompt).sampling(Sampling { bias: [(FATAL, -1e4)].into(), ..Sampling::greedy() })
}

#[test]
fn only_the_request_that_overflows_fails() {
    for name in ["llama", "gemma3"] {
        let alone = [5, 150].map(|length| {
            Vec::from_iter(
                engine(name).generate(sound(length)).unwrap().filter_map(|update| update.unwrap().token),
            )
        });
        let mut engine = engine(name);
        let others = [5, 150].map(|length| engine.submit(sound(length)).unwrap());
        let mut updates = engine.step().unwrap();
        let guilty = engine.submit(request(&[3, FATAL, 4])).unwrap();
        while !engine.is_idle() {
            updates.extend(engine.step().unwrap());
        }
        let mut tokens = HashMap::<_, Vec<_>>::new();
        updates.iter().for_each(|update| tokens.entry(update.request).or_default().extend(update.token));
        assert_eq!(others.map(|id| tokens[&id].clone()), alone, "{name}");
        updates.retain(|update| update.failure.is_some());
        let [failed] = &updates[..] else { panic!("{updates:?}") };
        assert_eq!((failed.request, failed.finish.unwrap().reason), (guilty, FinishReason::Failed));
    }
}

#[test]
fn a_reply_a_score_and_a_lone_request_report_it_as_an_error() {
    let (mut engine, fatal) = (engine("llama"), [3, FATAL, 4]);
    let is_overflow =
        |error: Error| matches!(error, Error::Model(cause) if cause.contains("beyond the range"));
    assert!(is_overflow(engine.score(&fatal, 0, |_| Ok(())).unwrap_err()));
    engine.submit(request(&fatal)).unwrap();
    assert!(is_overflow(engine.step().unwrap_err()) && engine.is_idle());
    engine.submit(request(&fatal)).unwrap();
    assert_eq!(engine.advance().unwrap()[0].finish.unwrap().reason, FinishReason::Failed);

    engine.submit(sound(5)).unwrap();
    assert!(is_overflow(engine.generate(request(&fatal)).unwrap().text().unwrap_err()));
    assert!(!engine.is_idle());
}
