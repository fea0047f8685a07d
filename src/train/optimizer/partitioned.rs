//! An optimizer whose parameters are shared out among devices.

use std::collections::HashMap;

use super::{ByParam, Optimizer, State, composed};
use crate::nn::{Module, ParamId};
use crate::train::algorithms::Plan;
use crate::train::mesh::Mesh;
use crate::train::partition::Cut;
use crate::train::verdict::nothing_of;
use crate::{DType, Device, Result, Tensor};

impl Optimizer {
    /// Whether any range of a parameter's elements can be updated by itself, with the same range of its state.
    pub(in crate::train) fn is_elementwise(&self, name: &str, device: Device) -> bool {
        let method = self.settings(name);
        let Plan::Composed { algorithm, .. } = method.plan(0) else { return true };
        let has_like_state = || {
            let state = composed::initial_state(algorithm, &Tensor::zeros([2], DType::F32, device));
            state.is_ok_and(|state| state.iter().all(|tensor| tensor.shape() == [2]))
        };
        algorithm.is_elementwise() && has_like_state()
    }

    /// A copy for each of this process's devices, with its pieces of the state. Each is cut before the next is made.
    pub(in crate::train) fn shared_out(&self, cuts: &HashMap<ParamId, Cut>, mesh: &Mesh) -> Result<Vec<Self>> {
        let mut copies = vec![Self { state: HashMap::new(), ..self.clone() }; mesh.devices().len()];
        for (&id, state) in self.state.iter().filter(|(_, state)| state.steps > 0) {
            let cut = cuts.get(&id);
            let has_piece = |number: &usize| cut.is_none_or(|cut| cut.lengths[mesh.own().start + number] > 0);
            let owners: Vec<usize> = (0..copies.len()).filter(has_piece).collect();
            let mut states = vec![State { tensors: Vec::new(), ..state.clone() }; copies.len()];
            for tensor in state.tensors.iter().filter(|_| !owners.is_empty()) {
                let pieces = match cut {
                    Some(cut) if !cut.has_one_owner => cut.pieces_of(tensor, mesh),
                    Some(_) => vec![tensor.forced_once().to(mesh.devices()[owners[0]]); copies.len()],
                    None => vec![tensor.forced_once(); copies.len()],
                };
                pieces.iter().try_for_each(Tensor::wait)?;
                states.iter_mut().zip(pieces).for_each(|(state, piece)| state.tensors.push(piece));
            }
            mesh.cluster.note_progress();
            owners
                .into_iter()
                .for_each(|number| _ = copies[number].state.insert(id, std::mem::take(&mut states[number])));
        }
        Ok(copies)
    }

    /// Queues an update that changes nothing, but takes all the memory that the real one needs. The result has no elements,
    /// and fails if the update does.
    pub(in crate::train) fn rehearsal(
        &mut self,
        model: &mut impl Module,
        grads: &ByParam,
        verdict_shape: &[usize],
        device: Device,
    ) -> Tensor {
        let refusal = Tensor::full(verdict_shape, -1, DType::F32, device);
        nothing_of(&self.enqueue(model, grads, Some(&refusal)).0)
    }
}
