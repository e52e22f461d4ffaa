//! Writes a case's batches as a scheduler would.

use std::collections::BTreeMap;

use gruffle_core::{
    Batch, Executable, Extras, HeadStep, Limits, Outputs, PAGE_TOKENS, Program, ProgramBuilder, Result,
    SampleParams, Slots, Span, Token, Value, Want,
};

use crate::data::Random;

/// A few step sizes, far enough apart to reach each of a back end's matmul kernels.
pub const SOME_TOKENS: &[usize] = &[1, 2, 7, 13, 30, 50, 90, 131];
/// Step sizes on both sides of every likely tile edge and dispatch threshold.
pub const ALL_TOKENS: &[usize] = &[
    1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 97, 128, 129, 192, 193, 256, 257, 600,
];

/// A program and the batches to run on it.
pub struct Scenario {
    pub program: Program,
    pub limits: Limits,
    pub batches: Vec<Batch>,
    /// The steps of the program's head that come before the batch of each index.
    pub head_steps: BTreeMap<usize, Vec<HeadStep>>,
    /// How often to run all the batches.
    pub plays: usize,
}

impl Scenario {
    /// Runs the batches, with as many in flight as the back end allows. As under a scheduler, a batch with masks or
    /// with a head's drafts starts before its draws are known.
    pub fn play(&self, executable: &mut dyn Executable) -> Result<Vec<Outputs>> {
        let mut outputs = Vec::new();
        let mut in_flight = 0;
        for (index, batch) in self.batches.iter().enumerate() {
            let head_steps = self.head_steps.get(&index);
            if let Some(steps) = head_steps {
                executable.submit_head(steps)?;
                if !steps.iter().any(|step| wants_logits(&step.batch)) {
                    executable.start_forward(&without_parameters(batch))?;
                }
                outputs.push(executable.collect()?);
            } else if batch.draws().any(|draw| draw.mask.is_some()) {
                executable.start_forward(&without_parameters(batch))?;
            }
            executable.submit(batch)?;
            in_flight += 1;
            let next = index + 1;
            let drain =
                wants_logits(batch) || next == self.batches.len() || self.head_steps.contains_key(&next);
            while in_flight >= if drain { 1 } else { executable.queue_depth() } {
                outputs.push(executable.collect()?);
                in_flight -= 1;
            }
        }
        Ok(outputs)
    }
}

fn wants_logits(batch: &Batch) -> bool {
    batch.spans.iter().any(|span| matches!(span.want, Want::Logits(_)))
}

fn without_parameters(batch: &Batch) -> Batch {
    let mut batch = batch.clone();
    for span in batch.spans.iter_mut().filter(|span| !span.draws().is_empty()) {
        span.want = Want::Tokens(vec![SampleParams::GREEDY; span.outputs()]);
    }
    batch
}

/// A program that returns the output rows of `result`.
pub fn program(mut builder: ProgramBuilder, result: Value) -> Program {
    let logits = builder.select_outputs(result);
    builder.finish(logits)
}

/// One step of each size, of fresh sequences that want all their rows.
pub fn steps(random: &mut Random, program: Program, sizes: &[usize]) -> Scenario {
    let mut script = Script::new(random, program);
    for &tokens in sizes {
        let mut sequence = Sequence::default();
        script.all(&mut sequence, tokens).step().release(sequence);
    }
    script.finish()
}

/// How far a sequence has come.
#[derive(Clone, Default)]
pub struct Sequence {
    position: usize,
    pages: Vec<u32>,
    slot: Option<u32>,
    /// The slot that the sequence's next span starts from, if that is not its own.
    origin: Option<u32>,
    long_rope: bool,
    /// How many of the last span's drafts have not been taken back.
    drafts: usize,
}

impl Sequence {
    /// A sequence that has filled these pages.
    pub fn after(pages: Vec<u32>) -> Self {
        Self { position: pages.len() * PAGE_TOKENS, pages, ..Self::default() }
    }

    /// A new sequence that takes LongRoPE's long factors.
    pub fn long() -> Self {
        Self { long_rope: true, ..Self::default() }
    }

    /// How many tokens the sequence has.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Takes back all but so many of the last span's drafts.
    pub fn accept(&mut self, drafts: usize) {
        self.position -= self.drafts - drafts;
        self.drafts = drafts;
    }

    /// The sequence as a head sees it that runs so many positions before its end.
    pub fn for_head(&self, back: usize) -> Self {
        Self { position: self.position - back, drafts: 0, ..self.clone() }
    }

    /// A sequence that goes on from this one's recurrent state, in a slot of its own.
    pub fn fork(&self) -> Self {
        Self { slot: None, origin: self.slot, ..self.clone() }
    }
}

pub struct Script<'a> {
    pub random: &'a mut Random,
    program: Program,
    batches: Vec<Batch>,
    head_steps: BTreeMap<usize, Vec<HeadStep>>,
    spans: Vec<Span>,
    pages: u32,
    released: Vec<u32>,
    slots: u32,
    released_slots: Vec<u32>,
}

impl<'a> Script<'a> {
    pub fn new(random: &'a mut Random, program: Program) -> Self {
        Self {
            random,
            program,
            batches: Vec::new(),
            head_steps: BTreeMap::new(),
            spans: Vec::new(),
            pages: 0,
            released: Vec::new(),
            slots: 0,
            released_slots: Vec::new(),
        }
    }

    /// Adds a span of the given tokens to the step.
    pub fn span_of(&mut self, sequence: &mut Sequence, tokens: Vec<Token>, want: Want) -> &mut Self {
        let position = sequence.position;
        sequence.position += tokens.len();
        while sequence.pages.len() * PAGE_TOKENS < sequence.position {
            sequence.pages.push(self.released.pop().unwrap_or_else(|| {
                self.pages += 1;
                self.pages - 1
            }));
        }
        let to = *sequence.slot.get_or_insert_with(|| {
            self.released_slots.pop().unwrap_or_else(|| {
                self.slots += 1;
                self.slots - 1
            })
        });
        let accepted = std::mem::take(&mut sequence.drafts);
        let slots = Slots { from: sequence.origin.take().unwrap_or(to), accepted, to };
        self.spans.push(Span {
            tokens,
            position,
            pages: sequence.pages.clone(),
            window_pages: Vec::new(),
            slots,
            long_rope: sequence.long_rope,
            drafts: 0,
            want,
            extras: Default::default(),
        });
        self
    }

    /// Adds a span of random tokens.
    pub fn span(&mut self, sequence: &mut Sequence, tokens: usize, want: Want) -> &mut Self {
        let vocabulary = self.program.vocabulary();
        let tokens = (0..tokens).map(|_| Token::Id(self.random.below(vocabulary) as u32)).collect();
        self.span_of(sequence, tokens, want)
    }

    /// Adds a span that wants all its rows.
    pub fn all(&mut self, sequence: &mut Sequence, tokens: usize) -> &mut Self {
        self.span(sequence, tokens, Want::Logits(tokens))
    }

    /// Makes the last so many tokens of the newest span, which is this sequence's, drafts.
    pub fn drafts(&mut self, sequence: &mut Sequence, drafts: usize) -> &mut Self {
        sequence.drafts = drafts;
        self.spans.last_mut().expect("the step has a span").drafts = drafts;
        self
    }

    /// Gives the newest span its extras.
    pub fn extras(&mut self, extras: Extras) -> &mut Self {
        self.spans.last_mut().expect("the step has a span").extras = extras;
        self
    }

    /// Ends the step.
    pub fn step(&mut self) -> &mut Self {
        self.batches.push(Batch { spans: std::mem::take(&mut self.spans) });
        self
    }

    /// Ends a step of the program's head, whose spans take these rows of the last step's hidden states.
    pub fn head_step(&mut self, hidden_rows: Vec<usize>) -> &mut Self {
        let batch = Batch { spans: std::mem::take(&mut self.spans) };
        self.head_steps.entry(self.batches.len()).or_default().push(HeadStep { batch, hidden_rows });
        self
    }

    fn all_spans(&mut self) -> impl Iterator<Item = &mut Span> {
        let of_head = self.head_steps.values_mut().flatten().map(|step| &mut step.batch);
        self.batches.iter_mut().chain(of_head).flat_map(|batch| &mut batch.spans)
    }

    /// Lets later sequences take this one's pages and slot, with what it left in them.
    pub fn release(&mut self, sequence: Sequence) {
        self.released.extend(sequence.pages);
        self.released_slots.extend(sequence.slot);
    }

    /// Fills pages in a step of their own, for [`Self::deep`].
    pub fn filled_pages(&mut self, count: usize) -> Vec<u32> {
        let mut sequences = vec![Sequence::default(); count];
        sequences.iter_mut().for_each(|sequence| _ = self.span(sequence, PAGE_TOKENS, Want::Nothing));
        self.step();
        sequences.iter().map(|sequence| sequence.pages[0]).collect()
    }

    /// A sequence at `position`, whose past is drawn from `filled` pages. Getting there token by token would
    /// take the reference quadratic time.
    pub fn deep(&mut self, filled: &[u32], position: usize) -> Sequence {
        let pages = (0..position / PAGE_TOKENS).map(|_| filled[self.random.below(filled.len())]).collect();
        let mut sequence = Sequence::after(pages);
        if sequence.position < position {
            let mut last_page = Sequence::default();
            self.span(&mut last_page, position % PAGE_TOKENS, Want::Nothing).step();
            sequence = Sequence { position, pages: [sequence.pages, last_page.pages].concat(), ..last_page };
        }
        sequence
    }

    /// Numbers the pages anew for layers with a window, and returns how many those have. What has left the
    /// window is given a page that nothing writes.
    fn number_window_pages(&mut self, window: usize) -> usize {
        let mut numbers: Vec<u32> = (0..=self.pages).collect();
        self.random.shuffle(&mut numbers);
        let unwritten = numbers[self.pages as usize];
        for span in self.all_spans() {
            span.window_pages = span.pages.iter().map(|&page| numbers[page as usize]).collect();
            let passed = (span.position + 1).saturating_sub(window) / PAGE_TOKENS;
            span.window_pages[..passed].fill(unwritten);
        }
        numbers.len()
    }

    /// Shuffles the page numbers, and sets the tightest limits that hold the batches.
    pub fn finish(mut self) -> Scenario {
        let mut shuffled: Vec<u32> = (0..self.pages).collect();
        self.random.shuffle(&mut shuffled);
        self.all_spans().flat_map(|span| &mut span.pages).for_each(|page| *page = shuffled[*page as usize]);
        let window_pages = self.program.window().map_or(0, |window| self.number_window_pages(window));
        let largest = |count: fn(&Span) -> usize| {
            self.batches.iter().map(|batch| batch.spans.iter().map(count).sum()).max().unwrap_or(0)
        };
        let spans = || self.batches.iter().flat_map(|batch| &batch.spans);
        let limits = Limits {
            tokens: largest(|span| span.tokens.len()),
            sequences: largest(|_| 1),
            outputs: largest(Span::outputs),
            context: spans().map(Span::end).max().unwrap_or(0),
            pages: shuffled.len(),
            window_pages,
            slots: self.slots as usize,
            adjustments: largest(|span| span.draws().iter().map(|draw| draw.adjustments.len()).sum()),
            drafts: spans().map(|span| span.drafts).max().unwrap_or(0),
        };
        Scenario {
            program: self.program,
            limits,
            batches: self.batches,
            head_steps: self.head_steps,
            plays: 2,
        }
    }
}
