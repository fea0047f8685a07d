//! Summing a step's gradients into their pieces, each as soon as it is whole, so that no device holds many whole ones.

use std::collections::VecDeque;

use super::Weights;
use super::cut::Cuts;
use super::whole::{AHEAD, Offer};
use crate::nn::Module;
use crate::train::buckets::{Bucket, Summed};
use crate::train::mesh::Mesh;
use crate::train::params::Trainable;
use crate::train::worker::{Worker, collect};
use crate::{Result, Tensor};

pub(in crate::train) struct Pieces<'a> {
    params: &'a [Trainable],
    cuts: &'a Cuts,
    mesh: &'a Mesh,
    /// What the step computes with.
    weights: Weights,
    offer: Offer,
    /// For each parameter, each device's piece of the sum so far.
    totals: Vec<Option<Vec<Tensor>>>,
    /// For each of the latest sums, a token on each device.
    latest: VecDeque<Vec<Tensor>>,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(params: &'a [Trainable], cuts: &'a Cuts, mesh: &'a Mesh, weights: Weights) -> Self {
        let offer = weights.whole.offer();
        Self { params, cuts, mesh, weights, offer, totals: vec![None; params.len()], latest: VecDeque::new() }
    }

    /// Whether the parameter with this number is partitioned.
    pub(in crate::train) fn has(&self, number: usize) -> bool {
        self.cuts.contains_key(&self.params[number].id)
    }

    /// Queues one batch's backward passes as far as these parameters, in this order, and their sums.
    pub(in crate::train) fn add<M: Module + Clone>(
        &mut self,
        order: &[usize],
        workers: &mut [Worker<M>],
        is_last: bool,
    ) -> Result<()> {
        for &number in order {
            let id = self.params[number].id;
            let Some(cut) = self.cuts.get(&id) else { continue };
            // A device that ran ahead of the others would keep its whole gradients waiting for theirs.
            if self.latest.len() == AHEAD {
                let tokens = self.latest.pop_front().unwrap_or_default();
                workers.iter_mut().zip(&tokens).for_each(|(worker, token)| worker.pause_until(token));
            }
            let parts = collect(&Bucket(vec![number]), workers)?;
            if is_last {
                self.weights.release(id);
            }
            let mut pieces = self.mesh.scatter(parts, &cut.lengths, number);
            if let Some(earlier) = self.totals[number].take() {
                pieces = earlier.into_iter().zip(pieces).map(|(total, piece)| total + piece).collect();
            }
            self.latest.push_back(pieces.iter().map(|piece| Tensor::token(&[piece])).collect());
            self.totals[number] = Some(pieces);
        }
        Ok(())
    }

    /// The sums of the parameters that are used. The backward passes must have been queued to their ends.
    pub(in crate::train) fn finish(self, is_used: impl Fn(usize) -> bool) -> Vec<Summed<'a>> {
        self.offer.end();
        let totals = self.params.iter().zip(self.totals).enumerate().filter(|&(number, _)| is_used(number));
        let summed = |(_, (param, pieces)): (usize, (&'a Trainable, Option<Vec<Tensor>>))| {
            let copies = pieces?.into_iter().map(|piece| self.cuts[&param.id].shaped(piece)).collect();
            Some(Summed { param, bucket: None, copies })
        };
        totals.filter_map(summed).collect()
    }
}
