//! Steps in which a user's function sees the summed gradients, and may change them.

use std::collections::BTreeMap;
use std::fmt;

use super::buckets::Summed;
use super::gradients::Draws;
use super::joined::Joined;
use super::objective::{Hook, Hooked, PerShard, alike_everywhere};
use super::partition::Whole;
use super::worker::Worker;
use super::{Batch, DataParallel, IntoBatch, IntoLoss, IntoTensor, Shard, Step};
use crate::error::{Site, ensure, error};
use crate::nn::Module;
use crate::tensor::users_code;
use crate::{DType, Result, Tensor};

impl<M: Module + Clone> DataParallel<M> {
    /// The forms of step that block, with `hook` called between the sum of the gradients and the update.
    ///
    /// It gets the gradients of the whole batch's loss by their parameters' names, in `f32`, on the first device. What it
    /// leaves there is checked for being finite, clipped and applied, on every replica. A parameter whose gradient it
    /// removes is left alone. An error from it fails the step, which then changes nothing. In `f16`, a step that
    /// has overflowed is skipped whatever the hook makes of the gradient.
    ///
    /// A [partitioned](Self::partitioned) gradient is gathered when the hook uses it, and what the hook leaves is whole on that
    /// device until it returns.
    ///
    /// It is called once in each process, and again if the step has to be queued again. On every rank it must do the same;
    /// draws from a default generator are the same there.
    ///
    /// ```
    /// # use consort::{Device, Tensor, nn::Linear, train::{DataParallel, Sgd}};
    /// # let devices = [Device::Cpu(0), Device::Cpu(1)];
    /// # let batch = Tensor::randn([8, 3], devices[0]);
    /// let mut trainer = DataParallel::new(Linear::new(3, 1, devices[0]), Sgd::new(0.1), &devices)?;
    /// trainer
    ///     .with_gradients(|grads| {
    ///         println!("the weight's gradient is {}", grads["weight"]);
    ///         grads.values_mut().for_each(|grad| *grad = grad.clamp(-0.1, 0.1));
    ///         Ok(())
    ///     })
    ///     .step(&batch, |model, shard| model.forward(&shard.batch).abs().mean_all())?;
    /// # Ok::<(), consort::Error>(())
    /// ```
    pub fn with_gradients<H>(&mut self, hook: H) -> WithGradients<'_, M, H>
    where
        H: FnMut(&mut BTreeMap<String, Tensor>) -> Result<()>,
    {
        WithGradients { trainer: self, hook }
    }
}

/// A trainer that is about to take one step [with a hook](DataParallel::with_gradients) on its gradients.
#[must_use = "the hook is called only by a step"]
pub struct WithGradients<'a, M, H> {
    trainer: &'a mut DataParallel<M>,
    hook: H,
}

impl<M: Module + Clone, H: FnMut(&mut BTreeMap<String, Tensor>) -> Result<()>> WithGradients<'_, M, H> {
    /// As [`DataParallel::step`].
    #[track_caller]
    pub fn step<B: Batch, L: IntoLoss>(self, batch: &B, loss: impl FnMut(&M, &Shard<B>) -> L) -> Result<Step> {
        self.step_accumulating(std::slice::from_ref(batch), loss)
    }

    /// As [`DataParallel::step_accumulating`].
    #[track_caller]
    pub fn step_accumulating<B: Batch, L: IntoLoss>(
        self,
        batches: &[B],
        loss: impl FnMut(&M, &Shard<B>) -> L,
    ) -> Result<Step> {
        ensure!(!batches.is_empty(), Shape, "a step needs at least one batch");
        self.trainer.take_step(batches, Hooked(PerShard(loss), self.hook), Site::here("step"))
    }

    /// As [`DataParallel::step_deferred`].
    #[track_caller]
    pub fn step_deferred<B: Batch, L: IntoLoss>(
        self,
        batch: &B,
        loss: impl FnMut(&M, &Shard<B>) -> L,
    ) -> Result<Option<Step>> {
        self.trainer.defer_step(std::slice::from_ref(batch), Hooked(PerShard(loss), self.hook), Site::here("step"))
    }

    /// As [`DataParallel::step_joined`].
    #[track_caller]
    pub fn step_joined<B: Batch, O: IntoBatch, L: IntoTensor>(
        self,
        batch: &B,
        forward: impl FnMut(&M, &Shard<B>) -> O,
        loss: impl FnMut(&M, &O::Batch) -> L,
    ) -> Result<Step> {
        self.trainer.take_step(
            std::slice::from_ref(batch),
            Hooked(Joined(forward, loss), self.hook),
            Site::here("step"),
        )
    }
}

impl<M, H> fmt::Debug for WithGradients<'_, M, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WithGradients").finish_non_exhaustive()
    }
}

/// How the sums differ from the gradients of the batch's loss.
pub(super) struct Scaling {
    /// What they must be multiplied by.
    pub correction: Tensor,
    /// The loss has been scaled, so a sum that is not finite says that the scale is too large.
    pub may_overflow: bool,
}

impl<M: Module + Clone> DataParallel<M> {
    /// Shows the hook the first replica's sums, corrected, and gives every replica what it has changed.
    pub(super) fn apply_hook(
        &self,
        hook: &mut Hook,
        sums: &mut Vec<Summed>,
        scaling: &Scaling,
        workers: &mut [Worker<M>],
    ) -> Result<()> {
        let correction = scaling.correction.reshape([]);
        let cut_of = |sum: &Summed| self.partitioned.as_ref()?.cuts.get(&sum.param.id);
        let corrected = |piece: &Tensor| piece * correction.to(piece.device());
        let partitioned =
            sums.iter().filter_map(|sum| Some((cut_of(sum)?.clone(), sum.copies.iter().map(corrected).collect())));
        let partitioned = Whole::new(partitioned.collect(), &self.mesh, false, self.steps_queued());
        let mut gathered = (0..).map(|index| partitioned.tensor(index, 0, None));
        let show = |sum: &Summed| match cut_of(sum) {
            Some(_) => (sum.param.name.clone(), gathered.next().expect("it never ends")),
            None => (sum.param.name.clone(), corrected(&sum.copies[0])),
        };
        let shown: BTreeMap<String, Tensor> = sums.iter().map(show).collect();
        let mut left = shown.clone();
        let offer = partitioned.offer();
        alike_everywhere(self.generator(Draws::Hook), || users_code(|| hook(&mut left)))?;
        if let Some(name) = left.keys().find(|name| !shown.contains_key(*name)) {
            return Err(error!(Invalid, "the hook has added {name:?}, which has no gradient in this step"));
        }
        for sum in sums.iter_mut() {
            let name = &sum.param.name;
            if left.get(name).is_some_and(|new| new.is(&shown[name])) {
                continue;
            }
            // A gradient that has failed fails the step, whatever takes its place.
            workers.iter_mut().zip(&sum.copies).for_each(|(worker, copy)| worker.losses.depend_on(copy));
            let Some(new) = left.get(name) else { continue };
            new.check()?;
            let shape = sum.param.shape;
            ensure!(
                *new.shape() == *shape,
                Shape,
                "the hook gives {:?} for the gradient of {name}, not {shape:?}",
                new.shape()
            );
            let new = new.detach().to(correction.device()).cast(DType::F32) / &correction;
            let copies =
                cut_of(sum).map_or_else(|| self.mesh.group.broadcast(&new), |cut| cut.pieces_of(&new, &self.mesh));
            // An overflow stays a NaN, though the hook has clipped it away.
            let keep_overflow =
                |(old, new): (&Tensor, Tensor)| if scaling.may_overflow { old * 0.0 + new } else { new };
            sum.copies = sum.copies.iter().zip(copies).map(keep_overflow).collect();
        }
        offer.end();
        sums.retain(|sum| left.contains_key(&sum.param.name));
        Ok(())
    }
}
