//! The tensors that were live on a device at one time, by replaying what its records made and freed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::Serialize;

use super::Trace;
use super::record::{Record, Time};
use super::survey::{Survey, seconds};

/// A parameter, or the tensors of one shape that one line made in jobs of one name.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Holding {
    /// The call that made them.
    pub operation: String,
    /// Their dtype and shape; of the first, if the call makes several at once.
    pub tensor: String,
    /// The file and line of the call.
    pub line: String,
    /// How many times it made them.
    pub count: u64,
    /// Their size together.
    pub bytes: u64,
    /// The parameter's name. Weights that an optimizer has made during the trace go by the line of its step instead.
    pub parameter: String,
    /// The name of the job that made them.
    pub job: String,
}

/// What one device held at one time, from [`Trace::memory_at`]. `Display` gives a table, whose length is the precision.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LiveMemory {
    /// The device, after its rank if the trace has several.
    pub device: String,
    /// The time since the trace began.
    pub seconds: f64,
    /// The bytes in its tensors.
    pub bytes: u64,
    /// What those tensors were; the largest first.
    pub holdings: Vec<Holding>,
}

impl Trace {
    /// The live tensors of each device, as of its last record that had begun by this time since the trace began.
    pub fn memory_at(&self, time: Duration) -> Vec<LiveMemory> {
        let survey = Survey::of(self);
        let time = Time::try_from(time.as_nanos()).unwrap_or(Time::MAX).min(self.end());
        let device = |(&place, records): (_, &Vec<&Record>)| {
            let mut holdings = holdings(self, records, records.partition_point(|record| record.start <= time));
            holdings.retain(|holding| holding.tensor != BETWEEN_PARTS);
            let bytes = holdings.iter().fold(0, |sum: u64, holding| sum.saturating_add(holding.bytes));
            LiveMemory { device: survey.label(place), seconds: seconds(time), bytes, holdings }
        };
        survey.devices.iter().map(device).collect()
    }
}

const BETWEEN_PARTS: &str = "(between its parts)";

/// The tensors that are live after the first `count` of a device's records.
pub(super) fn holdings(trace: &Trace, device: &[&Record], count: usize) -> Vec<Holding> {
    let place = device.first().map(|record| record.place());
    // One task may have made many of the earlier ones, so a free is matched by its size too.
    let mut earlier = HashMap::<[u64; 2], Vec<&Record>>::new();
    for tensor in trace.earlier.iter().filter(|tensor| Some(tensor.place()) == place) {
        earlier.entry([tensor.id, tensor.made_bytes]).or_default().push(tensor);
    }
    let mut made = HashMap::<u64, (&Record, u64)>::new();
    for &record in &device[..count] {
        for free @ [id, freed] in &record.freed {
            match made.remove(id) {
                Some((maker, bytes)) => made.extend((bytes > *freed).then(|| (*id, (maker, bytes - freed)))),
                None => _ = earlier.get_mut(free).and_then(Vec::pop),
            }
        }
        made.extend((record.made_bytes > 0).then_some((record.id, (record, record.made_bytes))));
    }

    let mut groups = BTreeMap::<_, Holding>::new();
    let mut add = |maker: &'_ Record, tensor: String, bytes: u64, count: u64| {
        let key = (maker.parameter.clone(), maker.title(), tensor.clone(), maker.line.clone(), maker.job.clone());
        let group = groups.entry(key).or_insert_with(|| Holding {
            operation: maker.title(),
            tensor,
            line: maker.line.to_string(),
            parameter: maker.parameter.to_string(),
            job: maker.job.to_string(),
            ..Holding::default()
        });
        group.count += count;
        group.bytes = group.bytes.saturating_add(bytes);
    };
    let last = device[..count].iter().rfind(|record| record.kind.is_message());
    let mut unknown = last.map_or(0, |record| record.live_bytes.saturating_sub(record.temporary_bytes));
    if let Some(last) = last.filter(|last| last.temporary_bytes > 0) {
        add(last, BETWEEN_PARTS.into(), last.temporary_bytes, 0);
    }
    // One without a name had been freed already, and is there only to take its own free.
    let earlier = earlier.into_values().flatten().filter(|tensor| !tensor.name.is_empty());
    for (maker, bytes) in made.into_values().chain(earlier.map(|tensor| (tensor, tensor.made_bytes))) {
        add(maker, format!("{} {}", &*maker.dtype, &*maker.output), bytes, 1);
        unknown = unknown.saturating_sub(bytes);
    }
    let rest = Holding { operation: "(made before the recording)".into(), bytes: unknown, ..Holding::default() };
    let mut all: Vec<Holding> = groups.into_values().chain((unknown > 0).then_some(rest)).collect();
    all.sort_by_key(|holding| Reverse(holding.bytes));
    all
}
