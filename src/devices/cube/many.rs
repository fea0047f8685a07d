//! One launch for the same work on many tensors, such as all the parameters of a model.
//!
//! Each member of a launch has its own arguments and its own range of groups. A launch holds members of one structure,
//! and a power of two of them, so that any list of tensors needs only a few kernels.

use std::collections::BTreeMap;

use super::gpu::Gpu;
use super::kernel::{Code, GROUP, Kernel};
use super::lang::{State, Value, either, when};
use crate::Result;

/// The most members in a launch. Its code grows with them.
const MAX_MEMBERS: usize = 32;

/// The members of one launch. `C` is what each has bound.
pub(super) struct Members<C> {
    /// Each one's first group, and its code.
    ranges: Vec<(Value, C)>,
    pub groups: usize,
}

impl<C> Members<C> {
    /// Runs `code` for the member that a group belongs to, with the group's number within that member.
    pub(super) fn dispatch<S: State>(&self, group: Value, like: S, code: &impl Fn(&C, Value) -> S) -> S {
        search(&self.ranges, group, like, code)
    }
}

fn search<C, S: State>(ranges: &[(Value, C)], group: Value, like: S, code: &impl Fn(&C, Value) -> S) -> S {
    match ranges.split_at(ranges.len() / 2) {
        ([], [(first, member)]) => code(member, group - *first),
        (low, high) => either(
            group.lt(high[0].0),
            like.clone(),
            || search(low, group, like.clone(), code),
            || search(high, group, like.clone(), code),
        ),
    }
}

/// Shares out items among launches. `bind` gives an item's number of groups and its code. `launch` may bind one more
/// buffer.
pub(super) fn in_launches<T, C>(
    gpu: &Gpu,
    name: &'static str,
    items: &[T],
    bind: impl Fn(&mut Kernel, &T) -> (usize, C),
    mut launch: impl FnMut(Kernel, Members<C>) -> Result<()>,
) -> Result<()> {
    let mut alike = BTreeMap::<u128, (usize, Vec<&T>)>::new();
    for item in items {
        let mut alone = gpu.kernel(name);
        if bind(&mut alone, item).0 > 0 {
            alike.entry(alone.structure()).or_insert((alone.room_for_copies(), Vec::new())).1.push(item);
        }
    }
    for (room, items) in alike.values() {
        let mut items = &items[..];
        while !items.is_empty() {
            let count = 1 << items.len().min(*room).min(MAX_MEMBERS).ilog2();
            let mut kernel = gpu.kernel(name).depending_on(count);
            let mut members = Members { ranges: Vec::new(), groups: 0 };
            for item in items.split_off(..count).expect("there are that many") {
                kernel.share_no_earlier_buffer();
                let (groups, code) = bind(&mut kernel, item);
                members.ranges.push((kernel.size(members.groups), code));
                members.groups += groups;
            }
            launch(kernel, members)?;
        }
    }
    Ok(())
}

/// As [`Kernel::for_each`], for each item. `bind` gives an item's number of threads and their code. `launched` is called
/// after each launch.
pub(super) fn for_each<T, C: Fn(Value) + Code>(
    gpu: &Gpu,
    name: &'static str,
    items: &[T],
    bind: impl Fn(&mut Kernel, &T) -> (usize, C),
    mut launched: impl FnMut(),
) -> Result<()> {
    let bind = |kernel: &mut Kernel, item: &T| {
        let (threads, code) = bind(kernel, item);
        (threads.div_ceil(GROUP), (kernel.size(threads), code))
    };
    in_launches(gpu, name, items, bind, |kernel, members| {
        kernel.in_groups(members.groups, move |group, thread| {
            members.dispatch(group, [], &|(end, code), group| {
                let number = group * GROUP + thread;
                when(number.lt(*end), || code(number));
                []
            });
        })?;
        launched();
        Ok(())
    })
}
