//! A finished recording, and what can be made of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::order::sort;
use super::record::{Kind, Place, Record, Time};
use super::{Peak, Summary, chrome, page};
use crate::error::ensure;
use crate::library::file;
use crate::{Error, Result};

pub(super) const MAX_RECORDS: usize = 10_000_000;
/// No time in a trace is later than this, about three years, so that sums of times cannot overflow.
pub(super) const MAX_TIME: Time = 100_000_000_000_000_000;

/// What devices and their callers did during a recording. It comes from a [`Profiler`](super::Profiler) or a file.
#[derive(Clone, PartialEq)]
pub struct Trace {
    /// In the order of their starts.
    pub(super) records: Vec<Record>,
    /// The tensors that were live on each device before its first record.
    pub(super) earlier: Vec<Record>,
    /// How many later records a buffer has refused, and how many earlier ones a ring has forgotten.
    pub(super) dropped: u64,
    pub(super) overwritten: u64,
    /// Why a flight recorder saved it.
    pub(super) reason: String,
    pub(super) peaks: Vec<Peak>,
    /// When it began, in microseconds since 1970.
    pub(super) began: u64,
}

impl Trace {
    pub(super) fn new(mut records: Vec<Record>, began: u64) -> Self {
        sort(&mut records);
        Self {
            records,
            earlier: Vec::new(),
            dropped: 0,
            overwritten: 0,
            reason: String::new(),
            peaks: Vec::new(),
            began,
        }
    }

    /// Reads a file that [`save`](Self::save) wrote, plain or gzipped.
    ///
    /// # Errors
    ///
    /// If it is cut off, is another program's trace, is of a newer format, or has over ten million records.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        File::open(path)
            .map_err(|cause| cause.to_string())
            .and_then(chrome::read)
            .map_err(|cause| Error::file(path, cause))
    }

    /// Writes Chrome trace JSON, which Perfetto opens; gzipped if the name ends in `.gz`. The file appears whole or not
    /// at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let gzipped = path.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
        file::replace(path.as_ref(), |draft| Ok(self.write(&mut File::create(draft)?, gzipped)?))
    }

    pub(super) fn write(&self, sink: &mut dyn Write, gzipped: bool) -> std::io::Result<()> {
        if !gzipped {
            return chrome::write(self, &mut BufWriter::with_capacity(1 << 18, sink));
        }
        let mut encoder = GzEncoder::new(sink, Compression::fast());
        chrome::write(self, &mut BufWriter::with_capacity(1 << 18, &mut encoder as &mut dyn Write))?;
        encoder.try_finish()
    }

    /// Writes one page, with a timeline, plots and the [`summary`](Self::summary), that uses no network.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        file::replace(path.as_ref(), |draft| Ok(page::write(self, None, &mut BufWriter::new(File::create(draft)?))?))
    }

    /// As [`save_html`](Self::save_html), with a [comparison](Self::against) to an earlier trace.
    pub fn save_html_against(&self, path: impl AsRef<Path>, baseline: &Self) -> Result<()> {
        let comparison = Some(self.against(baseline));
        file::replace(path.as_ref(), |draft| {
            Ok(page::write(self, comparison, &mut BufWriter::new(File::create(draft)?))?)
        })
    }

    /// Where the time and the memory went, and what to do about it.
    pub fn summary(&self) -> Summary {
        Summary::of(self)
    }

    /// Marks it as that of one rank of a cluster, so that it can be merged with the others'.
    #[must_use]
    pub fn of_rank(mut self, rank: u32) -> Self {
        self.records.iter_mut().chain(&mut self.earlier).for_each(|record| record.rank = rank);
        self.peaks.iter_mut().for_each(|peak| peak.rank = rank);
        self
    }

    /// Joins the traces of different ranks. They are aligned by their machines' clocks.
    ///
    /// # Errors
    ///
    /// If both have one rank, or they are too large or too far apart.
    pub fn merge(self, other: Self) -> Result<Self> {
        let ranks = self.ranks();
        let common = other.ranks().into_iter().find(|rank| ranks.contains(rank));
        ensure!(common.is_none(), Invalid, "two of the traces are of rank {}", common.unwrap_or_default());
        ensure!(
            self.records.len() + other.records.len() <= MAX_RECORDS,
            Invalid,
            "together the traces have over {MAX_RECORDS} records"
        );
        let (mut first, mut second) = if self.began <= other.began { (self, other) } else { (other, self) };
        let delay = (second.began - first.began).saturating_mul(1000);
        ensure!(delay.saturating_add(second.end()) <= MAX_TIME, Invalid, "the traces began years apart");
        for record in &mut second.records {
            record.start += delay;
            record.queued_ns += if record.kind == Kind::Span { 0 } else { delay };
        }
        first.records.append(&mut second.records);
        sort(&mut first.records);
        first.earlier.append(&mut second.earlier);
        first.peaks.append(&mut second.peaks);
        first.dropped = first.dropped.saturating_add(second.dropped);
        first.overwritten = first.overwritten.saturating_add(second.overwritten);
        if first.reason.is_empty() {
            first.reason = second.reason;
        }
        Ok(first)
    }

    /// How many records it has.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether nothing was recorded.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// How many more did not fit in the profiler's buffer.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// The peak of a record's device in its dtype, or else in `f32`.
    pub(super) fn peak_for(&self, record: &Record) -> Option<&Peak> {
        let own = self.peaks.iter().filter(|peak| (peak.rank, &*peak.device) == record.place());
        own.max_by_key(|peak| (peak.dtype == *record.dtype, peak.dtype == "f32"))
    }

    pub(super) fn end(&self) -> Time {
        self.records.iter().map(Record::end).max().unwrap_or(0)
    }

    pub(super) fn ranks(&self) -> std::collections::BTreeSet<u32> {
        let mut ranks = std::collections::BTreeSet::new();
        self.records.iter().for_each(|record| _ = ranks.insert(record.rank));
        ranks
    }

    /// What each device did, in order.
    pub(super) fn devices(&self) -> BTreeMap<Place<'_>, Vec<&Record>> {
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        for record in self.records.iter().filter(|record| record.kind.occupies_device()) {
            devices.entry(record.place()).or_default().push(record);
        }
        devices
    }
}

impl std::fmt::Debug for Trace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trace").field("records", &self.len()).field("dropped", &self.dropped).finish()
    }
}
