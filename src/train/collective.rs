//! Sums across devices, made of transfers and additions.

use crate::{Device, Tensor};

/// Sums each list of tensors, and gives every device all the sums.
///
/// Each sum is taken once, in the list's order, and then handed out, so that all devices get the same bits. The work
/// is spread over the devices by size.
pub(super) fn all_reduce(lists: Vec<Vec<Tensor>>, devices: &[Device]) -> Vec<Vec<Tensor>> {
    let mut loads = vec![0; devices.len()];
    let sum = |parts: Vec<Tensor>| {
        let owner = (0..devices.len()).min_by_key(|&rank| loads[rank])?;
        loads[owner] += parts.first()?.numel();
        parts.into_iter().map(|part| part.to(devices[owner])).reduce(|total, part| total + part)
    };
    let sums: Vec<Tensor> = lists.into_iter().filter_map(sum).collect();
    devices.iter().map(|&device| sums.iter().map(|sum| sum.to(device)).collect()).collect()
}
