//! The ops that carry a state from token to token. The state is f64, so it gathers no error.

use gruffle_gguf::Tensor;

use super::ops::{activate, dot, whole, widen};
use crate::batch::Batch;
use crate::program::{Activation, Delta, Scan};

/// One op's state, for each slot.
pub type States = Vec<Vec<f64>>;

pub fn conv(
    x: &[f32],
    [weight, bias]: [&Tensor; 2],
    silu: bool,
    states: &mut States,
    batch: &Batch,
) -> Vec<f32> {
    let (taps, channels) = (weight.columns(), weight.rows());
    let (x, weight, bias) = (widen(x), whole(weight), whole(bias));
    each_token(states, batch, |row, window| {
        window.extend(&x[row * channels..][..channels]);
        let convolve = |channel: usize| {
            let terms = (0..taps).map(|tap| weight[channel * taps + tap] * window[tap * channels + channel]);
            let sum = bias[channel] + terms.sum::<f64>();
            if silu { activate(Activation::Silu, sum) } else { sum }
        };
        let result = (0..channels).map(convolve).collect();
        window.drain(..channels);
        result
    })
}

pub fn scan(
    inputs: [&[f32]; 4],
    weights: [&Tensor; 3],
    Scan { heads, head_size, state_size, groups }: Scan,
    states: &mut States,
    batch: &Batch,
) -> Vec<f32> {
    let ([x, dt, b, c], [a, dt_bias, d]) = (inputs.map(widen), weights.map(whole));
    let rates = a.len() / heads;
    each_token(states, batch, |row, state| {
        let channels = state.chunks_mut(state_size).enumerate().map(|(channel, state)| {
            let head = channel / head_size;
            let x = x[row * heads * head_size + channel];
            let group = (row * groups + head / (heads / groups)) * state_size;
            let step = softplus(dt[row * heads + head] + dt_bias[head]);
            let mut sum = d[head] * x;
            for (index, h) in state.iter_mut().enumerate() {
                *h = *h * (step * a[head * rates + index % rates]).exp() + step * x * b[group + index];
                sum += *h * c[group + index];
            }
            sum
        });
        channels.collect()
    })
}

pub fn delta(
    inputs: [&[f32]; 5],
    weights: [&Tensor; 2],
    Delta { heads, key_heads, key_size, value_size }: Delta,
    states: &mut States,
    batch: &Batch,
) -> Vec<f32> {
    let ([mut q, mut k, v, dt, beta], [a, dt_bias]) = (inputs.map(widen), weights.map(whole));
    for head in q.chunks_mut(key_size).chain(k.chunks_mut(key_size)) {
        let length = (dot(head, head) + f64::from(Delta::EPSILON)).sqrt();
        head.iter_mut().for_each(|x| *x /= length);
    }
    each_token(states, batch, |row, state| {
        let channels = state.chunks_mut(key_size).enumerate().map(|(channel, h)| {
            let head = channel / value_size;
            let v = v[row * heads * value_size + channel];
            let [q, k] = [&q, &k].map(|x| &x[(row * key_heads + head % key_heads) * key_size..][..key_size]);
            let decay = (a[head] * softplus(dt[row * heads + head] + dt_bias[head])).exp();
            h.iter_mut().for_each(|h| *h *= decay);
            let change = activate(Activation::Sigmoid, beta[row * heads + head]) * (v - dot(h, k));
            h.iter_mut().zip(k).for_each(|(h, k)| *h += change * k);
            dot(h, q) / (key_size as f64).sqrt()
        });
        channels.collect()
    })
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Has `advance` take each row's sequence one token further, and joins the rows that it returns.
fn each_token(
    states: &mut States,
    batch: &Batch,
    mut advance: impl FnMut(usize, &mut Vec<f64>) -> Vec<f64>,
) -> Vec<f32> {
    let mut result = Vec::new();
    for (span, rows) in batch.span_rows() {
        let mut state = states[span.slots.from as usize].clone();
        if span.position == 0 {
            state.fill(0.0);
        }
        result.extend(rows.flat_map(|row| advance(row, &mut state)).map(|y| y as f32));
        states[span.slots.to as usize] = state;
    }
    result
}
