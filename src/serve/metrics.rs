//! Counts of requests and tokens, and the state of the devices, in Prometheus's text format.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;

use super::routes::{Route, Service};
use crate::nn::PagedKvStatus;
use crate::{Priority, ReplicaStatus, Status, statuses};

/// The upper bounds of a histogram of times, in seconds.
const BOUNDS: [f64; 9] = [0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

/// What follows a metric's name, and a value.
type Sample = (String, f64);

#[derive(Clone, Copy, Default)]
struct Histogram {
    within: [u64; BOUNDS.len()],
    count: u64,
    seconds: f64,
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.within.iter_mut().zip(BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        self.count += 1;
        self.seconds += seconds;
    }

    fn samples(&self, own: &[(&str, &str)]) -> Vec<Sample> {
        let bounds = BOUNDS.iter().map(f64::to_string).zip(self.within).chain([("+Inf".into(), self.count)]);
        let buckets = bounds
            .map(|(bound, count)| (format!("_bucket{}", labels(&[own, &[("le", &bound)]].concat())), count as f64));
        let totals = [("_sum", self.seconds), ("_count", self.count as f64)];
        buckets.chain(totals.map(|(end, value)| (format!("{end}{}", labels(own)), value))).collect()
    }
}

#[derive(Clone, Default)]
struct Counts {
    requests: BTreeMap<(Route, u16), u64>,
    request_times: BTreeMap<Route, Histogram>,
    first_tokens: BTreeMap<Priority, Histogram>,
    next_tokens: BTreeMap<Priority, Histogram>,
    /// For each model, those that it has read and those that it has written.
    tokens: BTreeMap<String, [usize; 2]>,
}

#[derive(Default)]
pub(super) struct Metrics(Mutex<Counts>);

impl Metrics {
    pub(super) fn count_request(&self, route: Route, status: StatusCode, time: Duration) {
        let mut counts = self.0.lock();
        *counts.requests.entry((route, status.as_u16())).or_default() += 1;
        counts.request_times.entry(route).or_default().add(time);
    }

    pub(super) fn count_tokens(&self, model: &str, read: usize, written: usize) {
        let mut counts = self.0.lock();
        let totals = counts.tokens.entry(model.into()).or_default();
        *totals = [totals[0] + read, totals[1] + written];
    }

    pub(super) fn time_first_token(&self, priority: Priority, time: Duration) {
        self.0.lock().first_tokens.entry(priority).or_default().add(time);
    }

    pub(super) fn time_next_token(&self, priority: Priority, time: Duration) {
        self.0.lock().next_tokens.entry(priority).or_default().add(time);
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<String> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}

fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = Sample>) -> String {
    let samples: String = samples.into_iter().map(|(labels, value)| format!("{name}{labels} {value}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
}

pub(super) fn render(service: &Service) -> String {
    let counts = service.metrics.0.lock().clone();
    [requests(service, &counts), generation(service, &counts), devices(service)].concat()
}

fn requests(service: &Service, counts: &Counts) -> String {
    let by_route = counts.requests.iter().map(|((route, status), &count)| {
        (labels(&[("route", route.path()), ("status", &status.to_string())]), count as f64)
    });
    let times = counts.request_times.iter().flat_map(|(route, times)| times.samples(&[("route", route.path())]));
    let in_progress = |&priority: &Priority| {
        (labels(&[("priority", &priority.to_string())]), service.admission.in_progress(priority) as f64)
    };
    let embeddings = counts.requests.iter().filter(|((route, _), _)| *route == Route::Embeddings);
    let embeddings = embeddings.map(|((_, status), &count)| (labels(&[("status", &status.to_string())]), count as f64));
    let embedding_times = counts.request_times.get(&Route::Embeddings).copied().unwrap_or_default();
    [
        family("consort_requests_total", "counter", "Requests that were answered.", by_route),
        family("consort_request_seconds", "histogram", "The time to answer, or to begin a stream.", times),
        family(
            "consort_requests_in_progress",
            "gauge",
            "Places of the capacity that are taken.",
            Priority::ALL.iter().map(in_progress),
        ),
        family("embedding_requests_total", "counter", "Requests for embeddings that were answered.", embeddings),
        family("embedding_request_seconds", "histogram", "The time to answer those.", embedding_times.samples(&[])),
    ]
    .concat()
}

fn generation(service: &Service, counts: &Counts) -> String {
    let tokens = |name, help, part: usize| {
        family(
            name,
            "counter",
            help,
            counts.tokens.iter().map(|(model, totals)| (labels(&[("model", model)]), totals[part] as f64)),
        )
    };
    let times = |name, help, times: &BTreeMap<Priority, Histogram>| {
        family(
            name,
            "histogram",
            help,
            times.iter().flat_map(|(priority, times)| times.samples(&[("priority", &priority.to_string())])),
        )
    };
    let mut caches = Vec::new();
    for served in &service.catalog.writers {
        let own = served.model.generator.caches().into_iter();
        caches.extend(
            own.map(|(device, status)| (labels(&[("device", &device.to_string()), ("model", &served.name)]), status)),
        );
    }
    let cache = |name, kind, help, value: fn(&PagedKvStatus) -> f64| {
        family(name, kind, help, caches.iter().map(|(labels, status)| (labels.clone(), value(status))))
    };
    [
        tokens("consort_prompt_tokens_total", "Tokens in inputs.", 0),
        tokens("consort_generated_tokens_total", "Tokens that were generated.", 1),
        times("consort_first_token_seconds", "The time to a request's first token.", &counts.first_tokens),
        times("consort_next_token_seconds", "The time between a request's tokens.", &counts.next_tokens),
        cache("consort_cache_bytes", "gauge", "Memory for keys and values.", |x| x.bytes as f64),
        cache("consort_cache_used_tokens", "gauge", "Cached tokens of texts in progress.", |x| x.used_tokens as f64),
        cache("consort_cache_retained_tokens", "gauge", "Cached tokens of texts that have ended.", |x| {
            x.retained_tokens as f64
        }),
        cache("consort_cache_set_aside_total", "counter", "Texts that lost their cache for want of room.", |x| {
            x.set_aside as f64
        }),
    ]
    .concat()
}

fn devices(service: &Service) -> String {
    let replicas = service.catalog.replicas();
    let actors = statuses();
    let label = |device: crate::Device| labels(&[("device", &device.to_string())]);
    let replica = |name, kind, help, value: fn(&ReplicaStatus) -> u64| {
        family(name, kind, help, replicas.iter().map(|replica| (label(replica.device), value(replica) as f64)))
    };
    let actor = |name, kind, help, value: fn(&Status) -> f64| {
        family(name, kind, help, actors.iter().map(|actor| (label(actor.device), value(actor))))
    };
    let running = |actor: &Status| actor.running.as_ref().map_or(0.0, |running| running.elapsed.as_secs_f64());
    [
        replica("consort_replica_up", "gauge", "Whether the device is given work.", |x| x.problem.is_none().into()),
        replica("consort_replica_jobs", "gauge", "The batches and the texts on the device.", |x| x.jobs as u64),
        replica("consort_replica_rebuilds_total", "counter", "Recoveries of the device.", |x| x.rebuilds),
        actor("consort_queue_messages", "gauge", "Messages in the actor's queue.", |x| x.queued as f64),
        actor("consort_running_seconds", "gauge", "How long the current operation has run.", running),
        actor("consort_live_bytes", "gauge", "Memory in tensors.", |x| x.live_bytes as f64),
        actor("consort_operations_total", "counter", "Operations that ran.", |x| x.operations as f64),
        actor("consort_cancelled_total", "counter", "Operations that were dropped.", |x| x.cancelled as f64),
        actor("consort_failures_total", "counter", "Operations that failed.", |x| x.failures as f64),
    ]
    .concat()
}
