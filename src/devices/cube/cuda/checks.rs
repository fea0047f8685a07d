//! Compares each library's path with our own kernels, on a small case. It costs a few launches and one wait.

use super::super::attention;
use super::super::conv::{self, Pass};
use super::super::elementwise::{copy_all, with_scalar};
use super::super::gpu::Gpu;
use super::super::libraries::{Addend, Product};
use super::super::matmul::own_product;
use super::super::random::random;
use super::super::view::View;
use super::calls;
use super::flash::Flash;
use super::libraries::Path;
use crate::devices::GpuSettings;
use crate::devices::cuda::{CublasLt, Cudnn, Outcome};
use crate::ops::{AttentionOp, BinaryOp, Conv, Distribution, Draw, Window};
use crate::{DType, Result};

/// How far a library's results may be from ours, as a share of the largest: in true `f32`, and with 8 or 11 bits.
const TOLERANCES: [f32; 2] = [1e-4, 3e-2];

/// What is wrong with a path, if anything.
pub(super) type Finding = Result<(), String>;

/// The results of one case, twice over.
struct Comparison<'a> {
    gpu: &'a Gpu,
    dtype: DType,
    draws: u64,
    ours: Vec<View>,
    theirs: Vec<View>,
    refusal: Option<String>,
}

impl<'a> Comparison<'a> {
    fn new(gpu: &'a Gpu, dtype: DType) -> Self {
        Self { gpu, dtype, draws: 0, ours: Vec::new(), theirs: Vec::new(), refusal: None }
    }

    fn input(&mut self, shape: &[usize]) -> Result<View> {
        self.draws += 1;
        let draw = Draw { distribution: Distribution::Normal, key: 0, counter: self.draws, offset: 0 };
        let values = self.gpu.scratch(self.dtype, shape)?;
        random(self.gpu, &draw, &values).map(|()| values)
    }

    /// Room for a result of ours, and for the library's.
    fn outputs(&mut self, dtype: DType, shape: &[usize]) -> Result<[View; 2]> {
        let [ours, theirs] = [self.gpu.scratch(dtype, shape)?, self.gpu.scratch(dtype, shape)?];
        self.ours.push(ours.clone());
        self.theirs.push(theirs.clone());
        Ok([ours, theirs])
    }

    fn note(&mut self, outcome: Outcome) {
        if let Outcome::Declined(reason) = outcome {
            self.refusal.get_or_insert(reason);
        }
    }

    fn conclude(self, settings: GpuSettings) -> Result<Finding> {
        if let Some(reason) = self.refusal {
            return Ok(Err(reason));
        }
        let tolerance = TOLERANCES[usize::from(self.dtype != DType::F32 || settings.tf32)];
        let count: usize = self.ours.iter().map(View::elements).sum();
        let all = self.gpu.scratch(DType::F32, &[2 * count])?;
        let mut end = 0;
        let place = |result: &View| {
            end += result.elements();
            all.narrow(0, end - result.elements(), result.elements())
        };
        let results = || self.ours.iter().chain(&self.theirs);
        copy_all(self.gpu, results().zip(&results().map(place).collect::<Vec<_>>()))?;

        let data = self.gpu.driver.download(&all.buffer)?.wait()?;
        let (mut ours, mut theirs) = bytemuck::cast_slice::<u8, f32>(data.bytes()).split_at(count);
        for len in self.ours.iter().map(View::elements) {
            let [ours, theirs] = [&mut ours, &mut theirs].map(|rest| rest.split_off(..len).expect("it was copied"));
            let allowed = tolerance * ours.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let is_close = |(ours, theirs): &(&f32, &f32)| (*ours - *theirs).abs() <= allowed;
            if let Some((ours, theirs)) = ours.iter().zip(theirs).find(|pair| !is_close(pair)) {
                return Ok(Err(format!("it gave {theirs} where our own kernel gives {ours}")));
            }
        }
        Ok(Ok(()))
    }
}

/// A linear layer with its bias, and a batch of transposed factors with sums in `f32`.
pub(super) fn products(gpu: &Gpu, library: &CublasLt, settings: GpuSettings, dtype: DType) -> Result<Finding> {
    let mut case = Comparison::new(gpu, dtype);
    let transposed = |x: View| x.permute(&[0, 2, 1]);
    let layer =
        (case.input(&[1, 24, 32])?, transposed(case.input(&[1, 40, 32])?), Addend::Bias(case.input(&[40])?), dtype);
    let batch = (transposed(case.input(&[2, 32, 24])?), case.input(&[2, 32, 40])?, Addend::None, DType::F32);
    for (left, right, addend, out_dtype) in [layer, batch] {
        let [ours, theirs] = case.outputs(out_dtype, &[left.shape()[0], 24, 40])?;
        let product = Product { left, right, out: ours, addend };
        own_product(gpu, &product.factors(), &product.sink())?;
        case.note(calls::multiply(library, settings, &Product { out: theirs, ..product })?);
    }
    case.conclude(settings)
}

pub(super) fn convolution(gpu: &Gpu, cudnn: &Cudnn, settings: GpuSettings, dtype: DType) -> Result<Finding> {
    let mut case = Comparison::new(gpu, dtype);
    let conv = Conv { window: Window { kernel: [3, 3], stride: [2, 1], padding: [1, 0], dilation: [1, 1] }, groups: 1 };
    let inputs = [case.input(&[2, 8, 8, 10])?, case.input(&[16, 8, 3, 3])?, case.input(&[2, 16, 4, 8])?];
    for (written, pass) in [Pass::BackwardInput, Pass::BackwardWeight, Pass::Forward].into_iter().enumerate() {
        let outputs = case.outputs(dtype, &inputs[written].shape())?;
        let [ours, theirs] =
            outputs.each_ref().map(|out| [0, 1, 2].map(|n| if n == written { out } else { &inputs[n] }));
        conv::own(gpu, &conv, pass, ours, None)?;
        case.note(calls::convolve(gpu, cudnn, settings, &conv, pass, theirs)?);
    }
    case.conclude(settings)
}

/// Under a causal mask. A backward pass gets the results of its own forward pass.
pub(super) fn attention(gpu: &Gpu, flash: Flash, path: Path) -> Result<Finding> {
    let mut case = Comparison::new(gpu, path.dtype);
    let settings = AttentionOp { causal: true, scale: 0.125, dropout: None };
    let (by_head, by_token) = ([2, 2, 128, 64], [2, 128, 2, 64]);
    let mut inputs = vec![case.input(&by_head)?, case.input(&by_head)?, case.input(&by_head)?];
    if path.is_masked {
        // It hides about half of each sample's keys.
        let mask = gpu.scratch(DType::Bool, &[2, 1, 1, 128])?;
        with_scalar(gpu, BinaryOp::Gt, &case.input(&mask.shape())?, 0.into(), false, &mask)?;
        inputs.push(mask);
    }
    case.outputs(path.dtype, &by_token)?;
    case.outputs(DType::F32, &by_head[..3])?;
    attention::forward(gpu, &settings, &inputs, &case.ours)?;
    case.note(flash.forward(gpu, &settings, &inputs, &case.theirs)?);

    if path.is_backward && case.refusal.is_none() {
        let grad = [case.input(&by_token)?];
        (0..3).try_for_each(|_| case.outputs(path.dtype, &by_token).map(drop))?;
        let [ours, theirs] = [&case.ours, &case.theirs].map(|results| [&grad, &results[..2], &inputs].concat());
        attention::backward(gpu, &settings, &ours, &case.ours[2..])?;
        case.note(flash.backward(gpu, &settings, &theirs, &case.theirs[2..])?);
    }
    case.conclude(GpuSettings::default())
}
