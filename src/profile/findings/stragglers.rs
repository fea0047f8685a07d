//! A replica that the others wait for.

use std::collections::BTreeMap;

use super::{Finding, FindingKind, Occasions};
use crate::profile::record::{Kind, Place, Record};
use crate::profile::survey::{Survey, seconds};
use crate::profile::text::Seconds;

/// A straggler is the slowest in three quarters of at least this many steps, and takes this many times the others' mean.
const STEPS: u64 = 4;
const LAG: f64 = 1.5;

/// How one replica has done against the others of its trainer.
#[derive(Default)]
struct Standing {
    passes: Occasions<()>,
    slowest: u64,
    others: f64,
}

pub(super) fn find(survey: &Survey) -> Vec<Finding> {
    let (mut steps, mut standings) = (BTreeMap::<_, Vec<&Record>>::new(), BTreeMap::<(&str, Place), Standing>::new());
    for pass in survey.trace.records.iter().filter(|record| record.kind == Kind::Pass) {
        steps.entry((&*pass.line, pass.id)).or_default().push(pass);
    }
    for ((line, _), passes) in steps.into_iter().filter(|(_, passes)| passes.len() > 1) {
        let (total, longest) = (
            passes.iter().map(|pass| seconds(pass.duration)).sum::<f64>(),
            passes.iter().map(|pass| pass.duration).max(),
        );
        for pass in &passes {
            let standing = standings.entry((line, (pass.rank, &pass.device))).or_default();
            standing.passes.add(pass.start..pass.end(), ());
            standing.slowest += u64::from(Some(pass.duration) == longest);
            standing.others += (total - seconds(pass.duration)) / (passes.len() - 1) as f64;
        }
    }
    let finding = |((line, place), Standing { passes, slowest, others }): ((&str, _), _)| {
        let steps = passes.count;
        let own = seconds(passes.time);
        let (worst, ()) = passes.worst.filter(|_| steps >= STEPS && 4 * slowest >= 3 * steps && own > LAG * others)?;
        let [mine, theirs] = [own, others].map(|total| Seconds(total / steps as f64));
        let device = survey.label(place);
        let message = format!(
            "{device} was the slowest replica in {slowest} of {steps} steps: its passes took {mine}, and the others' \
             {theirs}. Give it a smaller shard, as `Sharding::Measured` does, or train without it."
        );
        Some(Finding { seconds: own - others, ..Finding::new(FindingKind::Straggler, device, message, line, &worst) })
    };
    standings.into_iter().filter_map(finding).collect()
}
