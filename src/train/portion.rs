//! A rank's own rows of a batch, so that it need not read or decode the others'.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Batch, sharding};
use crate::{Device, Result, Tensor};

/// Which rows of each batch a rank works on. It comes from [`DataParallel::rank_share`](super::DataParallel::rank_share).
///
/// ```
/// # use consort::{Device, Tensor, nn::Linear, train::{DataParallel, Sgd}};
/// # let device = Device::default();
/// let mut trainer = DataParallel::new(Linear::new(3, 1, device), Sgd::new(0.1), &[device])?;
/// let batch = trainer.rank_share().load(64, |rows| Ok(Tensor::randn([rows.len(), 3], device)))?;
/// trainer.step(&batch, |model, shard| model.forward(&shard.batch).abs().mean_all())?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RankShare {
    /// Each device's claim on a batch, for all ranks.
    pub(super) weights: Arc<[f64]>,
    /// Which of those devices are this rank's.
    pub(super) own: Range<usize>,
}

impl RankShare {
    /// This rank's portion of a batch of so many `rows`, which `read` makes of the rows that it is given. A rank that gets
    /// none of a short batch is asked for the first, only so that it has a batch to pass.
    pub fn load<B>(&self, rows: usize, read: impl FnOnce(Range<usize>) -> Result<B>) -> Result<Portion<B>> {
        let own = self.rows(rows);
        let batch = read(if own.is_empty() { 0..rows.min(1) } else { own.clone() })?;
        Ok(Portion { batch, own, all: rows })
    }

    pub(super) fn rows(&self, rows: usize) -> Range<usize> {
        let shards = sharding::cut(rows, &self.weights);
        shards[self.own.start].start..shards[self.own.end - 1].end
    }
}

/// A rank's own rows of a batch, from [`RankShare::load`] or [`DataLoader::portions`](super::DataLoader::portions). Give it to
/// a step as it is, in place of the whole batch. It dereferences to the rows.
#[derive(Clone, Debug)]
pub struct Portion<B> {
    batch: B,
    own: Range<usize>,
    all: usize,
}

impl<B> Deref for Portion<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.batch
    }
}

impl<B: Batch> Batch for Portion<B> {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        Self { batch: self.batch.map(f), own: self.own.clone(), all: self.all }
    }

    fn part(&self, rows: Range<usize>, device: Device) -> Self {
        let own = self.own.start + rows.start..self.own.start + rows.end;
        Self { batch: self.batch.part(rows, device), own, all: self.all }
    }

    fn portion(&self) -> Option<(Range<usize>, usize)> {
        Some((self.own.clone(), self.all))
    }
}
