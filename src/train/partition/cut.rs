//! Which parameters are partitioned, and which elements each place has.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Partition;
use crate::Tensor;
use crate::nn::{Module, Param, ParamId};
use crate::ops::{Dims, Spec};
use crate::train::Optimizer;
use crate::train::mesh::Mesh;

/// The parameters that stay whole add at most one part in this many to a device's share.
const WHOLE_SHARE: usize = 16;

/// How one parameter is shared out.
#[derive(Clone, Debug)]
pub(in crate::train) struct Cut {
    pub shape: Dims,
    /// How many consecutive elements each place has.
    pub lengths: Arc<[usize]>,
    /// One place has all of them, in the parameter's shape, for an algorithm that needs that. Otherwise pieces are vectors.
    pub has_one_owner: bool,
}

pub(in crate::train) type Cuts = HashMap<ParamId, Cut>;

impl Cut {
    fn even(shape: Dims, places: usize) -> Self {
        let (share, rest) = (shape.elements() / places, shape.elements() % places);
        let lengths = (0..places).map(|place| share + usize::from(place < rest)).collect();
        Self { shape, lengths, has_one_owner: false }
    }

    fn owned_by(owner: usize, shape: Dims, places: usize) -> Self {
        let lengths = (0..places).map(|place| if place == owner { shape.elements() } else { 0 }).collect();
        Self { shape, lengths, has_one_owner: true }
    }

    /// A vector of a place's elements, in the shape of its piece.
    pub(super) fn shaped(&self, elements: Tensor) -> Tensor {
        if self.has_one_owner && elements.numel() > 0 { elements.reshape(&*self.shape) } else { elements }
    }

    /// This process's pieces of a tensor, each in memory of its own. One that is stored elsewhere is read only for this.
    pub(in crate::train) fn pieces_of(&self, whole: &Tensor, mesh: &Mesh) -> Vec<Tensor> {
        let ranges = mesh.ranges(&self.lengths).zip(mesh.devices());
        if let Some(read) = whole.range_reader() {
            return ranges.map(|(range, &device)| self.shaped(read(range, device))).collect();
        }
        let all = whole.forced_once().reshape(whole.numel());
        ranges
            .map(|(range, &device)| self.shaped(all.narrow(0, range.start, range.len()).contiguous().to(device)))
            .collect()
    }

    pub(super) fn spec(&self, piece: &Tensor) -> Spec {
        Spec { dtype: piece.dtype(), shape: self.shape }
    }
}

/// Decides which parameters are partitioned, and how. Every rank comes to the same result.
///
/// `earlier` are the cuts of the trainer's present model, and `stays_whole` says which of its other parameters have optimizer
/// state. Both keep their form, so that the state need not move.
pub(super) fn plan(
    model: &dyn Module,
    optimizer: &Optimizer,
    partition: Partition,
    places: usize,
    earlier: &Cuts,
    stays_whole: &dyn Fn(&Param) -> bool,
) -> Cuts {
    let mut seen = HashSet::new();
    let mut params = model.parameters();
    params.retain(|(_, param)| seen.insert(param.id()) && param.dtype().is_float() && param.scheme().is_none());
    let kept = |param: &Param| earlier.get(&param.id()).filter(|cut| *cut.shape == *param.shape()).cloned();
    let mut cuts: Cuts = params.iter().filter_map(|(_, param)| Some((param.id(), kept(param)?))).collect();

    params.retain(|(_, param)| partition == Partition::All || !param.is_frozen());
    let largest_whole = largest_whole(params.iter().map(|(_, param)| param.numel()), places);
    params.retain(|(_, param)| param.numel() > largest_whole && !cuts.contains_key(&param.id()) && !stays_whole(param));

    // The largest come first, each to the place that has the least so far.
    params.sort_by_key(|(_, param)| std::cmp::Reverse(param.numel()));
    let mut loads: Vec<usize> = (0..places).map(|place| cuts.values().map(|cut| cut.lengths[place]).sum()).collect();
    for (name, param) in params.into_iter().filter(|_| places > 1) {
        let shape = param.spec().shape;
        let cut = match optimizer.is_elementwise(&name, param.device()) {
            true => Cut::even(shape, places),
            false => Cut::owned_by((0..places).min_by_key(|&place| loads[place]).unwrap_or(0), shape, places),
        };
        loads.iter_mut().zip(&*cut.lengths).for_each(|(load, length)| *load += length);
        cuts.insert(param.id(), cut);
    }
    cuts
}

/// The size up to which parameters stay whole. Small ones, such as biases, would cost more in collectives than they save.
fn largest_whole(sizes: impl Iterator<Item = usize>, places: usize) -> usize {
    let mut by_size = BTreeMap::<usize, usize>::new();
    sizes.for_each(|size| *by_size.entry(size).or_default() += size);
    let mut room = by_size.values().sum::<usize>() / (WHOLE_SHARE * places);
    let fits = |&(_, total): &(usize, usize)| room.checked_sub(total).map(|left| room = left).is_some();
    by_size.into_iter().take_while(fits).last().map_or(0, |(size, _)| size)
}
