//! Random tensors and dropout.

use std::collections::VecDeque;
use std::ops::Range;

use super::launch::{apply, generate};
use super::scope::creation;
use super::{Tensor, operation};
use crate::actors::connect;
use crate::error::{ensure, error};
use crate::ops::{Dims, Distribution, Draw, Dropout, Op, Spec};
use crate::scoped::Scoped;
use crate::{DType, Device, Generator, Result};

/// Where the draws of the block that a thread is in come from, or go.
enum Tape {
    /// Some rows of a batch, which draw their part of what the whole batch would.
    Sharded {
        generator: Generator,
        rows: Range<usize>,
    },
    /// A block that will be run twice.
    Recording(Vec<Draw>),
    Replaying(VecDeque<Draw>),
}

thread_local!(static TAPES: Scoped<Vec<Tape>> = const { Scoped::new() });

fn with_tape<T>(tape: Tape, block: impl FnOnce() -> T) -> (T, Vec<Draw>) {
    struct Eject;

    impl Drop for Eject {
        fn drop(&mut self) {
            TAPES.with(|tapes| tapes.with(Vec::pop));
        }
    }

    TAPES.with(|tapes| {
        if tapes.with(|_| ()).is_none() {
            return tapes.during(Vec::new(), || with_tape(tape, block)).0;
        }
        tapes.with(|tapes| tapes.push(tape));
        let _eject = Eject;
        let result = block();
        let recorded = |tapes: &mut Vec<Tape>| {
            if let Some(Tape::Recording(draws)) = tapes.last() { draws.clone() } else { Vec::new() }
        };
        (result, tapes.with(recorded).unwrap_or_default())
    })
}

pub(super) fn recording<T>(block: impl FnOnce() -> T) -> (T, Vec<Draw>) {
    with_tape(Tape::Recording(Vec::new()), block)
}

pub(super) fn replaying<T>(draws: &[Draw], block: impl FnOnce() -> T) -> T {
    with_tape(Tape::Replaying(draws.iter().copied().collect()), block).0
}

/// Runs `block` for some `rows` of a batch. In it, `generator` stands in for the devices' default ones; see
/// [`draw_for_shard`].
pub(crate) fn sharded<T>(generator: Generator, rows: Range<usize>, block: impl FnOnce() -> T) -> T {
    with_tape(Tape::Sharded { generator, rows }, block).0
}

/// What a draw is for, as far as that is known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Activations,
    Weights,
    Unknown,
}

struct Request<'a> {
    generator: &'a Generator,
    is_default: bool,
    distribution: Distribution,
    shape: Dims,
    purpose: Purpose,
}

/// A draw whose first dimension is a multiple of the rows starts at the first row's place, as it would in the whole
/// batch. If the rows lie elsewhere in it, the shard gets numbers of its own. Any other draw is the same in every
/// shard.
fn draw_for_shard(whole: Draw, rows: &Range<usize>, &Request { shape, purpose, .. }: &Request) -> Draw {
    let has_rows = |size: &usize| size.is_multiple_of(rows.len());
    if purpose == Purpose::Weights || rows.start == 0 {
        whole
    } else if shape.first().is_some_and(has_rows) {
        Draw { offset: (rows.start as u64).wrapping_mul((shape.elements() / rows.len()) as u64), ..whole }
    } else if shape.iter().any(has_rows) || (purpose == Purpose::Activations && shape.elements() > 1) {
        Draw { key: Generator::mix(whole.key, rows.start as u64), ..whole }
    } else {
        whole
    }
}

/// The next draw on the tapes, innermost last, or else from the generator.
fn next_draw(tapes: &mut [Tape], request: &Request) -> Result<Draw> {
    let Request { generator, is_default, distribution, .. } = *request;
    match tapes {
        [] => Ok(generator.reserve(distribution)),
        [.., Tape::Sharded { generator, rows }] if is_default => {
            Ok(draw_for_shard(generator.reserve(distribution), rows, request))
        }
        [outer @ .., Tape::Sharded { .. }] => next_draw(outer, request),
        [outer @ .., Tape::Recording(draws)] => next_draw(outer, request).inspect(|draw| draws.push(*draw)),
        [.., Tape::Replaying(draws)] => {
            let draw = draws.pop_front().filter(|draw| draw.distribution == distribution);
            draw.ok_or_else(|| error!(Autograd, "a recomputed block drew other random numbers when it was run again"))
        }
    }
}

/// Reserves a draw from `generator`, or from the device's default one.
fn reserve(
    generator: Option<&Generator>,
    distribution: Distribution,
    shape: Dims,
    purpose: Purpose,
    device: Device,
) -> Result<Draw> {
    let is_default = generator.is_none();
    let generator = generator.map_or_else(|| connect(device).map(|client| client.generator()), Ok)?;
    let request = Request { generator, is_default, distribution, shape, purpose };
    let draw = TAPES.with(|tapes| tapes.with(|tapes| next_draw(tapes, &request)));
    draw.unwrap_or_else(|| next_draw(&mut [], &request))
}

pub(super) fn reserve_dropout(
    generator: Option<&Generator>,
    p: f64,
    shape: Dims,
    purpose: Purpose,
    device: Device,
) -> Result<Dropout> {
    ensure!((0.0..=1.0).contains(&p), Invalid, "the probability must be from 0 to 1, not {p}");
    let draw = reserve(generator, Distribution::Uniform, shape, purpose, device)?;
    Ok(Dropout { draw, probability: p as f32, scale: if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 } as f32 })
}

fn sample(
    generator: Option<&Generator>,
    distribution: Distribution,
    shape: &[usize],
    device: Device,
) -> Result<Tensor> {
    let dtype = if matches!(distribution, Distribution::Integer { .. }) { DType::I64 } else { DType::F32 };
    Ok(Tensor::made(shape, dtype, device, |spec| {
        let draw = reserve(generator, distribution, spec.shape, Purpose::Unknown, device)?;
        generate(Op::Random(Box::new(draw), Box::new(spec)), device)
    }))
}

fn integers(range: Range<i64>) -> Result<Distribution> {
    ensure!(!range.is_empty(), Invalid, "the range {range:?} is empty");
    Ok(Distribution::Integer { low: range.start, span: range.end.abs_diff(range.start) })
}

impl Tensor {
    /// Uniform `f32` values in [0, 1), from the device's default generator.
    #[track_caller]
    pub fn rand(shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("rand", device, || sample(None, Distribution::Uniform, shape.as_ref(), device))
    }

    /// Standard normal `f32` values, from the device's default generator.
    #[track_caller]
    pub fn randn(shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("randn", device, || sample(None, Distribution::Normal, shape.as_ref(), device))
    }

    /// Uniform `i64` values in a range, from the device's default generator.
    #[track_caller]
    pub fn randint(range: Range<i64>, shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("randint", device, || sample(None, integers(range)?, shape.as_ref(), device))
    }

    /// What `finish` makes of a draw of `f32` from the device's default generator. The draw's place in the generator's
    /// stream is taken now, but its values are made only if they are used.
    #[track_caller]
    pub(crate) fn drawn_lazily(
        distribution: Distribution,
        shape: &[usize],
        device: Device,
        finish: impl Fn(Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Tensor {
        Self::made(shape, DType::F32, device, |spec: Spec| {
            let draw = reserve(None, distribution, spec.shape, Purpose::Weights, device)?;
            let random = move |spec| generate(Op::Random(Box::new(draw), Box::new(spec)), device);
            Self::lazily(spec, device, move || finish(Self::made(&spec.shape, spec.dtype, device, random)))
        })
    }

    /// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.
    #[track_caller]
    pub fn dropout(&self, p: f64) -> Tensor {
        operation("dropout", &[self], || dropout(None, self, p))
    }

    /// Draws `count` indices from each row of weights, `[classes]` or `[rows, classes]`. Weights need not sum to one.
    /// They must be finite and not negative, and enough of them must be positive.
    #[track_caller]
    pub fn multinomial(&self, count: usize, replacement: bool) -> Tensor {
        operation("multinomial", &[self], || multinomial(None, self, count, replacement))
    }
}

impl Generator {
    /// As [`Tensor::rand`], from this generator.
    #[track_caller]
    pub fn rand(&self, shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("rand", device, || sample(Some(self), Distribution::Uniform, shape.as_ref(), device))
    }

    /// As [`Tensor::randn`], from this generator.
    #[track_caller]
    pub fn randn(&self, shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("randn", device, || sample(Some(self), Distribution::Normal, shape.as_ref(), device))
    }

    /// As [`Tensor::randint`], from this generator.
    #[track_caller]
    pub fn randint(&self, range: Range<i64>, shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("randint", device, || sample(Some(self), integers(range)?, shape.as_ref(), device))
    }

    /// The `i64` numbers below `count`, in random order.
    #[track_caller]
    pub fn randperm(&self, count: usize, device: Device) -> Tensor {
        creation("randperm", device, || Ok(self.randint(0..i64::MAX, [count], device).sort(0, false).1))
    }

    /// As [`Tensor::dropout`], from this generator.
    #[track_caller]
    pub fn dropout(&self, x: &Tensor, p: f64) -> Tensor {
        operation("dropout", &[x], || dropout(Some(self), x, p))
    }

    /// As [`Tensor::multinomial`], from this generator.
    #[track_caller]
    pub fn multinomial(&self, weights: &Tensor, count: usize, replacement: bool) -> Tensor {
        operation("multinomial", &[weights], || multinomial(Some(self), weights, count, replacement))
    }
}

fn dropout(generator: Option<&Generator>, x: &Tensor, p: f64) -> Result<Tensor> {
    ensure!(x.dtype().is_float(), DType, "needs floats, not {}", x.dtype());
    if p == 0.0 {
        return Ok(x.clone());
    }
    let purpose = if x.is_param() { Purpose::Weights } else { Purpose::Activations };
    let dropout = reserve_dropout(generator, p, x.spec().shape, purpose, x.device())?;
    drop_out(x, dropout)
}

/// The gradient draws the mask again, so nothing is saved.
pub(super) fn drop_out(x: &Tensor, dropout: Dropout) -> Result<Tensor> {
    Ok(apply(Op::Dropout(Box::new(dropout)), &[x])?.record(&[x], [], move |_, grad, []| drop_out(grad, dropout)))
}

fn multinomial(generator: Option<&Generator>, weights: &Tensor, count: usize, replacement: bool) -> Result<Tensor> {
    ensure!(weights.dtype().is_float(), DType, "needs floats, not {}", weights.dtype());
    ensure!(matches!(weights.rank(), 1 | 2), Shape, "the weights must be [classes] or [rows, classes]");
    let (last, device) = (weights.rank() - 1, weights.device());
    let (classes, needed) = (weights.shape()[last], if replacement { 1 } else { count.max(1) });
    ensure!(needed <= classes, Shape, "cannot draw {needed} different indices from {classes} classes");
    let weights = weights.detach().cast(DType::F32);
    let weights = weights
        .checked(&weights.ge(0).logical_and(weights.lt(f32::INFINITY)), "a weight is negative, infinite or NaN")?
        .checked(&weights.gt(0).sum(last).ge(needed), "a row has too few positive weights")?;
    if !replacement {
        // The winners of a race in which each class takes an exponential time, at a rate of its weight.
        let times = (1.0 - sample(generator, Distribution::Uniform, weights.shape(), device)?).log().abs();
        let speeds = weights.masked_fill(&weights.eq(0), 1).log() - times.maximum(f32::MIN_POSITIVE).log();
        return Ok(speeds.masked_fill(&weights.eq(0), f32::MIN).topk(count, last).1);
    }
    // A binary search for the first running total above each uniform point.
    let shape = weights.spec().shape.with(last, count);
    let totals = (&weights / weights.amax_keepdim(last)).cumsum(last);
    let points = sample(generator, Distribution::Uniform, &shape, device)? * totals.narrow(last, classes - 1, 1);
    Ok((0..=classes.ilog2()).rev().fold(Tensor::zeros(shape, DType::I64, device), |passed, bit| {
        let probe = (&passed + ((1i64 << bit) - 1)).minimum(classes - 1);
        totals.gather(last, &probe).le(&points).where_cond(&probe + 1, &passed)
    }))
}
