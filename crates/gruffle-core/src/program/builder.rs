//! Putting a program together, with its shapes checked.

use gruffle_gguf::Tensor;

use super::head::{Head, PassResults};
use super::ids::*;
use super::listing::Program;
use super::op::Op;
use super::shapes::*;

/// Builds a [`Program`]. Each method adds the [`Op`] of the same name and returns its value.
#[derive(Default)]
pub struct ProgramBuilder(Program);

#[allow(missing_docs)]
impl ProgramBuilder {
    pub fn embed(&mut self, table: &Tensor) -> Value {
        let op = Op::Embed { table: self.weight(table) };
        self.push(op, Rows::Tokens, table.columns())
    }

    pub fn embed_at(&mut self, table: &Tensor, axis: usize) -> Value {
        let op = Op::EmbedAt { table: self.weight(table), axis };
        self.push(op, Rows::Tokens, table.columns())
    }

    /// The run's period is the width of the given rows, which is the same throughout a program.
    pub fn given(&mut self, run: Runs, otherwise: Option<Value>) -> Value {
        assert!(run.start + run.length <= run.period && [0, run.period].contains(&self.0.given_width()));
        otherwise.into_iter().for_each(|x| self.assert_token_rows([x], [run.length]));
        self.push(Op::Given { run, otherwise }, Rows::Tokens, run.length)
    }

    pub fn input(&mut self, width: usize) -> Value {
        self.push(Op::Input, Rows::Tokens, width)
    }

    pub fn rms_norm(&mut self, x: Value, gain: &Tensor, epsilon: f32) -> Value {
        assert_eq!((gain.rows(), gain.columns()), (1, self.0.width(x)), "{gain:?}");
        let op = Op::RmsNorm { x, gain: self.weight(gain), epsilon };
        self.push_like(op, &[x])
    }

    pub fn layer_norm(&mut self, x: Value, gain: &Tensor, bias: &Tensor, epsilon: f32) -> Value {
        assert_eq!([gain, bias].map(elements), [self.0.width(x); 2], "{gain:?}");
        let op = Op::LayerNorm { x, gain: self.weight(gain), bias: self.weight(bias), epsilon };
        self.push_like(op, &[x])
    }

    pub fn matmul(&mut self, x: Value, weight: &Tensor) -> Value {
        assert_eq!(weight.columns(), self.0.width(x), "{weight:?}");
        let op = Op::Matmul { x, weight: self.weight(weight) };
        self.push(op, self.0.rows(x), weight.rows())
    }

    pub fn head_matmul(&mut self, x: Value, weight: &Tensor, heads: usize) -> Value {
        assert!(
            weight.rows().is_multiple_of(heads) && heads * weight.columns() == self.0.width(x),
            "{weight:?}"
        );
        let op = Op::HeadMatmul { x, weight: self.weight(weight), heads };
        self.push(op, self.0.rows(x), weight.rows())
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.push_like(Op::Add { a, b }, &[a, b])
    }

    pub fn bias(&mut self, x: Value, bias: &Tensor) -> Value {
        assert_eq!((bias.rows(), bias.columns()), (1, self.0.width(x)), "{bias:?}");
        let op = Op::Bias { x, bias: self.weight(bias) };
        self.push_like(op, &[x])
    }

    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.push_like(Op::Scale { x, factor }, &[x])
    }

    pub fn soft_cap(&mut self, x: Value, cap: f32) -> Value {
        self.push_like(Op::SoftCap { x, cap }, &[x])
    }

    pub fn clamp(&mut self, x: Value, least: f32, most: f32) -> Value {
        assert!(least <= most);
        self.push_like(Op::Clamp { x, least, most }, &[x])
    }

    /// A unit of x alone, for the activations that have no gate.
    pub fn activate(&mut self, x: Value, activation: Activation) -> Value {
        self.glu(x, x, activation)
    }

    pub fn glu(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        self.push_like(Op::Glu { gate, up, activation }, &[gate, up])
    }

    pub fn rope(&mut self, x: Value, rope: &Rope) -> Value {
        assert_eq!(self.0.rows(x), Rows::Tokens);
        assert!(
            self.0.width(x).is_multiple_of(rope.head_size) && 2 * rope.frequencies.len() <= rope.head_size
        );
        assert!(rope.long.as_ref().is_none_or(|long| long.frequencies.len() == rope.frequencies.len()));
        assert!([0, rope.frequencies.len()].contains(&rope.axes.len()));
        let rope = RopeId(intern(&mut self.0.ropes, rope, |known| known == rope));
        self.push_like(Op::Rope { x, rope }, &[x])
    }

    pub fn attention(&mut self, q: Value, k: Value, v: Value, shape: Attention) -> Value {
        self.attention_with_sinks([q, k, v], None, shape)
    }

    pub fn attention_with_sinks(
        &mut self,
        [q, k, v]: [Value; 3],
        sinks: Option<&Tensor>,
        shape: Attention,
    ) -> Value {
        assert!(sinks.is_none_or(|sinks| elements(sinks) == shape.heads), "{sinks:?}");
        self.assert_token_rows([q, k, v], shape.widths());
        let sinks = sinks.map(|sinks| self.weight(sinks));
        let cache = self.cache(shape);
        self.push_like(Op::Attention { q, k, v, sinks, cache }, &[q])
    }

    /// Attention for an encoder, each of whose spans is a whole sequence. No later step reads its keys and values, so
    /// all layers of one shape take turns at one cache.
    pub fn encoder_attention(&mut self, [q, k, v]: [Value; 3], shape: Attention) -> Value {
        self.assert_token_rows([q, k, v], shape.widths());
        let known = self.0.caches.iter().position(|known| *known == shape);
        let cache = known.map_or_else(|| self.cache(shape), CacheId);
        self.push_like(Op::Attention { q, k, v, sinks: None, cache }, &[q])
    }

    pub fn latent_attention(&mut self, q: LatentHeads, k: LatentHeads, shape: Attention) -> Value {
        let cache = self.cache(shape);
        self.latent_attention_in(q, k, cache)
    }

    /// Latent attention with a cache that other ops store to as well.
    pub fn latent_attention_in(&mut self, q: LatentHeads, k: LatentHeads, cache: CacheId) -> Value {
        let shape = self.0.caches[cache.0];
        let Attention {
            heads,
            kv_heads: 1,
            head_size,
            latent_rope: Some(rope),
            window: None,
            lookahead: 0,
            ..
        } = shape
        else {
            panic!("{shape:?} is no latent attention")
        };
        let widths = [heads * head_size, heads * rope, head_size, rope];
        self.assert_token_rows([q.latent, q.rope, k.latent, k.rope], widths);
        self.push_like(Op::LatentAttention { q, k, cache }, &[q.latent])
    }

    /// Adds a KV cache, and no op.
    pub fn cache(&mut self, shape: Attention) -> CacheId {
        assert!(shape.heads.is_multiple_of(shape.kv_heads) && shape.window != Some(0));
        assert!(shape.types.check(shape.head_size).is_ok(), "{shape:?}");
        self.0.caches.push(shape);
        CacheId(self.0.caches.len() - 1)
    }

    pub fn store_kv(&mut self, k: Value, v: Value, cache: CacheId) {
        let shape = self.0.caches[cache.0];
        let [_, keys, values] = shape.widths();
        self.assert_token_rows(
            [k, v],
            shape.latent_rope.map_or([keys, values], |rope| [rope, shape.head_size]),
        );
        self.push(Op::StoreKv { k, v, cache }, Rows::Tokens, 0);
    }

    /// A shared attention to any cache, with at most as many query heads as that has.
    pub fn attention_to(&mut self, q: Value, cache: CacheId) -> Value {
        let [queries, keys, _] = self.0.caches[cache.0].widths();
        assert!(
            self.0.rows(q) == Rows::Tokens
                && self.0.width(q) <= queries
                && self.0.width(q).is_multiple_of(keys)
        );
        self.push_like(Op::SharedAttention { q, cache }, &[q])
    }

    /// `earlier` is the result of the attention whose keys and values to use.
    pub fn shared_attention(&mut self, q: Value, earlier: Value) -> Value {
        let Op::Attention { cache, .. } = self.0.op(earlier) else { panic!("{earlier:?} is no attention") };
        self.push_like(Op::SharedAttention { q, cache }, &[q, earlier])
    }

    pub fn group_norm(&mut self, x: Value, gain: &Tensor, epsilon: f32) -> Value {
        assert_eq!(elements(gain), self.0.width(x), "{gain:?}");
        let op = Op::GroupNorm { x, gain: self.weight(gain), epsilon };
        self.push_like(op, &[x])
    }

    pub fn conv(&mut self, x: Value, weight: &Tensor, bias: &Tensor) -> Value {
        self.convolve(x, weight, bias, true)
    }

    pub fn linear_conv(&mut self, x: Value, weight: &Tensor, bias: &Tensor) -> Value {
        self.convolve(x, weight, bias, false)
    }

    pub fn scan(&mut self, inputs: ScanInputs, weights: ScanWeights<&Tensor>, shape: Scan) -> Value {
        let (ScanInputs { x, dt, b, c }, ScanWeights { a, dt_bias, d }) = (inputs, weights);
        let Scan { heads, head_size, state_size, groups } = shape;
        assert!(heads.is_multiple_of(groups) && [heads, heads * state_size].contains(&elements(a)));
        assert_eq!([dt_bias, d].map(elements), [heads; 2]);
        let widths = [heads * head_size, heads, groups * state_size, groups * state_size];
        self.assert_token_rows([x, dt, b, c], widths);
        let weights = ScanWeights { a: self.weight(a), dt_bias: self.weight(dt_bias), d: self.weight(d) };
        let state = self.state(heads * head_size * state_size);
        self.push_like(Op::Scan { inputs, weights, shape, state }, &[x])
    }

    pub fn delta(&mut self, inputs: DeltaInputs, weights: DeltaWeights<&Tensor>, shape: Delta) -> Value {
        let (DeltaInputs { q, k, v, dt, beta }, DeltaWeights { a, dt_bias }) = (inputs, weights);
        let Delta { heads, key_heads, key_size, value_size, .. } = shape;
        assert!(heads.is_multiple_of(key_heads) && [a, dt_bias].map(elements) == [heads; 2]);
        let keys = key_heads * key_size;
        self.assert_token_rows([q, k, v, dt, beta], [keys, keys, heads * value_size, heads, heads]);
        let weights = DeltaWeights { a: self.weight(a), dt_bias: self.weight(dt_bias) };
        let state = self.state(heads * value_size * key_size);
        self.push_like(Op::Delta { inputs, weights, shape, state }, &[v])
    }

    pub fn route(
        &mut self,
        logits: Value,
        weights: RouteWeights<&Tensor>,
        scoring: Scoring,
        chosen: usize,
    ) -> Value {
        self.route_by_groups(logits, weights, scoring, chosen, ExpertGroups::ONE)
    }

    pub fn route_by_groups(
        &mut self,
        logits: Value,
        weights: RouteWeights<&Tensor>,
        scoring: Scoring,
        chosen: usize,
        groups: ExpertGroups,
    ) -> Value {
        let experts @ Experts { count, .. } = Experts { count: self.0.width(logits), chosen };
        assert!(
            chosen > 0 && groups.suit(experts) && [weights.bias, weights.gain].map(elements) == [count; 2]
        );
        let weights = RouteWeights { bias: self.weight(weights.bias), gain: self.weight(weights.gain) };
        self.push(Op::Route { logits, weights, scoring, experts, groups }, self.0.rows(logits), 2 * chosen)
    }

    /// The weight has the experts' matrices one after another.
    pub fn expert_matmul(&mut self, x: Value, route: Value, weight: &Tensor, bias: Option<&Tensor>) -> Value {
        let experts @ Experts { count, chosen } = self.routed(x, route);
        assert!([1, chosen].map(|inputs| inputs * weight.columns()).contains(&self.0.width(x)), "{weight:?}");
        assert!(
            weight.rows().is_multiple_of(count) && bias.is_none_or(|bias| elements(bias) == weight.rows())
        );
        let width = chosen * weight.rows() / count;
        let (weight, bias) = (self.weight(weight), bias.map(|bias| self.weight(bias)));
        self.push(Op::ExpertMatmul { x, route, weight, bias, experts }, self.0.rows(x), width)
    }

    pub fn expert_scale(&mut self, x: Value, route: Value, factors: &Tensor) -> Value {
        let Experts { count, chosen } = self.routed(x, route);
        assert!(self.0.width(x).is_multiple_of(chosen) && elements(factors) == count);
        let op = Op::ExpertScale { x, route, factors: self.weight(factors) };
        self.push_like(op, &[x])
    }

    pub fn combine(&mut self, x: Value, route: Value) -> Value {
        let (rows, width) = self.0.shapes[x.0];
        let Experts { chosen, .. } = self.routed(x, route);
        assert!(width.is_multiple_of(chosen));
        self.push(Op::Combine { x, route }, rows, width / chosen)
    }

    pub fn columns(&mut self, x: Value, runs: Runs) -> Value {
        let (rows, width) = self.0.shapes[x.0];
        assert!(width.is_multiple_of(runs.period) && runs.start + runs.length <= runs.period, "{runs:?}");
        self.push(Op::Columns { x, runs }, rows, width / runs.period * runs.length)
    }

    pub fn concat(&mut self, a: Value, b: Value) -> Value {
        assert_eq!(self.0.rows(a), self.0.rows(b));
        self.push(Op::Concat { a, b }, self.0.rows(a), self.0.width(a) + self.0.width(b))
    }

    pub fn pool(&mut self, x: Value, reduction: Reduction) -> Value {
        assert_eq!(self.0.rows(x), Rows::Tokens);
        let joined = if let Reduction::Join(rows) = reduction { rows } else { 1 };
        self.push(Op::Pool { x, reduction }, Rows::Outputs, joined * self.0.width(x))
    }

    pub fn select_outputs(&mut self, x: Value) -> Value {
        assert_eq!(self.0.rows(x), Rows::Tokens);
        self.push(Op::SelectOutputs { x }, Rows::Outputs, self.0.width(x))
    }

    /// Marks the start of each layer, and then the end of the last.
    pub fn mark_layer(&mut self) {
        self.0.layer_bounds.push(self.0.ops.len());
    }

    /// The program as far as it has come.
    pub fn program(&self) -> &Program {
        &self.0
    }

    /// Ends the program with `logits`, the last value made, which has a row for each output.
    pub fn finish(self, logits: Value) -> Program {
        assert_eq!((logits, self.0.rows(logits)), (self.0.result(), Rows::Outputs));
        self.0
    }

    /// Ends a program whose last ops are a drafting head.
    pub fn finish_with_head(self, head: Head) -> Program {
        let shapes = |PassResults { logits, hidden }| [logits, hidden].map(|value| self.0.shapes[value.0]);
        assert_eq!(shapes(head.model), shapes(head.own));
        assert!(shapes(head.own).iter().all(|&(rows, _)| rows == Rows::Outputs));
        assert_eq!(self.0.ops[head.first_op], Op::Input);
        for op in &self.0.ops[head.first_op..] {
            assert!(
                op.state().is_none() && op.inputs().iter().all(|input| input.0 >= head.first_op),
                "{op:?}"
            );
        }
        Program { head: Some(head), ..self.0 }
    }

    fn convolve(&mut self, x: Value, weight: &Tensor, bias: &Tensor, silu: bool) -> Value {
        assert_eq!((self.0.shapes[x.0], elements(bias)), ((Rows::Tokens, weight.rows()), weight.rows()));
        let state = self.state((weight.columns() - 1) * weight.rows());
        let op = Op::Conv { x, weight: self.weight(weight), bias: self.weight(bias), silu, state };
        self.push_like(op, &[x])
    }

    /// The experts that `route` chooses from for the rows of `x`.
    fn routed(&self, x: Value, route: Value) -> Experts {
        assert_eq!(self.0.rows(x), self.0.rows(route));
        let Op::Route { experts, .. } = self.0.op(route) else { panic!("{route:?} is no route") };
        experts
    }

    #[track_caller]
    fn assert_token_rows<const N: usize>(&self, values: [Value; N], widths: [usize; N]) {
        assert_eq!(values.map(|value| self.0.shapes[value.0]), widths.map(|width| (Rows::Tokens, width)));
    }

    /// Interns a tensor. Tensors of the same name are the same weight.
    fn weight(&mut self, tensor: &Tensor) -> WeightId {
        let id = WeightId(intern(&mut self.0.weights, tensor, |known| known.name == tensor.name));
        let known = self.0.weight(id);
        assert_eq!(
            (known.kind, elements(known)),
            (tensor.kind, elements(tensor)),
            "two tensors are named {}",
            tensor.name
        );
        id
    }

    fn state(&mut self, size: usize) -> StateId {
        self.0.states.push(size);
        StateId(self.0.states.len() - 1)
    }

    fn push_like(&mut self, op: Op, inputs: &[Value]) -> Value {
        let (rows, width) = self.0.shapes[inputs[0].0];
        assert!(inputs.iter().all(|input| self.0.shapes[input.0] == (rows, width)), "{op:?}");
        self.push(op, rows, width)
    }

    fn push(&mut self, op: Op, rows: Rows, width: usize) -> Value {
        self.0.ops.push(op);
        self.0.shapes.push((rows, width));
        self.0.result()
    }
}

fn elements(tensor: &Tensor) -> usize {
    tensor.rows() * tensor.columns()
}

fn intern<T: Clone>(known: &mut Vec<T>, item: &T, same: impl Fn(&T) -> bool) -> usize {
    known.iter().position(same).unwrap_or_else(|| {
        known.push(item.clone());
        known.len() - 1
    })
}
