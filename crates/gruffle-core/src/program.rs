//! A model as a flat list of coarse ops.
//!
//! Every value is a matrix of f32 that one op writes: a row for each token of the step, or for each output.
//! Model code checks a file's shapes before it builds, so a mismatch here is a bug and panics.

use crate::Tensor;

/// An index into a program's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// An index into [`Program::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// An index into [`Program::ropes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RopeId(pub usize);

/// An index into [`Program::caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// An index into [`Program::states`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub usize);

/// What a value has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Each token of the step.
    Tokens,
    /// Each token whose logits are needed.
    Outputs,
}

/// The function that a gated linear unit applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// x / (1 + exp(-x))
    Silu,
}

/// Which two elements of a head turn together as pair i of n.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// 2i and 2i + 1.
    Adjacent,
    /// i and n + i.
    Halves,
}

/// A rotary position embedding. The model has folded any scaling into the frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Elements in a head. Those beyond the turning pairs pass unchanged.
    pub head_size: usize,
    /// Radians per position, for each pair that turns.
    pub frequencies: Vec<f64>,
    /// Multiplies the sines and cosines.
    pub magnitude: f32,
    /// Which elements form a pair.
    pub pairing: Pairing,
}

/// The shape of an attention layer, and so of its KV cache, which holds f16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads. Head h reads key and value head h / (heads / kv_heads).
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_size: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
}

/// The shape of a selective scan. In Mamba-1 each channel is a head, and there is one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan {
    /// Runs of channels that share a time step and their weights.
    pub heads: usize,
    /// Channels in a head.
    pub head_size: usize,
    /// Elements in each channel's state.
    pub state_size: usize,
    /// Head h reads group h / (heads / groups) of `b` and `c`.
    pub groups: usize,
}

/// What a scan reads for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanInputs {
    /// A number for each channel.
    pub x: Value,
    /// Each head's time step, before its bias and the softplus.
    pub dt: Value,
    /// For each group, how much of the input each element of the state takes in.
    pub b: Value,
    /// For each group, how much of each element goes into the result.
    pub c: Value,
}

/// A scan's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanWeights<W> {
    /// Each head's negative rates of decay: one for each element of the state, or one for all.
    pub a: W,
    /// Added to each head's `dt`.
    pub dt_bias: W,
    /// For each head, how much of the input goes straight into the result.
    pub d: W,
}

/// One operation. Op i of a program writes `Value(i)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// The table's row for each token.
    Embed { table: WeightId },
    /// x * gain / sqrt(mean(x^2) + epsilon)
    RmsNorm { x: Value, gain: WeightId, epsilon: f32 },
    /// The dot product of x with each row of the weight.
    Matmul { x: Value, weight: WeightId },
    /// a + b
    Add { a: Value, b: Value },
    /// activation(gate) * up
    Glu { gate: Value, up: Value, activation: Activation },
    /// Turns each head's pairs by the token's position.
    Rope { x: Value, rope: RopeId },
    /// Stores k and v in the cache, then attends from q to the sequence's positions up to its own.
    Attention { q: Value, k: Value, v: Value, cache: CacheId },
    /// An RMS norm of each group of columns. The gain has a row for each group.
    GroupNorm { x: Value, gain: WeightId, epsilon: f32 },
    /// silu(bias + the dot product of a channel's row of the weight with its latest inputs, the oldest first).
    /// The state holds the inputs before the newest.
    Conv { x: Value, weight: WeightId, bias: WeightId, state: StateId },
    /// With step = softplus(dt + dt_bias), a channel's state h becomes h * exp(step * a) + step * x * b, and
    /// its result is dot(h, c) + d * x.
    Scan { inputs: ScanInputs, weights: ScanWeights<WeightId>, shape: Scan, state: StateId },
    /// Keeps the rows of the tokens whose logits are needed.
    SelectOutputs { x: Value },
}

impl Op {
    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Embed { .. } => vec![],
            Op::RmsNorm { x, .. } | Op::Matmul { x, .. } | Op::Rope { x, .. } | Op::SelectOutputs { x } => {
                vec![x]
            }
            Op::Add { a, b } => vec![a, b],
            Op::Glu { gate, up, .. } => vec![gate, up],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
            Op::GroupNorm { x, .. } | Op::Conv { x, .. } => vec![x],
            Op::Scan { inputs: ScanInputs { x, dt, b, c }, .. } => vec![x, dt, b, c],
        }
    }

    /// What messages and the op tests call it.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed { .. } => "embed",
            Op::RmsNorm { .. } => "rms_norm",
            Op::Matmul { .. } => "matmul",
            Op::Add { .. } => "add",
            Op::Glu { .. } => "glu",
            Op::Rope { .. } => "rope",
            Op::Attention { .. } => "attention",
            Op::GroupNorm { .. } => "group_norm",
            Op::Conv { .. } => "conv",
            Op::Scan { .. } => "scan",
            Op::SelectOutputs { .. } => "select_outputs",
        }
    }
}

/// Ops in the order in which they run, with the weights that they read. The last op gives the logits.
#[derive(Clone, Debug, Default)]
pub struct Program {
    ops: Vec<Op>,
    shapes: Vec<(Rows, usize)>,
    weights: Vec<Tensor>,
    ropes: Vec<Rope>,
    caches: Vec<Attention>,
    states: Vec<usize>,
}

impl Program {
    /// Each op, with the value that it writes.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = (Value, Op)> + ExactSizeIterator {
        self.ops.iter().enumerate().map(|(index, &op)| (Value(index), op))
    }

    /// The op that writes a value.
    pub fn op(&self, value: Value) -> Op {
        self.ops[value.0]
    }

    /// The logits.
    pub fn result(&self) -> Value {
        Value(self.ops.len() - 1)
    }

    /// What a value has a row for.
    pub fn rows(&self, value: Value) -> Rows {
        self.shapes[value.0].0
    }

    /// Elements in each of a value's rows.
    pub fn width(&self, value: Value) -> usize {
        self.shapes[value.0].1
    }

    /// One of the weights.
    pub fn weight(&self, id: WeightId) -> &Tensor {
        &self.weights[id.0]
    }

    /// All weights.
    pub fn weights(&self) -> &[Tensor] {
        &self.weights
    }

    /// The distinct rotary embeddings.
    pub fn ropes(&self) -> &[Rope] {
        &self.ropes
    }

    /// The attention layers, each of which has its own cache.
    pub fn caches(&self) -> &[Attention] {
        &self.caches
    }

    /// For each recurrent op, the numbers that it keeps in a slot.
    pub fn states(&self) -> &[usize] {
        &self.states
    }

    /// How many token ids every embedding table has a row for.
    pub fn vocabulary(&self) -> usize {
        let tables = self.ops.iter().filter_map(|op| match op {
            Op::Embed { table } => Some(self.weight(*table).rows()),
            _ => None,
        });
        tables.min().unwrap_or(0)
    }
}

/// Builds a [`Program`]. Each method adds the [`Op`] of the same name and returns its value.
#[derive(Default)]
pub struct ProgramBuilder(Program);

#[allow(missing_docs)]
impl ProgramBuilder {
    pub fn embed(&mut self, table: &Tensor) -> Value {
        let op = Op::Embed { table: self.weight(table) };
        self.push(op, Rows::Tokens, table.columns())
    }

    pub fn rms_norm(&mut self, x: Value, gain: &Tensor, epsilon: f32) -> Value {
        assert_eq!((gain.rows(), gain.columns()), (1, self.0.width(x)), "{gain:?}");
        let op = Op::RmsNorm { x, gain: self.weight(gain), epsilon };
        self.push_like(op, &[x])
    }

    pub fn matmul(&mut self, x: Value, weight: &Tensor) -> Value {
        assert_eq!(weight.columns(), self.0.width(x), "{weight:?}");
        let op = Op::Matmul { x, weight: self.weight(weight) };
        self.push(op, self.0.rows(x), weight.rows())
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.push_like(Op::Add { a, b }, &[a, b])
    }

    pub fn glu(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        self.push_like(Op::Glu { gate, up, activation }, &[gate, up])
    }

    pub fn rope(&mut self, x: Value, rope: &Rope) -> Value {
        assert_eq!(self.0.rows(x), Rows::Tokens);
        assert!(
            self.0.width(x).is_multiple_of(rope.head_size) && 2 * rope.frequencies.len() <= rope.head_size
        );
        let rope = RopeId(intern(&mut self.0.ropes, rope, |known| known == rope));
        self.push_like(Op::Rope { x, rope }, &[x])
    }

    pub fn attention(&mut self, q: Value, k: Value, v: Value, shape: Attention) -> Value {
        assert!(shape.heads.is_multiple_of(shape.kv_heads));
        for (value, heads) in [(q, shape.heads), (k, shape.kv_heads), (v, shape.kv_heads)] {
            assert_eq!(self.0.shapes[value.0], (Rows::Tokens, heads * shape.head_size));
        }
        self.0.caches.push(shape);
        self.push_like(Op::Attention { q, k, v, cache: CacheId(self.0.caches.len() - 1) }, &[q])
    }

    pub fn group_norm(&mut self, x: Value, gain: &Tensor, epsilon: f32) -> Value {
        assert_eq!(elements(gain), self.0.width(x), "{gain:?}");
        let op = Op::GroupNorm { x, gain: self.weight(gain), epsilon };
        self.push_like(op, &[x])
    }

    pub fn conv(&mut self, x: Value, weight: &Tensor, bias: &Tensor) -> Value {
        assert_eq!((self.0.shapes[x.0], elements(bias)), ((Rows::Tokens, weight.rows()), weight.rows()));
        let state = self.state((weight.columns() - 1) * weight.rows());
        let op = Op::Conv { x, weight: self.weight(weight), bias: self.weight(bias), state };
        self.push_like(op, &[x])
    }

    pub fn scan(&mut self, inputs: ScanInputs, weights: ScanWeights<&Tensor>, shape: Scan) -> Value {
        let (ScanInputs { x, dt, b, c }, ScanWeights { a, dt_bias, d }) = (inputs, weights);
        let Scan { heads, head_size, state_size, groups } = shape;
        assert!(heads.is_multiple_of(groups) && [heads, heads * state_size].contains(&elements(a)));
        assert_eq!([dt_bias, d].map(elements), [heads; 2]);
        let widths = [heads * head_size, heads, groups * state_size, groups * state_size];
        assert_eq!(
            [x, dt, b, c].map(|value| self.0.shapes[value.0]),
            widths.map(|width| (Rows::Tokens, width))
        );
        let weights = ScanWeights { a: self.weight(a), dt_bias: self.weight(dt_bias), d: self.weight(d) };
        let state = self.state(heads * head_size * state_size);
        self.push_like(Op::Scan { inputs, weights, shape, state }, &[x])
    }

    pub fn select_outputs(&mut self, x: Value) -> Value {
        assert_eq!(self.0.rows(x), Rows::Tokens);
        self.push(Op::SelectOutputs { x }, Rows::Outputs, self.0.width(x))
    }

    /// Ends the program with `logits`, the last value made, which has a row for each output.
    pub fn finish(self, logits: Value) -> Program {
        assert_eq!((logits, self.0.rows(logits)), (self.0.result(), Rows::Outputs));
        self.0
    }

    /// Tensors of the same name are the same weight.
    fn weight(&mut self, tensor: &Tensor) -> WeightId {
        WeightId(intern(&mut self.0.weights, tensor, |known| known.name == tensor.name))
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
