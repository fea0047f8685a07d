//! Requests to the hub: redirects, the token, and which failures are worth another try.
//!
//! No message here has a token, an address or a server's own words, since any of them may hold a secret.

use std::error::Error as _;
use std::fmt;
use std::time::{Duration, SystemTime};

use ureq::{ErrorKind, Response};
use url::Url;

use super::settings;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 5;
/// It doubles with each retry.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes.
const MAX_WAIT: Duration = Duration::from_secs(310);

pub(super) type Outcome<T> = Result<T, Failure>;

pub(super) enum Failure {
    /// The hub may not be asked, or no connection to it could be made.
    Unreachable(String),
    /// Another try may succeed. `wait` is what the server asked for.
    Passing {
        cause: String,
        wait: Option<Duration>,
    },
    Lasting(String),
}

impl Failure {
    pub(super) fn passing(cause: impl fmt::Display) -> Self {
        Self::Passing { cause: cause.to_string(), wait: None }
    }

    pub(super) fn lasting(cause: impl fmt::Display) -> Self {
        Self::Lasting(cause.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unreachable(cause) | Self::Passing { cause, .. } | Self::Lasting(cause)) = self;
        f.write_str(cause)
    }
}

/// Tries until the outcome is not a passing failure. The count of retries starts again whenever `progress` is higher
/// than it has been, so that a long download outlasts any number of cuts.
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Outcome<T>, progress: impl Fn() -> u64) -> Outcome<T> {
    let mut furthest = progress();
    let mut retries = 0;
    loop {
        let (cause, asked) = match attempt() {
            Err(Failure::Passing { cause, wait }) => (cause, wait),
            outcome => return outcome,
        };
        if progress() > furthest {
            furthest = progress();
            retries = 0;
        }
        let wait = asked.unwrap_or(FIRST_WAIT * (1 << retries));
        if wait > MAX_WAIT {
            return Err(Failure::Lasting(format!("{cause}; try again in {} s", wait.as_secs())));
        }
        if retries == MAX_RETRIES {
            return Err(Failure::Lasting(format!("{cause}, after {MAX_RETRIES} retries")));
        }
        tracing::warn!(target: "consort::fallback", "the hub: {cause}; trying again in {wait:.1?}");
        std::thread::sleep(wait);
        retries += 1;
    }
}

/// The address of a path at the hub. A slash within a segment is escaped.
pub(super) fn address<'a>(segments: impl IntoIterator<Item = &'a str>) -> Outcome<Url> {
    let mut url = settings::endpoint().map_err(Failure::lasting)?;
    url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(segments);
    Ok(url)
}

/// The answers to a request, from the first to the last of its redirects.
pub(super) struct Answers {
    redirects: Vec<Response>,
    pub last: Response,
}

impl Answers {
    /// The first value that any of them has for a header.
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.redirects.iter().chain([&self.last]).find_map(|answer| answer.header(name))
    }
}

/// Asks for a file from byte `from` on. Redirects are followed here, and not by the client, because the hub describes a
/// file in its redirect, and each hop has its own proxy. A status of 404 or 416 is left to the caller.
pub(super) fn request(method: &str, first: &Url, from: u64) -> Outcome<Answers> {
    if settings::is_offline() {
        return Err(Failure::Unreachable("it is not in the cache, and HF_HUB_OFFLINE is set".into()));
    }
    let token = settings::token().map_err(Failure::lasting)?;
    let mut url = first.clone();
    let mut redirects = Vec::new();
    while redirects.len() <= MAX_REDIRECTS {
        let is_hub = is_same_server(first, &url);
        let last = send(method, &url, token.as_deref().filter(|_| is_hub), from)?;
        let Some(location) = last.header("location").filter(|_| (300..400).contains(&last.status())) else {
            check_status(&last, is_hub, token.is_some())?;
            return Ok(Answers { redirects, last });
        };
        url = url.join(location).map_err(|cause| Failure::lasting(format!("it redirects to no address: {cause}")))?;
        // The store of large files has nothing to add to the hub's description.
        let leads_to_store = last.has("x-linked-size") || !is_same_server(first, &url);
        if method == "HEAD" && last.has("x-repo-commit") && leads_to_store {
            return Ok(Answers { redirects, last });
        }
        redirects.push(last);
    }
    Err(Failure::Lasting(format!("it redirects more than {MAX_REDIRECTS} times")))
}

/// Whether the token may go to `next`. A move from http to https on the same host is no change of server.
fn is_same_server(first: &Url, next: &Url) -> bool {
    let is_upgrade = next.scheme() == "https" && first.port().is_none() && next.port().is_none();
    first.origin() == next.origin() || (is_upgrade && first.host() == next.host())
}

fn send(method: &str, url: &Url, token: Option<&str>, from: u64) -> Outcome<Response> {
    let user_agent = concat!("consort/", env!("CARGO_PKG_VERSION"));
    let mut agent = ureq::builder().redirects(0).timeout_read(settings::timeout()).user_agent(user_agent);
    if let Some(proxy) = settings::proxy(url).map_err(Failure::lasting)? {
        agent = agent.proxy(proxy);
    }
    // Sizes and ranges must be those of the file, not of a compressed form.
    let mut request = agent.build().request_url(method, url).set("Accept-Encoding", "identity");
    if let Some(token) = token {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    if from > 0 {
        request = request.set("Range", &format!("bytes={from}-"));
    }
    let failure = match request.call() {
        Ok(response) | Err(ureq::Error::Status(_, response)) => return Ok(response),
        Err(ureq::Error::Transport(failure)) => failure,
    };
    let detail = failure.source().map(|source| format!(": {source}")).unwrap_or_default();
    let cause = format!("{}: {}{detail}", url.host_str().unwrap_or_default(), failure.kind());
    Err(match failure.kind() {
        ErrorKind::Dns | ErrorKind::ConnectionFailed | ErrorKind::ProxyConnect => Failure::Unreachable(cause),
        ErrorKind::Io | ErrorKind::BadStatus => Failure::passing(cause),
        _ => Failure::Lasting(cause),
    })
}

fn check_status(response: &Response, is_hub: bool, has_token: bool) -> Outcome<()> {
    let status = response.status();
    let advice = match has_token {
        true => "the token in use is invalid or has no access; set HF_TOKEN to one that has",
        false => "a token is needed: set HF_TOKEN, or run `hf auth login`",
    };
    let refusal = match (status, response.header("x-error-code")) {
        (_, Some("GatedRepo")) => format!("the model is gated, so accept its terms on its page; {advice}"),
        (_, Some("RevisionNotFound")) => "the model has no such revision".into(),
        (_, Some("RepoNotFound")) => format!("there is no such model, or else it is private and {advice}"),
        (401 | 403, _) if is_hub => {
            format!("status {status}: if the model exists, it is gated or private and {advice}")
        }
        (200 | 206 | 404 | 416, _) => return Ok(()),
        (408 | 429 | 500 | 502..=504, _) => {
            return Err(Failure::Passing { cause: format!("status {status}"), wait: asked_wait(response) });
        }
        _ => format!("status {status}"),
    };
    Err(Failure::Lasting(refusal))
}

/// From `Retry-After`, in seconds or as a date, or from the `t` of the hub's `RateLimit`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let from_limit = || response.header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let text = response.header("retry-after").or_else(from_limit)?;
    let until = || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).or_else(until)
}
