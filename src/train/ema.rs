//! An exponential moving average of a model's weights.

use std::collections::{BTreeMap, HashMap};

use crate::error::{Site, ensure};
use crate::nn::{Module, ParamId, Parts, PartsMut};
use crate::ops::{SgdStep, UpdateRule};
use crate::tensor::on_behalf_of;
use crate::{DType, Device, Result, Tensor};

/// A frozen copy of a model, in `f32` and in evaluation mode, whose weights trail the model's.
///
/// It is a [`Module`] with the model's own names, so it can be saved, and put in a [`Bundle`](super::Bundle).
///
/// ```
/// use consort::nn::Linear;
/// use consort::train::{DataParallel, Ema, Sgd};
/// use consort::{Device, Tensor};
///
/// let device = Device::default();
/// let mut trainer = DataParallel::new(Linear::new(3, 1, device), Sgd::new(0.1), &[device])?;
/// let mut ema = Ema::new(trainer.model());
/// let x = Tensor::randn([8, 3], device);
/// trainer.step(&x, |model, shard| model.forward(&shard.batch).abs().mean_all())?;
/// ema.update(trainer.model(), 0.999)?;
/// ema.model().forward(&x).wait()?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ema<M> {
    model: M,
    /// They fail if the last update did.
    receipts: Vec<Tensor>,
}

impl<M: Module + Clone> Ema<M> {
    /// An average that starts at the model's weights, on their device. For elastic training, give it a copy on a device that
    /// training cannot lose.
    #[track_caller]
    pub fn new(model: &M) -> Self {
        let mut model = model.untied().detached().to_dtype(DType::F32);
        // An average of a partitioned model is whole.
        model
            .parameters_mut()
            .into_iter()
            .filter(|(_, param)| param.source().is_some())
            .for_each(|(_, param)| param.value = param.forced());
        model.eval();
        Self { model, receipts: Vec::new() }
    }

    /// The averaged model.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Makes each average `decay * average + (1 - decay) * weights`. Buffers are copied, and so are the frozen
    /// parameters of a model that has others. It is one instruction on each device, and waits for nothing.
    ///
    /// # Errors
    ///
    /// If `decay` is not from 0 to 1, or the model's names or shapes have changed, or a parameter or the update before
    /// is known to have failed. An instruction that fails leaves its averages as they were.
    #[track_caller]
    pub fn update(&mut self, model: &M, decay: f64) -> Result<()> {
        ensure!((0.0..=1.0).contains(&decay), Invalid, "the decay must be from 0 to 1, not {decay}");
        std::mem::take(&mut self.receipts).iter().try_for_each(Tensor::check)?;
        self.require_alike(model)?;
        model.parameters().iter().try_for_each(|(_, param)| param.check())?;
        on_behalf_of(Site::here("update"), || self.queue(model, decay));
        self.receipts.iter().try_for_each(Tensor::check).inspect_err(|_| self.receipts.clear())
    }

    fn require_alike(&self, model: &M) -> Result<()> {
        let outline = |model: &M| -> Vec<_> {
            let params = model.parameters().into_iter().map(|(name, param)| (name, Some(param.spec().shape)));
            params.chain(model.buffers().into_iter().map(|(name, _)| (name, None))).collect()
        };
        ensure!(outline(&self.model) == outline(model), Shape, "the model's names or shapes are not the average's");
        Ok(())
    }

    fn queue(&mut self, model: &M, decay: f64) {
        // A step of SGD at the rate `decay - 1`, with the weights as its gradient and a weight decay of -1, is the average.
        let rule = SgdStep { rate: (decay - 1.0) as f32, momentum: 0.0, weight_decay: -1.0, nesterov: false };
        let mut params = self.model.parameters_mut();
        let mut by_device = BTreeMap::<Device, BTreeMap<ParamId, (Tensor, Tensor)>>::new();
        let sources = model.parameters();
        let is_snapshot = sources.iter().all(|(_, source)| source.is_frozen());
        for ((_, average), (_, source)) in params.iter_mut().zip(sources) {
            let weights = source.detach().forced().to(average.device());
            let is_plain = |x: &Tensor| x.dtype().is_float() && x.scheme().is_none();
            if is_plain(&weights) && is_plain(average) && (is_snapshot || !source.is_frozen()) {
                // The weights stand in while the average is away, so that it can be updated in place.
                let old = std::mem::replace(&mut average.value, weights.clone());
                by_device.entry(old.device()).or_default().entry(average.id()).or_insert((old.forced(), weights));
            } else {
                average.value = if is_plain(&weights) { weights.cast(DType::F32) } else { weights };
            }
        }
        let mut updated = HashMap::new();
        for members in by_device.into_values() {
            let (ids, (mut averages, weights)): (Vec<_>, (Vec<_>, Vec<_>)) = members.into_iter().unzip();
            self.receipts.push(Tensor::update(vec![UpdateRule::Sgd(rule); ids.len()], &mut averages, &weights, None));
            updated.extend(ids.into_iter().zip(averages));
        }
        for (_, average) in params {
            updated.get(&average.id()).into_iter().for_each(|new| average.value = new.clone());
        }
        for ((_, copy), (_, buffer)) in self.model.buffers().into_iter().zip(model.buffers()) {
            let (old, new) = (copy.get(), buffer.get());
            copy.set(&new.to(old.device()).cast(old.dtype()));
        }
    }
}

impl<M: Module> Module for Ema<M> {
    fn parts<'a>(&'a self, parts: &mut Parts<'a>) {
        self.model.parts(parts);
    }

    fn parts_mut<'a>(&'a mut self, parts: &mut PartsMut<'a>) {
        self.model.parts_mut(parts);
    }
}
