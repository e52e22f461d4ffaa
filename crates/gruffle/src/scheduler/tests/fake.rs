//! A back end whose logits are a hash of all that its cache holds for a sequence, so that a wrong page, a
//! stale row or a wrong input changes the text. It panics on anything that a real one may trust.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use gruffle_core::{
    Attention, Batch, Error, Executable, Head, HeadKind, HeadStep, Limits, LongRope, Outputs, PAGE_TOKENS,
    Paging, Pairing, PassResults, Program, ProgramBuilder, Result, Rope, Span, Tensor, TensorType, Token,
    Value, Want,
};

pub const VOCABULARY: usize = 8;
/// What a row holds once a step that failed has written it.
const RUBBISH: u32 = u32::MAX;

pub fn program(window: Option<usize>, recurrent: bool, original_context: Option<usize>) -> Program {
    let (b, logits) = model(window, recurrent, original_context);
    b.finish(logits)
}

pub fn with_head(
    window: Option<usize>,
    recurrent: bool,
    original_context: Option<usize>,
    kind: HeadKind,
) -> Program {
    let (mut b, logits) = model(window, recurrent, original_context);
    let input = b.input(VOCABULARY);
    let [model, own] = [logits, b.select_outputs(input)].map(|logits| PassResults { logits, hidden: logits });
    b.finish_with_head(Head { first_op: input.0, kind, model, own })
}

fn model(window: Option<usize>, recurrent: bool, original_context: Option<usize>) -> (ProgramBuilder, Value) {
    let zeros =
        |name, rows| Tensor::new(name, &[VOCABULARY, rows], TensorType::F32, vec![0; 4 * VOCABULARY * rows]);
    let (mut b, table) = (ProgramBuilder::default(), zeros("table", VOCABULARY));
    let x = b.embed(&table);
    let x = if recurrent { b.conv(x, &table, &zeros("bias", 1)) } else { x };
    let long = original_context.map(|original_context| LongRope { original_context, frequencies: vec![] });
    let rope = Rope { long, ..Rope::new(VOCABULARY, vec![], Pairing::Halves) };
    let x = b.rope(x, &rope);
    let x = b.attention(x, x, x, Attention { window, ..Attention::new(1, 1, VOCABULARY) });
    let logits = b.select_outputs(x);
    (b, logits)
}

/// A hash of each prefix of `tokens` but the empty one.
fn digests(tokens: &[u32], long_rope: bool) -> Vec<u64> {
    let add = |digest: &mut u64, &token: &u32| {
        *digest = (digest.rotate_left(23) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some(*digest)
    };
    tokens.iter().scan(1 + u64::from(long_rope), add).collect()
}

pub fn logits(tokens: &[u32], long_rope: bool) -> Vec<f32> {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    if long_rope {
        hasher.write_u8(1);
    }
    hasher.finish().to_le_bytes().map(|byte| f32::from(byte) / 64.0 - 2.0).to_vec()
}

/// What a test can see of the back end, and change, while a scheduler owns it.
#[derive(Default)]
pub struct Log {
    pub batches: Vec<Batch>,
    pub fail_next_collect: bool,
    pub fail_next_head: bool,
    /// If set, a decode step takes whole tiles of so many sequences, once there are enough for one.
    pub tile: Option<usize>,
    /// A step fails if it computes the last of these tokens after the others.
    pub overflows: Vec<Vec<u32>>,
}

pub struct Fake {
    limits: Limits,
    depth: usize,
    program: Program,
    /// Each row's position and token, and whether it was computed with LongRoPE's long factors.
    cache: HashMap<usize, (usize, u32, bool)>,
    /// For each row of the window's pages, a hash of its token and all before it.
    window_cache: Vec<u64>,
    /// The tokens that each slot has taken in, and the drafts that it has recorded.
    states: HashMap<u32, [Vec<u32>; 2]>,
    drawn: Vec<u32>,
    /// For each output row of the last step, the tokens that its hidden state stands for.
    hidden: Vec<Vec<u32>>,
    queue: VecDeque<Result<Outputs>>,
    /// The batch whose forward pass has been started, and whether that was behind a step that failed.
    started: Option<(Batch, bool)>,
    log: Arc<Mutex<Log>>,
}

impl Fake {
    pub fn new(program: &Program, limits: Limits, depth: usize, log: Arc<Mutex<Log>>) -> Self {
        Self {
            limits,
            depth,
            program: program.clone(),
            cache: HashMap::new(),
            window_cache: vec![0; limits.window_pages * PAGE_TOKENS],
            states: HashMap::new(),
            drawn: Vec::new(),
            hidden: Vec::new(),
            queue: VecDeque::new(),
            started: None,
            log,
        }
    }

    /// None if it overflows.
    fn compute(&mut self, batch: &Batch) -> Option<Outputs> {
        let mut outputs = Outputs::default();
        for span in &batch.spans {
            self.store(span);
            let tokens = self.read(span);
            let overflows = |prefix: &Vec<u32>| prefix.len() > span.position && tokens.starts_with(prefix);
            if self.log.lock().unwrap().overflows.iter().any(overflows) {
                return None;
            }
            self.slide_window(span, &tokens);
            if self.limits.slots > 0 {
                if span.position > 0 {
                    let [taken, recorded] = &self.states[&span.slots.from];
                    assert_eq!([taken, &recorded[..span.slots.accepted]].concat(), tokens[..span.position]);
                }
                let (taken, recorded) = tokens.split_at(span.end() - span.drafts);
                self.states.insert(span.slots.to, [taken.to_vec(), recorded.to_vec()]);
            }
            self.hidden
                .extend((span.end() - span.outputs()..span.end()).map(|last| tokens[..=last].to_vec()));
            let rows = (span.end() - span.outputs()..span.end())
                .map(|last| logits(&tokens[..=last], span.long_rope));
            match &span.want {
                Want::Token(_) | Want::Tokens(_) => {
                    let inputs = &tokens[span.end() - span.outputs()..];
                    for ((params, mut row), &input) in span.draws().iter().zip(rows).zip(inputs) {
                        gruffle_core::host::draw(params, &mut row, input, &mut outputs);
                    }
                }
                _ => outputs.logits.extend(rows.flatten()),
            }
        }
        Some(outputs)
    }

    fn store(&mut self, span: &Span) {
        for (position, token) in (span.position..).zip(&span.tokens) {
            let id = match *token {
                Token::Id(id) => id,
                Token::Sampled(index) => self.drawn[index],
            };
            self.cache.insert(span.cache_row(Paging::Whole, position), (position, id, span.long_rope));
        }
    }

    fn read(&self, span: &Span) -> Vec<u32> {
        let token = |position| {
            let (stored_at, token, long_rope) = self.cache[&span.cache_row(Paging::Whole, position)];
            assert!(stored_at == position && token != RUBBISH && long_rope == span.long_rope);
            token
        };
        (0..span.end()).map(token).collect()
    }

    /// Each row that the span sees must have been computed from the very same tokens.
    fn slide_window(&mut self, span: &Span, tokens: &[u32]) {
        let Some(first_seen) = self.first_in_window(span) else { return };
        let (digests, row) =
            (digests(tokens, span.long_rope), |position| span.cache_row(Paging::Window, position));
        (span.position..span.end()).for_each(|position| self.window_cache[row(position)] = digests[position]);
        let lost =
            (first_seen..span.end()).find(|&position| self.window_cache[row(position)] != digests[position]);
        assert_eq!(lost, None, "a position in the window was overwritten or never computed");
    }

    fn first_in_window(&self, span: &Span) -> Option<usize> {
        self.program.window().map(|_| self.program.caches()[0].first_seen(span.position))
    }

    /// Ruins all that a step may write.
    fn spoil(&mut self, batch: &Batch) {
        for (span, position) in batch.positions() {
            self.cache.insert(span.cache_row(Paging::Whole, position), (position, RUBBISH, false));
            self.states.remove(&span.slots.to);
            if self.program.window().is_some() {
                self.window_cache[span.cache_row(Paging::Window, position)] = 0;
            }
        }
    }

    fn assert_written_pages_are_private(&self, batch: &Batch, paging: Paging) {
        let pages_from =
            |span: &'_ Span, position: usize| span.table(paging)[position / PAGE_TOKENS..].to_vec();
        let first_seen = |span| self.first_in_window(span).filter(|_| paging == Paging::Window).unwrap_or(0);
        let seen: Vec<_> = batch.spans.iter().flat_map(|span| pages_from(span, first_seen(span))).collect();
        for page in batch.spans.iter().flat_map(|span| pages_from(span, span.position)) {
            let users = seen.iter().filter(|&&other| other == page).count();
            assert_eq!(users, 1, "page {page} of {paging:?} is shared and written");
        }
    }
}

impl Executable for Fake {
    fn queue_depth(&self) -> usize {
        self.depth
    }

    fn start_forward(&mut self, batch: &Batch) -> Result<()> {
        assert!(self.queue.len() < self.depth && self.started.is_none());
        // A head that fails leaves wrong drafts, which spoil nothing.
        let has_overflow = self.queue.iter().any(|step| matches!(step, Err(Error::AttentionRange)));
        self.started = Some((batch.clone(), has_overflow));
        Ok(())
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let (started, was_behind_failure) = self.started.take().unwrap_or_else(|| (batch.clone(), false));
        let forward = |span: &Span| Span { want: Want::Logits(span.outputs()), ..span.clone() };
        assert!(started.spans.iter().map(forward).eq(batch.spans.iter().map(forward)));
        assert!(
            self.queue.len() < self.depth && self.queue.iter().flatten().all(|step| step.logits.is_empty())
        );
        batch.check(&self.program, &self.limits, self.drawn.len()).unwrap();
        self.assert_written_pages_are_private(batch, Paging::Whole);
        if self.program.window().is_some() {
            self.assert_written_pages_are_private(batch, Paging::Window);
        }
        // A step behind one that failed has rubbish to work on, and need not notice.
        let is_behind_failure = was_behind_failure || self.queue.iter().any(Result::is_err);
        self.hidden.clear();
        let computed = if is_behind_failure { None } else { self.compute(batch) };
        let overflowed = computed.is_none() && !is_behind_failure;
        let outputs = computed.unwrap_or_else(|| {
            self.spoil(batch);
            self.hidden.clear();
            Outputs { tokens: batch.draws().map(|_| 0).collect(), ..Outputs::default() }
        });
        self.drawn = outputs.tokens.clone();
        self.queue.push_back(if overflowed { Err(Error::AttentionRange) } else { Ok(outputs) });
        self.log.lock().unwrap().batches.push(batch.clone());
        Ok(())
    }

    /// The head has the model's logits, but for every third position.
    fn submit_head(&mut self, steps: &[HeadStep]) -> Result<()> {
        assert!(self.queue.is_empty() && self.started.is_none());
        HeadStep::check_all(steps, &self.program, &self.limits, self.hidden.len()).unwrap();
        if std::mem::take(&mut self.log.lock().unwrap().fail_next_head) {
            self.drawn = steps.iter().flat_map(|step| step.batch.draws()).map(|_| 0).collect();
            self.queue.push_back(Err(Error::NonFiniteLogits));
            return Ok(());
        }
        let mut outputs = Outputs::default();
        for (index, HeadStep { batch, hidden_rows }) in steps.iter().enumerate() {
            if self.program.head().is_some_and(|head| head.kind == HeadKind::OwnCache) {
                self.assert_written_pages_are_private(batch, Paging::Whole);
            }
            let before = std::mem::take(&mut self.hidden);
            for (span, &row) in batch.spans.iter().zip(hidden_rows) {
                if index == 0 {
                    let last = Span { position: before[row].len() - 1, ..span.clone() };
                    assert_eq!(self.read(&last), before[row], "the hidden state is another sequence's");
                }
                let input = match span.tokens[0] {
                    Token::Id(id) => id,
                    Token::Sampled(index) => outputs.tokens[index],
                };
                let text = [&before[row][..], &[input]].concat();
                let mut row = logits(&text, span.long_rope ^ text.len().is_multiple_of(3));
                gruffle_core::host::draw(&span.draws()[0], &mut row, input, &mut outputs);
                self.hidden.push(text);
            }
        }
        self.drawn = outputs.tokens.clone();
        self.queue.push_back(Ok(outputs));
        Ok(())
    }

    fn decode_batch(&self, ready: usize) -> usize {
        self.log.lock().unwrap().tile.filter(|&tile| ready > tile).map_or(ready, |tile| ready / tile * tile)
    }

    fn collect(&mut self) -> Result<Outputs> {
        let outputs = self.queue.pop_front().expect("a step was submitted");
        match std::mem::take(&mut self.log.lock().unwrap().fail_next_collect) {
            true => Err(Error::Device("the device is gone".into())),
            false => outputs,
        }
    }

    fn memory(&self) -> usize {
        self.cache.len()
    }
}
