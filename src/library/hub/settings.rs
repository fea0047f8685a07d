//! The environment variables of Python's `huggingface_hub`, with the same meanings. One that is empty counts as unset.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use url::Url;

use crate::library::file::{self, Attempt};

/// Longer than Python's, because a caching mirror may fetch a whole file before it answers.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_SHORT_FILE: u64 = 64 << 10;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_true(value: String) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// With `~` and `$NAME` expanded.
fn path_variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| std::env::var(name).ok()).into_owned().into())
}

fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache() -> Attempt<PathBuf> {
    let named = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    Ok(named.or_else(|| Some(home()?.join("hub"))).ok_or("there is no home folder for the cache; set HF_HOME")?)
}

pub(super) fn endpoint() -> Attempt<Url> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = Url::parse(endpoint.trim_end_matches('/')).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    Ok(url.ok_or("HF_ENDPOINT is not an address that starts with https:// or http://")?)
}

pub(super) fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")).is_some_and(is_true)
}

pub(super) fn hides_progress() -> bool {
    variable("HF_HUB_DISABLE_PROGRESS_BARS").is_some_and(is_true)
}

pub(super) fn avoids_links() -> bool {
    variable("HF_HUB_DISABLE_SYMLINKS").is_some_and(is_true)
}

/// How long a server may stay silent.
pub(super) fn timeout() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
    seconds.filter(|&seconds| seconds > 0).map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
}

/// The text of a token's or a ref's file, without the space around it.
pub(super) fn short_text(path: &Path) -> io::Result<String> {
    Ok(io::read_to_string(file::decoded(File::open(path)?.take(MAX_SHORT_FILE)))?.trim().into())
}

/// It is checked here, because the HTTP client would quote a header that it cannot send.
pub(super) fn token() -> Attempt<Option<String>> {
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true) {
        return Ok(None);
    }
    let named = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(|name| Some((name, variable(name)?)));
    let (origin, text) = match (named, path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))) {
        (Some((name, text)), _) => (name.to_owned(), text),
        (None, None) => return Ok(None),
        (None, Some(path)) => match short_text(&path) {
            Ok(text) => (format!("{path:?}"), text),
            // Containers often run as a user who may not look into HOME.
            Err(cause) if !path.exists() || cause.kind() == ErrorKind::PermissionDenied => return Ok(None),
            Err(cause) => return Err(format!("cannot read the token in {path:?}: {cause}").into()),
        },
    };
    let token = text.replace(['\r', '\n'], "");
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!("the token in {origin} has a space or another character that no token has").into());
    }
    Ok(Some(token).filter(|token| !token.is_empty()))
}

/// The proxy for an address: that of its scheme or else `ALL_PROXY`, unless `NO_PROXY` exempts it.
pub(super) fn proxy(url: &Url) -> Attempt<Option<ureq::Proxy>> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    if either_case("no_proxy").is_some_and(|list| list.split(',').any(|entry| exempts(entry, url))) {
        return Ok(None);
    }
    let names = [format!("{}_proxy", url.scheme()), "all_proxy".into()];
    let Some((name, address)) = names.iter().find_map(|name| Some((name, either_case(name)?))) else { return Ok(None) };
    // The address is not quoted, since it may hold a password.
    let refusal = |_| format!("{} is not the address of an http:// or socks5:// proxy", name.to_uppercase()).into();
    ureq::Proxy::new(address.replacen("socks5h:", "socks5:", 1)).map(Some).map_err(refusal)
}

/// An entry of `NO_PROXY` is `*`, or a host with or without a scheme and a port. It covers the host's subdomains too.
fn exempts(entry: &str, url: &Url) -> bool {
    let entry = entry.trim().to_lowercase();
    let entry = entry.strip_prefix(&format!("{}://", url.scheme())).unwrap_or(&entry);
    let domain = entry.trim_start_matches(['*', '.']);
    let host = url.host_str().unwrap_or_default();
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let covers = |own: &str| own.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    entry == "*" || (!domain.is_empty() && [host, host.trim_matches(['[', ']']), &with_port].into_iter().any(covers))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_hosts_subdomains_and_ports() {
        let url = Url::parse("https://cdn.example.org/file").unwrap();
        for entry in ["*", " Example.org ", ".example.org", "cdn.example.org:443", "https://cdn.example.org"] {
            assert!(exempts(entry, &url), "{entry}");
        }
        for entry in ["", ".", "ample.org", "cdn.example.org:80", "http://cdn.example.org", "a.cdn.example.org"] {
            assert!(!exempts(entry, &url), "{entry}");
        }
        assert!(exempts("::1", &Url::parse("http://[::1]:8000").unwrap()));
    }
}
