//! Running a split's steps.

use std::collections::{BTreeMap, HashMap};
use std::{panic, thread};

use super::{Course, Home, Hop, Sharing, Split};
use crate::host::{Forward, HostExecutable};
use crate::{Batch, Executable, Limits, Outputs, Program, Result, Token, Value};

/// A batch that has been checked against the limits, and whose tokens are all known.
pub struct Step<'a> {
    batch: Batch,
    tokens: &'a [u32],
    course: Course,
}

impl Step<'_> {
    /// It has no [`Token::Sampled`].
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// The id of each row.
    pub fn tokens(&self) -> &[u32] {
        self.tokens
    }

    /// Whose legs are run.
    pub fn course(&self) -> Course {
        self.course
    }
}

/// The values on their way between devices, each as its rows without padding.
#[derive(Default)]
pub struct Mail {
    posted: HashMap<Value, Vec<f32>>,
    spare: Vec<Vec<f32>>,
}

impl Mail {
    /// An empty place for a value.
    pub fn post(&mut self, value: Value) -> &mut Vec<f32> {
        let numbers = self.posted.entry(value).or_insert_with(|| self.spare.pop().unwrap_or_default());
        numbers.clear();
        numbers
    }

    /// What an earlier leg has posted.
    pub fn read(&self, value: Value) -> &[f32] {
        &self.posted[&value]
    }
}

/// A share on its device.
pub trait Runner: Send {
    /// Starts a step, and forgets any that was not finished.
    fn begin(&mut self, step: &Step) -> Result<()>;

    /// Runs the leg with this index in the step's course.
    fn run(&mut self, step: &Step, leg: usize, mail: &mut Mail) -> Result<()>;

    /// Ends the step. Only the share that computes the logits has outputs.
    fn finish(&mut self, step: &Step) -> Result<Option<Outputs>>;

    /// Bytes allocated on its device.
    fn memory(&self) -> usize;
}

struct Relay {
    runners: BTreeMap<Home, Box<dyn Runner>>,
    hops: [Vec<Hop>; 2],
    long_from: usize,
    mail: Mail,
}

impl Split {
    /// Loads each share on the back end of its home, all at once.
    pub fn load<'a>(
        &self,
        backend: impl Fn(Home) -> &'a dyn Sharing,
        limits: Limits,
    ) -> Result<Box<dyn Executable>> {
        let runners = thread::scope(|scope| {
            let start = |(&home, share)| {
                let backend = backend(home);
                scope.spawn(move || Ok((home, backend.load_share(share, limits)?)))
            };
            let loading = Vec::from_iter(self.shares.iter().map(start)).into_iter();
            loading
                .map(|load| load.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
                .collect::<Result<_>>()
        })?;
        let (hops, long_from) = (self.hops.clone(), self.long_from);
        let relay = Relay { runners, hops, long_from, mail: Mail::default() };
        Ok(Box::new(HostExecutable::new(relay, &self.program, limits, 1)))
    }
}

impl Forward for Relay {
    fn outputs(&mut self, _: &Program, batch: &Batch, tokens: &[u32]) -> Result<Outputs> {
        let course = if tokens.len() < self.long_from { Course::Short } else { Course::Long };
        let mut step = Step { batch: batch.clone(), tokens, course };
        let inputs = step.batch.spans.iter_mut().flat_map(|span| &mut span.tokens);
        inputs.zip(tokens).for_each(|(input, &id)| *input = Token::Id(id));

        self.runners.values_mut().try_for_each(|runner| runner.begin(&step))?;
        for Hop { home, leg, spent } in &self.hops[course as usize] {
            self.runners.get_mut(home).expect("each home has a share").run(&step, *leg, &mut self.mail)?;
            let Mail { posted, spare } = &mut self.mail;
            spare.extend(spent.iter().filter_map(|value| posted.remove(value)));
        }
        let mut outputs = None;
        for runner in self.runners.values_mut() {
            outputs = runner.finish(&step)?.or(outputs);
        }
        Ok(outputs.expect("a share has the logits"))
    }

    fn memory(&self) -> usize {
        self.runners.values().map(|runner| runner.memory()).sum()
    }
}
