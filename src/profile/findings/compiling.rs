//! A call whose kernels are compiled long after the first step, as when its source or its form keeps changing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Finding, FindingKind, Occasions, times};
use crate::profile::record::{Kind, Record};
use crate::profile::survey::{Survey, seconds};

/// One line may compile for several shapes in the first steps. It recompiles if it does so in this many steps or jobs.
const STEPS: usize = 4;
/// Outside any, it must compile this often.
const TIMES: usize = 8;

pub(super) fn find(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (&place, device) in &survey.devices {
        let mut lines = BTreeMap::<(&str, &str), (Occasions<&Record>, BTreeSet<_>, usize)>::new();
        let compilations = device.iter().filter(|record| record.kind == Kind::Compile);
        let mut compilations: HashMap<u64, &Record> = compilations.map(|&record| (record.id, record)).collect();
        for &call in device.iter().filter(|record| record.kind == Kind::Operation) {
            let Some(compilation) = compilations.remove(&call.id) else { continue };
            let (occasions, periods, outside) = lines.entry((&call.line, &call.name)).or_default();
            occasions.add(compilation.start..compilation.end(), call);
            let job = || survey.jobs.of_record(call).map(|job| (Kind::Job as u8, job));
            match survey.steps.of_record(call).map(|step| (Kind::Span as u8, step)).or_else(job) {
                Some(period) => _ = periods.insert(period),
                None => *outside += 1,
            }
        }
        for ((line, name), (Occasions { count, time, worst }, periods, outside)) in lines {
            let Some((worst, call)) = worst.filter(|_| periods.len() >= STEPS || outside >= TIMES) else { continue };
            let device = survey.label(place);
            let message = format!(
                "`{name}` had kernels compiled on {device} {}, once for {} {}. Keep its dtypes, layouts and joined operations \
                 the same from step to step, and pass a changing number as an argument, not in a kernel's source.",
                times(count),
                &*call.dtype,
                &*call.shapes,
            );
            let finding = Finding::new(FindingKind::Recompilation, device, message, line, &worst);
            findings.push(Finding { seconds: seconds(time), ..finding });
        }
    }
    findings
}
