//! The jobs of a trace, and which of them worked for which.
//!
//! A *request* is a job that its user would ask about: it is no batch, nor part of one, nor a nameless part of another,
//! nor one that the library runs for itself.

use std::collections::{BTreeSet, HashMap};

use super::Trace;
use super::record::{Kind, Record};

/// A damaged file may have jobs that are each other's parents.
const MAX_NESTING: usize = 64;
/// The jobs that the library runs for itself.
const HOUSEKEEPING: [&str; 4] = ["building a replica", "inspecting a replica", "idle", "measuring peaks"];

pub(super) struct Jobs {
    /// A job whose end the trace lacks has a record that spans its work, with no totals.
    pub all: Vec<Record>,
    places: HashMap<(u32, u64), usize>,
    /// For each job, the requests that share its work.
    requests: Vec<Vec<usize>>,
}

impl Jobs {
    pub(super) fn of(trace: &Trace) -> Self {
        let mut all: Vec<Record> = trace.records.iter().filter(|record| record.kind == Kind::Job).cloned().collect();
        let mut places: HashMap<_, _> =
            all.iter().enumerate().map(|(place, job)| ((job.rank, job.caller), place)).collect();
        for record in trace.records.iter().filter(|record| record.kind.is_message() && record.is_of_job()) {
            let place = *places.entry((record.rank, record.caller)).or_insert_with(|| {
                let Record { rank, caller, job, priority, thread, queued_ns: start, .. } = record.clone();
                all.push(Record { kind: Kind::Job, rank, caller, job, priority, thread, start, ..Record::default() });
                all.len() - 1
            });
            let job = &mut all[place];
            if job.totals.is_none() {
                let end = job.end().max(record.end());
                job.start = job.start.min(record.queued_ns);
                job.duration = end - job.start;
            }
        }
        let mut jobs = Self { all, places, requests: Vec::new() };
        jobs.requests = (0..jobs.all.len()).map(|job| jobs.find_requests(job)).collect();
        jobs
    }

    /// The job that queued a message.
    pub(super) fn of_record(&self, record: &Record) -> Option<usize> {
        record.is_of_job().then(|| self.places.get(&(record.rank, record.caller)).copied())?
    }

    fn parent(&self, job: usize) -> Option<usize> {
        let job = &self.all[job];
        self.places.get(&(job.rank, job.totals.as_ref()?.parent)).copied()
    }

    /// If it is a batch, the jobs that it answered.
    fn answered(&self, job: usize) -> impl Iterator<Item = usize> {
        let job = &self.all[job];
        let numbers = job.totals.iter().flat_map(|totals| &totals.requests);
        numbers.filter_map(|&number| self.places.get(&(job.rank, number)).copied())
    }

    pub(super) fn is_batch(&self, job: usize) -> bool {
        self.all[job].totals.as_ref().is_some_and(|totals| !totals.requests.is_empty())
    }

    pub(super) fn is_request(&self, job: usize) -> bool {
        let record = &self.all[job];
        let is_in_batch = record.totals.as_ref().is_some_and(|totals| totals.in_batch);
        !is_in_batch && !HOUSEKEEPING.contains(&&*record.job) && (!record.job.is_empty() || self.parent(job).is_none())
    }

    /// The job itself, and those that it was started in.
    fn ancestry(&self, job: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(job), |&job| self.parent(job)).take(MAX_NESTING)
    }

    fn find_requests(&self, job: usize) -> Vec<usize> {
        let request = |job: usize| self.ancestry(job).find(|&job| self.is_request(job));
        match self.ancestry(job).find(|&job| self.is_batch(job) || self.is_request(job)) {
            Some(batch) if self.is_batch(batch) => self.answered(batch).filter_map(request).collect(),
            other => other.into_iter().collect(),
        }
    }

    /// The requests that share a job's work equally.
    pub(super) fn requests_of(&self, job: usize) -> &[usize] {
        &self.requests[job]
    }

    /// A job, and all that it worked for: those that it was started in, the jobs that those answered, and theirs.
    pub(super) fn helped_by(&self, job: usize) -> BTreeSet<usize> {
        let answered = self.ancestry(job).flat_map(|outer| self.answered(outer));
        answered.chain([job]).flat_map(|job| self.ancestry(job)).collect()
    }

    /// A job, and all that worked for it: the jobs that it started, its batches, and so on down.
    pub(super) fn helpers_of(&self, job: usize) -> BTreeSet<usize> {
        let mut helpers = vec![Vec::new(); self.all.len()];
        for helper in 0..self.all.len() {
            self.parent(helper)
                .into_iter()
                .chain(self.answered(helper))
                .for_each(|helped| helpers[helped].push(helper));
        }
        let mut found = BTreeSet::new();
        let mut unvisited = vec![job];
        while let Some(job) = unvisited.pop() {
            if found.insert(job) {
                unvisited.extend(&helpers[job]);
            }
        }
        found
    }

    /// Its name, or else its number.
    pub(super) fn name(&self, job: usize) -> String {
        let job = &self.all[job];
        if job.job.is_empty() { format!("#{}", job.caller) } else { job.job.to_string() }
    }
}
