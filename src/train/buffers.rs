//! Keeps the replicas' buffers alike, such as running statistics, after forward passes or the user have changed them.

use std::collections::BTreeMap;

use super::DataParallel;
use super::mesh::Mesh;
use super::replica::{buffers, set_buffers};
use crate::nn::Module;
use crate::ops::Spec;
use crate::{DType, Tensor};

impl<M: Module + Clone> DataParallel<M> {
    /// Gives each buffer that the user has set on some replicas to the others. The views of a partitioned model then get
    /// their replicas' values.
    pub(super) fn share_buffer_edits(&self) {
        let views = self.partitioned.iter().flat_map(|partitioned| &partitioned.views).zip(&self.replicas);
        let replicas = self.replicas.iter().map(|replica| (&replica.model, replica));
        let models: Vec<_> = views.clone().chain(replicas).collect();
        if models.len() == 1 {
            return;
        }
        let lists: Vec<_> = models.iter().map(|(model, _)| model.buffers()).collect();
        for number in 0..lists[0].len() {
            let edits: Vec<Option<Tensor>> = lists
                .iter()
                .map(|list| &list[number].1)
                .map(|buffer| buffer.take_edit().then(|| buffer.get()))
                .collect();
            let Some(first) = edits.iter().flatten().next() else { continue };
            for (((_, replica), list), own) in models.iter().zip(&lists).zip(&edits) {
                let buffer = list[number].1;
                buffer.set(&own.as_ref().unwrap_or(first).to(replica.device()));
                buffer.take_edit();
            }
        }
        views.for_each(|(view, replica)| set_buffers(view, &buffers(&replica.model)));
    }
}

/// One replica's buffers before and after its forward passes, and the rows that it had.
pub(super) struct Change<'a> {
    pub before: &'a [Tensor],
    pub after: Vec<Tensor>,
    pub rows: usize,
}

impl Change<'_> {
    /// The numbers of the buffers that have new values.
    pub(super) fn changed(&self) -> Vec<usize> {
        (0..self.before.len()).filter(|&number| !self.after[number].is(&self.before[number])).collect()
    }

    /// How many rows went into a buffer's new value.
    fn rows_in(&self, number: usize) -> usize {
        if self.after[number].is(&self.before[number]) { 0 } else { self.rows }
    }

    /// Takes the new values back, on the device, unless `condition` is true.
    pub(super) fn keep_if(&mut self, condition: &Tensor) {
        let condition = condition.reshape([0usize; 0]);
        for number in self.changed() {
            let (old, new) = (&self.before[number], &self.after[number]);
            if are_alike(new, old) {
                self.after[number] = condition.to(new.device()).where_cond(new, old);
            }
        }
    }
}

/// Whether a device can choose between two values of a buffer.
pub(super) fn are_alike(a: &Tensor, b: &Tensor) -> bool {
    a.spec() == b.spec() && a.device() == b.device()
}

/// For each buffer, the rows that went into each replica's new value.
pub(super) fn rows_by_buffer(changes: &[Change]) -> Vec<Vec<usize>> {
    (0..changes[0].before.len()).map(|number| changes.iter().map(|change| change.rows_in(number)).collect()).collect()
}

/// Gives every `after` the same value of each buffer that any replica has changed: for floats, the mean by rows over
/// those replicas; otherwise, the first of theirs. `ranks` has each rank's [`rows_by_buffer`]. Nothing waits.
pub(super) fn merge(changes: &mut [Change], ranks: &[&[Vec<usize>]], mesh: &Mesh) {
    if mesh.places() == 1 {
        return;
    }
    // Buffers of one dtype that the same replicas have changed travel as one vector.
    let mut batches = BTreeMap::<(Vec<&[usize]>, u8), Vec<(usize, Spec)>>::new();
    for (number, old) in changes[0].before.iter().enumerate() {
        let rows: Vec<&[usize]> = ranks.iter().map(|rows| &*rows[number]).collect();
        if rows.concat().iter().any(|&rows| rows > 0) {
            let new =
                changes.iter().find(|change| change.rows_in(number) > 0).map_or(old, |change| &change.after[number]);
            batches.entry((rows, old.dtype() as u8)).or_default().push((number, new.spec()));
        }
    }
    for (turn, ((rows, _), members)) in batches.into_iter().enumerate() {
        let sizes: Vec<usize> = members.iter().map(|(_, spec)| spec.shape.elements()).collect();
        let joined = |change: &Change| {
            let parts = members.iter().map(|&(number, _)| &change.after[number]).map(|new| new.reshape(new.numel()));
            Tensor::cat(&parts.collect::<Vec<_>>(), 0)
        };
        let mut changed = changes.iter().filter(|change| change.rows_in(members[0].0) > 0);
        let merged = if changes[0].before[members[0].0].dtype().is_float() {
            let all_rows: usize = rows.concat().iter().sum();
            let share = |change: &Change| joined(change).cast(DType::F32) * (change.rows as f64 / all_rows as f64);
            let mut parts: Vec<Tensor> = changed.map(share).collect();
            if parts.is_empty() {
                parts.push(Tensor::zeros([sizes.iter().sum()], DType::F32, mesh.devices()[0]));
            }
            mesh.sum(parts, turn)
        } else {
            let first_rank =
                rows.iter().position(|rows| rows.iter().any(|&rows| rows > 0)).expect("one has changed it");
            mesh.broadcast(&joined(changed.next().unwrap_or(&changes[0])), first_rank)
        };
        for (change, merged) in changes.iter_mut().zip(merged) {
            for (&(number, spec), part) in members.iter().zip(merged.split_sizes(&sizes, 0)) {
                change.after[number] = part.reshape(&*spec.shape).cast(spec.dtype);
            }
        }
    }
}
