//! What all handlers share, and the way from a [`Job`] to the engine.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, mpsc};

use axum::http::StatusCode;
use gruffle::{EncodeOptions, Engine, Error, Grammar, GrammarCompiler, Request, Tokenizer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::answer::{Answer, Head, now};
use crate::chat::{Dialect, Parser};
use crate::error::{ApiError, Result, demand};
use crate::job::{Format, Input, Job, Prompt, PromptPart, ShownTokens};
use crate::metrics::Metrics;
use crate::settings::Settings;
use crate::worker::{Order, Updates, Worker};

const MAX_SEQUENCES: usize = 64;

pub struct Service {
    pub settings: Settings,
    pub tokenizer: Arc<Tokenizer>,
    pub metrics: Arc<Metrics>,
    pub context: usize,
    pub slots: usize,
    pub started: u64,
    /// Or why there can be no chats.
    dialect: Result<Dialect>,
    grammars: OnceLock<Result<GrammarCompiler>>,
    /// One for each sequence that is being prepared, waits or runs.
    places: Arc<Semaphore>,
    orders: mpsc::Sender<Order>,
}

impl Service {
    pub fn new(engine: Engine, settings: Settings) -> (Self, Worker) {
        let (tokenizer, slots) = (Arc::clone(engine.tokenizer()), engine.occupancy().sequences);
        let dialect = match engine.chat_template() {
            Ok(template) => Ok(Dialect::new(template.clone(), Arc::clone(&tokenizer))),
            Err(error) => {
                Err(ApiError::invalid(format!("{error}: give the server one with --chat-template-file")))
            }
        };
        let (metrics, (orders, inbox)) = (Arc::new(Metrics::new()), mpsc::channel());
        let service = Self {
            places: Arc::new(Semaphore::new(slots + settings.queue)),
            settings,
            tokenizer,
            metrics: Arc::clone(&metrics),
            context: engine.context(),
            slots,
            started: now(),
            dialect,
            grammars: OnceLock::new(),
            orders,
        };
        (service, Worker::new(engine, inbox, metrics))
    }

    pub fn dialect(&self) -> Result<&Dialect> {
        self.dialect.as_ref().map_err(Clone::clone)
    }

    /// Returns once the engine has accepted the job. Dropping the updates cancels it.
    pub async fn start(self: &Arc<Self>, job: Job) -> Result<(Answer, Updates)> {
        self.check(&job)?;
        let (places, service) = (self.take_places(job.sequences())?, Arc::clone(self));
        let (places, (requests, answer)) = off_thread(move || Ok((places, service.prepare(job)?))).await?;
        let ((accepted, verdict), (sender, updates)) =
            (oneshot::channel(), tokio::sync::mpsc::unbounded_channel());
        let order = Order { requests, places, accepted, updates: sender };
        self.orders.send(order).map_err(|_| ApiError::engine_stopped())?;
        verdict.await.map_err(|_| ApiError::engine_stopped())??;
        Ok((answer, updates))
    }

    /// Runs work that needs no engine but may take a while, under the same bound as jobs.
    pub async fn compute<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let place = self.take_places(1)?;
        off_thread(move || work(&self).inspect(|_| drop(place))).await
    }

    /// Waits until every job has ended.
    pub async fn drain(&self) {
        drop(self.places.acquire_many(self.capacity() as u32).await);
    }

    fn capacity(&self) -> usize {
        self.slots + self.settings.queue
    }

    fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full: try again shortly");
        Arc::clone(&self.places).try_acquire_many_owned(count as u32).map_err(full)
    }

    fn check(&self, job: &Job) -> Result<()> {
        let (count, most) = (job.sequences(), MAX_SEQUENCES.min(self.capacity()));
        demand(
            (1..=most).contains(&count),
            format!("n times the prompts is {count}, but must be from 1 to {most}"),
        )?;
        job.check()
    }

    fn prepare(&self, mut job: Job) -> Result<(Vec<Request>, Answer)> {
        for (text, bias) in &job.text_biases {
            for token in
                self.encode_text(text, EncodeOptions::default().add_special(false).parse_special(false))?
            {
                *job.sampling.bias.entry(token).or_default() += bias;
            }
        }
        let (prompts, source, parser, mut spelled) = match &job.input {
            Input::Chat(chat) => {
                let turn = self.dialect()?.turn(chat, &job.format)?;
                (vec![turn.prompt], turn.grammar, turn.parser.stream_calls(job.stream), turn.markers)
            }
            Input::Prompts(prompts) => {
                let source = match &job.format {
                    Format::Text => None,
                    Format::Schema(schema) => {
                        Some(format!("start: {}", GrammarCompiler::json_expression(schema.clone())))
                    }
                    Format::Grammar(source) => Some(source.clone()),
                };
                let prompts =
                    prompts.iter().map(|prompt| self.encode(prompt, job.adds_bos)).collect::<Result<_>>()?;
                (prompts, source, Parser::plain(), Vec::new())
            }
        };
        spelled.extend(self.shown_tokens(&job.shown_tokens)?);
        // The engine checks this too, but only once each answer has its copy of the prompt.
        prompts.iter().try_for_each(|prompt| Error::unless_within(prompt.len(), self.context))?;
        let grammar = source.map(|source| self.compile(&source)).transpose()?;
        let request = |prompt: &Vec<u32>, index: usize| {
            let mut sampling = job.sampling.clone();
            sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(index as u64));
            let mut request = Request::tokens(prompt.clone()).sampling(sampling).spell_out(spelled.clone());
            request = request.max_tokens(job.max_tokens.or(self.settings.max_tokens).unwrap_or(usize::MAX));
            request = request.cache_salt(&job.cache_salt).prefix_reuse(job.reuses_prefix);
            request = request.stop_tokens(job.stop_tokens.iter().copied());
            request = job.stops.iter().fold(request, Request::stop);
            request = grammar.clone().into_iter().fold(request, Request::grammar);
            request =
                job.logprobs.filter(|_| job.score_prompt).into_iter().fold(request, Request::prompt_logprobs);
            job.logprobs.into_iter().fold(request, Request::logprobs)
        };
        let requests =
            prompts.iter().flat_map(|prompt| (0..job.answers).map(|index| request(prompt, index))).collect();
        let head = Head::new(self.settings.model.clone(), Arc::clone(&self.tokenizer));
        Ok((requests, Answer::new(head, prompts, job.answers, job.stops, &parser)))
    }

    fn encode(&self, prompt: &Prompt, adds_bos: bool) -> Result<Vec<u32>> {
        let options = |is_first: bool| EncodeOptions::default().add_special(adds_bos && is_first);
        match prompt {
            Prompt::Text(text) => self.encode_text(text, options(true)),
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Mixed(parts) => {
                let mut tokens = Vec::new();
                for (index, part) in parts.iter().enumerate() {
                    match part {
                        PromptPart::Text(text) => tokens.extend(self.encode_text(text, options(index == 0))?),
                        PromptPart::Token(token) => tokens.push(*token),
                    }
                }
                Ok(tokens)
            }
        }
    }

    fn encode_text(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_with(text, options).map_err(Error::from)?)
    }

    /// The control tokens that a request wants to see in the answer's text.
    fn shown_tokens(&self, shown: &ShownTokens) -> Result<Vec<u32>> {
        let mut tokens = BTreeSet::new();
        match shown {
            ShownTokens::All => tokens.extend(0..self.tokenizer.vocabulary_size() as u32),
            ShownTokens::Named(spellings) => {
                for spelling in spellings {
                    tokens.extend(self.encode_text(spelling, EncodeOptions::default().add_special(false))?);
                }
            }
        }
        Ok(tokens.into_iter().filter(|&token| self.tokenizer.piece(token).is_empty()).collect())
    }

    fn compile(&self, source: &str) -> Result<Grammar> {
        let compiler = self.grammars.get_or_init(|| Ok(GrammarCompiler::new(&self.tokenizer)?));
        Ok(compiler.as_ref().map_err(Clone::clone)?.gbnf_or_lark(source)?)
    }
}

/// Keeps templates, the tokenizer and grammars from holding up other clients' streams.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let crashed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed on this request");
    tokio::task::spawn_blocking(work).await.map_err(crashed)?
}
