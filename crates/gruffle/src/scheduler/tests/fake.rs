//! A back end whose logits are a hash of all that its cache holds for a sequence, so that a wrong page, a
//! stale row or a wrong input changes the text. It panics on anything that a real one may trust.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use gruffle_core::{
    Batch, Error, Executable, Limits, Outputs, PAGE_TOKENS, Paging, Program, ProgramBuilder, Result, Span,
    Tensor, TensorType, Token, Want,
};

pub const VOCABULARY: usize = 8;

pub fn logits(tokens: &[u32]) -> Vec<f32> {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    hasher.finish().to_le_bytes().map(|byte| f32::from(byte) / 64.0 - 2.0).to_vec()
}

/// What a test can see of the back end, and change, while a scheduler owns it.
#[derive(Default)]
pub struct Log {
    pub batches: Vec<Batch>,
    pub fail_next_collect: bool,
}

pub struct Fake {
    limits: Limits,
    depth: usize,
    program: Program,
    /// Each row's position and token.
    cache: HashMap<usize, (usize, u32)>,
    /// The tokens that each slot has taken in.
    states: HashMap<u32, Vec<u32>>,
    drawn: Vec<u32>,
    queue: VecDeque<Outputs>,
    log: Arc<Mutex<Log>>,
}

impl Fake {
    pub fn new(limits: Limits, depth: usize, log: Arc<Mutex<Log>>) -> Self {
        let table = Tensor::new("table", &[VOCABULARY; 2], TensorType::F32, vec![0; 4 * VOCABULARY.pow(2)]);
        let mut builder = ProgramBuilder::default();
        let mut embedded = builder.embed(&table);
        if limits.slots > 0 {
            let bias = Tensor::new("bias", &[VOCABULARY], TensorType::F32, vec![0; 4 * VOCABULARY]);
            embedded = builder.conv(embedded, &table, &bias);
        }
        let result = builder.select_outputs(embedded);
        let (program, cache, queue) = (builder.finish(result), HashMap::new(), VecDeque::new());
        Self { limits, depth, program, cache, states: HashMap::new(), drawn: Vec::new(), queue, log }
    }

    fn store(&mut self, span: &Span) {
        for (position, token) in (span.position..).zip(&span.tokens) {
            let id = match *token {
                Token::Id(id) => id,
                Token::Sampled(index) => self.drawn[index],
            };
            self.cache.insert(span.cache_row(Paging::Whole, position), (position, id));
        }
    }

    fn read(&self, span: &Span) -> Vec<u32> {
        let token = |position| {
            let (stored_at, token) = self.cache[&span.cache_row(Paging::Whole, position)];
            assert_eq!(stored_at, position);
            token
        };
        (0..span.end()).map(token).collect()
    }
}

fn assert_written_pages_are_private(batch: &Batch) {
    for span in &batch.spans {
        for page in &span.pages[span.position / PAGE_TOKENS..] {
            let holders = batch.spans.iter().flat_map(|span| &span.pages).filter(|&other| other == page);
            assert_eq!(holders.count(), 1, "page {page} is shared and written");
        }
    }
}

impl Executable for Fake {
    fn queue_depth(&self) -> usize {
        self.depth
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        assert!(self.queue.len() < self.depth && self.queue.iter().all(|step| step.logits.is_empty()));
        batch.check(&self.program, &self.limits, self.drawn.len()).unwrap();
        assert_written_pages_are_private(batch);
        let mut outputs = Outputs::default();
        for span in &batch.spans {
            self.store(span);
            let tokens = self.read(span);
            if self.limits.slots > 0 {
                assert!(span.position == 0 || self.states[&span.slots.from] == tokens[..span.position]);
                self.states.insert(span.slots.to, tokens.clone());
            }
            let mut rows = (span.end() - span.outputs()..span.end()).map(|last| logits(&tokens[..=last]));
            match &span.want {
                Want::Token(draw) => {
                    outputs.tokens.push(draw.sample(&mut rows.next().unwrap(), tokens[span.end() - 1]));
                }
                _ => outputs.logits.extend(rows.flatten()),
            }
        }
        self.drawn = outputs.tokens.clone();
        self.queue.push_back(outputs);
        self.log.lock().unwrap().batches.push(batch.clone());
        Ok(())
    }

    fn collect(&mut self) -> Result<Outputs> {
        let outputs = self.queue.pop_front().expect("a step was submitted");
        match std::mem::take(&mut self.log.lock().unwrap().fail_next_collect) {
            true => Err(Error::NonFiniteLogits),
            false => Ok(outputs),
        }
    }

    fn memory(&self) -> usize {
        self.cache.len()
    }
}
