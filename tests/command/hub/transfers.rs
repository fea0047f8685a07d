//! Downloads that are redirected, refused, cut off or wrong.

use std::fs::{self, File};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::mock::{COMMIT, Reply, Request, Server, git_id, hub, sha256};
use super::{FOLDER, MODEL, TOKEN, User, WEIGHTS, fails, faithful, succeeds, text_of, write};

const PAGE: &[u8] = b"\n<!DOCTYPE html><html><body>Sign in to use this network</body></html>";

/// A hub that alters its first reply to a request for the weights by this method.
fn once(method: &'static str, alter: impl Fn(Reply) -> Reply + Send + Sync + 'static) -> Server {
    let is_done = AtomicBool::new(false);
    hub(&MODEL, move |request, reply| {
        let is_due = request.method == method && request.path.ends_with("model.safetensors");
        if is_due && !is_done.swap(true, SeqCst) { alter(reply) } else { reply }
    })
}

/// The range that each download since the last call asked for, or nothing for the whole file.
fn ranges(hub: &Server) -> Vec<String> {
    let downloads = hub.requests().into_iter().filter(Request::is_get);
    downloads.map(|mut request| request.headers.remove("range").unwrap_or_default()).collect()
}

fn partial(user: &User) -> std::path::PathBuf {
    user.cached("blobs").join(format!("{}.incomplete", git_id(WEIGHTS)))
}

#[test]
fn a_large_file_comes_from_a_store_that_gets_no_token() {
    let store = Server::start(|request| Reply::bytes(request, WEIGHTS).with("etag", "f".repeat(64)));
    let location = format!("{}/object?signature=1", store.address);
    let hub = Server::start(move |_| {
        let redirect = Reply::new(302, b"Found").with("location", &location).with("x-repo-commit", COMMIT);
        redirect.with("x-linked-etag", format!("\"{}\"", sha256(WEIGHTS))).with("x-linked-size", WEIGHTS.len())
    });
    let user = User::of(&hub);
    succeeds(user.tensors("owner/name/FILE.gguf").env("HF_TOKEN", TOKEN));
    assert!(hub.requests().iter().all(|request| request.headers.contains_key("authorization")));
    assert!(matches!(&store.requests()[..], [only] if !only.headers.contains_key("authorization")));
    #[cfg(unix)]
    assert!(user.cached("blobs").join(sha256(WEIGHTS)).is_file());
}

#[test]
fn a_renamed_model_is_followed_with_the_token_and_a_loop_is_not() {
    let hub = hub(&MODEL, |request, reply| match request.path.strip_prefix("/owner/name") {
        Some(rest) => Reply::new(307, b"").with("location", format!("/owner/new{rest}")),
        None if request.path.starts_with("/owner/loop") => Reply::new(307, b"").with("location", &request.path),
        None => reply,
    });
    succeeds(User::of(&hub).list().env("HF_TOKEN", TOKEN));
    assert!(hub.requests().iter().all(|request| request.headers.contains_key("authorization")));
    fails(&mut User::of(&hub).tensors("owner/loop"), "redirects more than");
}

#[test]
fn a_mirror_may_send_few_headers_and_one_etag_for_every_file() {
    let other = include_bytes!("../../fixtures/formats.gguf");
    let files = [("model.safetensors", WEIGHTS), ("other.gguf", other)];
    let bare = hub(&files, |_, reply| reply.without(&["etag", "content-length"]));
    let constant = hub(&files, |_, reply| reply.with("etag", "\"../same\""));
    for mirror in [bare, constant] {
        let user = User::of(&mirror);
        for (name, bytes) in files {
            succeeds(&mut user.tensors(&format!("owner/name/{name}")));
            assert_eq!(fs::read(user.snapshot(name)).unwrap(), bytes);
        }
    }
}

#[test]
fn only_the_hubs_own_404_is_remembered() {
    for method in ["HEAD", "GET"] {
        let user = User::of(&once(method, |_| Reply::new(404, b"")));
        user.list().output().unwrap();
        assert!(!user.cached(".no_exist").join(COMMIT).join("model.safetensors").exists());
        succeeds(&mut user.list());
    }
    let user = User::of(&hub(&MODEL, faithful));
    fails(&mut user.tensors("owner/name/absent.gguf"), "no such file");
    assert!(user.cached(".no_exist").join(COMMIT).join("absent.gguf").is_file());
    // Another client may have believed a bare 404.
    write(&user.cached(".no_exist").join(COMMIT).join("model.safetensors"), "");
    succeeds(&mut user.list());
}

#[test]
fn what_is_not_the_file_is_never_cached() {
    let mut flipped = WEIGHTS.to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    let longer = [WEIGHTS, b"\0"].concat();
    for (hub, cause) in [
        (once("GET", |_| Reply::new(200, PAGE).with("content-type", "text/html")), "a web page"),
        (once("GET", move |reply| Reply { body: flipped.clone(), ..reply }), "the file's hash"),
        (once("GET", move |_| Reply::new(200, &longer).without(&["content-length"])), "size"),
    ] {
        let user = User::of(&hub);
        fails(&mut user.list(), cause);
        assert!(!user.snapshot("model.safetensors").exists() && !partial(&user).exists());
        succeeds(&mut user.list());
    }
    for (body, cause) in [(PAGE, "a web page"), (&WEIGHTS[..WEIGHTS.len() - 1], "cut off")] {
        let mirror =
            Server::start(|_| Reply::new(200, body).without(&["content-length"]).with("x-repo-commit", COMMIT));
        let user = User::of(&mirror);
        fails(&mut user.list(), cause);
        assert!(!user.snapshot("model.safetensors").exists());
    }
}

#[test]
fn without_a_hash_an_answer_must_be_of_the_files_kind() {
    let pickle = fs::read(crate::formats::fixture("bare.pt")).unwrap();
    let index = br#"{"weight_map": {"bare": "bare.pt"}}"#;
    let files = [("bare.pt", &pickle[..]), ("m.pt.index.json", index), ("shards.json", index)];
    for (name, wrong, cause) in [
        ("bare.pt", &b"<!-- proxy -->\n<html>"[..], "a web page"),
        ("bare.pt", b"<h1>Sign in</h1>", "not weights"),
        ("bare.pt", b"", "not weights"),
        ("m.pt.index.json", br#"{"error": "busy"}"#, "not an index"),
        ("shards.json", b"Service unavailable", "not JSON"),
    ] {
        let is_done = AtomicBool::new(false);
        let mirror = hub(&files, move |request, reply| match request.is_get() && !is_done.swap(true, SeqCst) {
            true => Reply::new(200, wrong),
            false => reply.without(&["etag", "content-length"]),
        });
        let user = User::of(&mirror);
        let source = format!("owner/name/{name}");
        fails(&mut user.tensors(&source), cause);
        succeeds(&mut user.tensors(&source));
    }
}

#[test]
fn a_model_whose_second_shard_failed_is_completed_by_the_next_run() {
    let [first, second] = [0, 1].map(|index| crate::formats::gguf_part(index, 2));
    let index = br#"{"weight_map": {"w0": "a.gguf", "w1": "b.gguf"}}"#;
    let is_done = AtomicBool::new(false);
    let files = [("m.gguf.index.json", &index[..]), ("a.gguf", &first), ("b.gguf", &second)];
    let user = User::of(&hub(&files, move |request, reply| {
        if request.path.ends_with("b.gguf") && !is_done.swap(true, SeqCst) { Reply::new(400, b"") } else { reply }
    }));
    fails(&mut user.list(), "status 400");
    assert!(succeeds(&mut user.list()).contains("2 tensors"));
}

#[test]
fn a_busy_hub_is_asked_again_when_it_says() {
    for method in ["HEAD", "GET"] {
        let start = Instant::now();
        succeeds(&mut User::of(&once(method, |_| Reply::new(429, b"").with("retry-after", 1))).list());
        assert!(start.elapsed() >= Duration::from_secs(1));
        succeeds(&mut User::of(&once(method, |_| Reply::new(503, b""))).list());
    }
    let past = "Sun, 06 Nov 1994 08:49:37 GMT";
    for (wait, cause) in [(past, "status 429, after 5 retries"), ("86400", "try again in 86400 s")] {
        fails(&mut User::of(&Server::start(move |_| Reply::new(429, b"").with("retry-after", wait))).list(), cause);
    }
}

#[test]
fn a_cut_body_is_resumed_however_often() {
    let step = WEIGHTS.len() / 8 + 1;
    let hub = hub(&MODEL, move |_, reply| Reply { cut: Some(step), ..reply });
    succeeds(&mut User::of(&hub).list());
    assert_eq!(ranges(&hub)[1..], Vec::from_iter((1..8).map(|count| format!("bytes={}-", count * step))));

    let silent = once("GET", |reply| Reply { cut: Some(100), stalls: true, ..reply });
    succeeds(User::of(&silent).list().env("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    assert_eq!(ranges(&silent), ["", "bytes=100-"]);
}

#[test]
fn a_download_starts_again_if_the_server_cannot_resume_or_the_start_was_wrong() {
    for (hub, start, expected) in [
        (once("GET", |_| Reply::new(200, WEIGHTS)), &WEIGHTS[..100], &["bytes=100-"][..]),
        (once("GET", |_| Reply::new(416, b"")), &WEIGHTS[..100], &["bytes=100-", ""]),
        (hub(&MODEL, faithful), &[7; 100], &["bytes=100-", ""]),
        (hub(&MODEL, faithful), WEIGHTS, &[]),
    ] {
        let user = User::of(&hub);
        write(&partial(&user), start);
        succeeds(&mut user.list());
        assert_eq!(ranges(&hub), expected);
        assert_eq!(fs::read(user.snapshot("model.safetensors")).unwrap(), WEIGHTS);
    }
}

/// Whether it came true within half a minute.
fn comes_true(condition: impl Fn() -> bool) -> bool {
    (0..3000).any(|_| {
        sleep(Duration::from_millis(10));
        condition()
    })
}

#[test]
fn a_download_that_was_killed_is_resumed_by_the_next_run() {
    let hub = once("GET", |reply| Reply { cut: Some(100), stalls: true, ..reply });
    let user = User::of(&hub);
    let mut child = user.list().spawn().unwrap();
    let has_begun = comes_true(|| partial(&user).metadata().is_ok_and(|partial| partial.len() == 100));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(has_begun && fs::read_dir(user.snapshot("")).unwrap().next().is_none());
    succeeds(&mut user.list());
    assert!(ranges(&hub) == ["", "bytes=100-"] && !partial(&user).exists());
}

#[test]
fn a_download_waits_for_pythons_lock_and_takes_its_result() {
    let hub = hub(&MODEL, faithful);
    let user = User::of(&hub);
    let lock = user.path(".cache/huggingface/hub/.locks").join(FOLDER).join(format!("{}.lock", git_id(WEIGHTS)));
    write(&lock, "");
    let lock = File::open(lock).unwrap();
    lock.lock().unwrap();
    let child = user.list().stdout(Stdio::piped()).stderr(File::create(user.path("log")).unwrap()).spawn().unwrap();
    let waits = comes_true(|| fs::read_to_string(user.path("log")).unwrap().contains("waiting for another download"));
    write(&user.cached("blobs").join(git_id(WEIGHTS)), WEIGHTS);
    lock.unlock().unwrap();
    text_of(child.wait_with_output().unwrap(), 0);
    assert!(waits && ranges(&hub).is_empty());
}
