//! Models by their names on the hub: finding them, the settings, and the cache.

mod mock;
mod transfers;

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use mock::{COMMIT, Reply, Request, Server, git_id, hub};
use tempfile::TempDir;

use crate::command;
use crate::formats::{fixture, gguf_part};

const WEIGHTS: &[u8] = include_bytes!("../../fixtures/quantized-1.safetensors");
const MODEL: [(&str, &[u8]); 2] = [("config.json", b"{}"), ("model.safetensors", WEIGHTS)];
const FOLDER: &str = "models--owner--name";
const TOKEN: &str = "hf_NotARealToken";

fn faithful(_: &Request, reply: Reply) -> Reply {
    reply
}

/// Someone with a home folder of their own, and no other settings than the hub's address.
struct User {
    home: TempDir,
    endpoint: String,
}

impl User {
    fn of(hub: &Server) -> Self {
        Self { home: tempfile::tempdir().unwrap(), endpoint: hub.address.clone() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// A path in the model's folder in the cache.
    fn cached(&self, name: &str) -> PathBuf {
        self.path(".cache/huggingface/hub").join(FOLDER).join(name)
    }

    fn snapshot(&self, name: &str) -> PathBuf {
        self.cached("snapshots").join(COMMIT).join(name)
    }

    fn tensors(&self, source: &str) -> Command {
        let mut command = command();
        command.env_clear().env("HOME", self.home.path()).env("USERPROFILE", self.home.path());
        command.env("HF_ENDPOINT", &self.endpoint).current_dir(&self.home).args(["tensors", source]);
        command
    }

    fn list(&self) -> Command {
        self.tensors("owner/name")
    }
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Checks the status, and that no token is shown. Gives both streams.
#[track_caller]
fn text_of(output: Output, status: i32) -> String {
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(status) && !text.contains(TOKEN), "{text}");
    text
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    text_of(command.output().unwrap(), 0)
}

#[track_caller]
fn fails(command: &mut Command, cause: &str) {
    let text = text_of(command.output().unwrap(), 1);
    assert!(text.contains(cause), "{text}");
}

/// An address on loopback where nothing listens.
fn nobody() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

#[test]
fn a_model_is_fetched_once_into_pythons_layout() {
    let hub = hub(&MODEL, faithful);
    let user = User::of(&hub);
    succeeds(&mut user.list());
    assert_eq!(fs::read_to_string(user.cached("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read(user.snapshot("model.safetensors")).unwrap(), WEIGHTS);
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(user.snapshot("model.safetensors")).unwrap(),
        Path::new("../../blobs").join(git_id(WEIGHTS))
    );
    hub.requests();
    succeeds(&mut user.list());
    assert!(hub.requests().is_empty());
}

#[test]
fn a_blob_is_shared_between_commits_and_fetched_again_if_it_was_deleted() {
    let hub = hub(&MODEL, faithful);
    let user = User::of(&hub);
    let blob = user.cached("blobs").join(git_id(WEIGHTS));
    write(&blob, WEIGHTS);
    succeeds(&mut user.list());
    assert!(!hub.requests().iter().any(Request::is_get));
    fs::remove_file(blob).unwrap();
    #[cfg(unix)]
    fails(user.list().env("HF_HUB_OFFLINE", "1"), "model.safetensors: it is a broken link");
    succeeds(&mut user.list());
}

#[test]
fn a_cache_of_plain_files_opens_whatever_editor_wrote_its_ref() {
    let hub = hub(&[], faithful);
    let user = User::of(&hub);
    write(&user.snapshot("model.safetensors"), WEIGHTS);
    for text in [COMMIT.into(), format!("{COMMIT}\n"), format!("\u{feff}{COMMIT} \r\n")] {
        write(&user.cached("refs/main"), text);
        succeeds(&mut user.list());
        assert!(hub.requests().is_empty());
    }
}

#[test]
fn the_cache_is_where_python_has_it() {
    let hub = hub(&MODEL, faithful);
    for (variable, value, cache) in [
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HOME", "", ".cache/huggingface/hub"),
        ("HF_HUB_CACHE", "${HOME}/models", "models"),
        ("HUGGINGFACE_HUB_CACHE", "~/old", "old"),
    ] {
        let user = User::of(&hub);
        succeeds(user.list().env(variable, value));
        assert!(user.path(cache).join(FOLDER).is_dir(), "{variable}={value}");
    }
}

#[cfg(unix)]
#[test]
fn a_user_with_no_home_needs_only_a_cache() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::process::CommandExt;

    let user = User::of(&hub(&MODEL, faithful));
    let mut homeless = user.list();
    // Only root can become a user that has no entry in passwd. Anyone else still has HOME taken away.
    if user.home.path().metadata().unwrap().uid() == 0 {
        fs::set_permissions(&user.home, fs::Permissions::from_mode(0o777)).unwrap();
        // That user may not be able to reach the build folder.
        assert!(Command::new("cp").arg(homeless.get_program()).arg(user.path("consort")).status().unwrap().success());
        homeless = Command::new(user.path("consort"));
        homeless.env_clear().env("HF_ENDPOINT", &user.endpoint).args(["tensors", "owner/name"]).uid(54_321);
        fails(homeless.current_dir(&user.home), "set HF_HOME");
    }
    succeeds(homeless.env_remove("HOME").env("HF_HUB_CACHE", user.path("cache")));
}

#[test]
fn the_token_is_found_as_in_python_and_never_shown() {
    let hub = hub(&MODEL, |request, reply| match request.headers.get("authorization") {
        Some(header) if *header == format!("Bearer {TOKEN}") => reply,
        _ => Reply::new(401, b"").with("x-error-code", "GatedRepo").with("x-error-message", TOKEN),
    });
    let line = format!(" {TOKEN}\r\n");
    succeeds(User::of(&hub).list().env("HF_TOKEN", &line));
    succeeds(User::of(&hub).list().env("HUGGING_FACE_HUB_TOKEN", &line));
    let user = User::of(&hub);
    write(&user.path("secret"), format!("\u{feff}{line}"));
    succeeds(user.list().env("HF_TOKEN_PATH", "~/secret").env("HF_TOKEN", ""));

    let user = User::of(&hub);
    fails(&mut user.list(), "gated, so accept its terms on its page; a token is needed");
    fails(user.list().env("HF_TOKEN", format!("{TOKEN}2")), "the token in use is invalid or has no access");
    fails(user.list().env("HF_TOKEN", format!("{TOKEN}\u{1}x")), "the token in HF_TOKEN has");
    write(&user.path(".cache/huggingface/token"), line);
    fails(user.list().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), "a token is needed");
    succeeds(&mut user.list());
}

#[test]
fn a_refusal_says_what_would_help() {
    for (status, code, cause) in [
        (401, "", "a token is needed"),
        (401, "RepoNotFound", "there is no such model"),
        (404, "RevisionNotFound", "no such revision"),
    ] {
        let hub = Server::start(move |_| Reply::new(status, b"").with("x-error-code", code));
        fails(&mut User::of(&hub).list(), cause);
    }
}

#[test]
fn the_endpoint_may_end_in_a_slash_and_have_a_path() {
    let hub = hub(&MODEL, faithful);
    for (suffix, start) in [("/", "/owner/name/resolve/"), ("/mirror/", "/mirror/owner/name/resolve/")] {
        succeeds(User::of(&hub).list().env("HF_ENDPOINT", format!("{}{suffix}", hub.address)));
        assert!(hub.requests().iter().all(|request| request.path.starts_with(start)));
    }
    fails(User::of(&hub).list().env("HF_ENDPOINT", "127.0.0.1"), "HF_ENDPOINT");
}

#[test]
fn a_proxy_is_used_for_its_scheme_unless_the_host_is_exempt() {
    let proxy = hub(&MODEL, faithful);
    let hub = hub(&MODEL, faithful);
    for (variable, exempt, is_used) in [
        ("HTTP_PROXY", "other.invalid", true),
        ("all_proxy", "", true),
        ("HTTP_PROXY", "other.invalid, 127.0.0.1", false),
        ("ALL_PROXY", "*", false),
        ("HTTPS_PROXY", "", false),
    ] {
        succeeds(User::of(&hub).list().env(variable, &proxy.address).env("NO_PROXY", exempt));
        assert_eq!(
            [proxy.requests().is_empty(), hub.requests().is_empty()],
            [!is_used, is_used],
            "{variable} {exempt}"
        );
    }
}

#[test]
fn a_model_needs_no_config_and_may_be_in_any_format() {
    let [index, first, second] =
        ["pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
            .map(|name| (name, fs::read(fixture("shards").join(name)).unwrap()));
    let legacy = ("pytorch_model.bin", fs::read(fixture("checkpoint-legacy.bin")).unwrap());
    for files in [vec![("model.safetensors", WEIGHTS.to_vec())], vec![legacy], vec![index, first, second]] {
        let files: Vec<_> = files.iter().map(|(name, bytes)| (*name, &bytes[..])).collect();
        succeeds(&mut User::of(&hub(&files, faithful)).list());
        let mirror = hub(&files, |request, reply| match reply.status {
            200 if request.path.contains("/resolve/") => reply,
            _ => Reply::new(404, b""),
        });
        let user = User::of(&mirror);
        succeeds(&mut user.list());
        succeeds(user.list().env("HF_HUB_OFFLINE", "1"));
    }
}

#[test]
fn every_part_of_a_split_gguf_is_fetched() {
    let parts = [gguf_part(0, 2), gguf_part(1, 2)];
    let files = [("q8/m-00001-of-00002.gguf", &parts[0][..]), ("q8/m-00002-of-00002.gguf", &parts[1][..])];
    for source in ["owner/name/q8/m-00002-of-00002.gguf", "owner/name"] {
        assert!(succeeds(&mut User::of(&hub(&files, faithful)).tensors(source)).contains("2 tensors"));
        fails(
            &mut User::of(&hub(&files[1..], faithful)).tensors(source),
            "m-00001-of-00002.gguf: part 1 of 2 is missing",
        );
    }
}

#[test]
fn a_revision_is_a_branch_a_pull_request_or_a_commit() {
    let hub = hub(&MODEL, faithful);
    for (source, asked, noted) in [
        ("owner/name@v1.0", "v1.0", Some("refs/v1.0")),
        ("owner/name@refs/pr/7", "refs%2Fpr%2F7", Some("refs/refs/pr/7")),
        ("owner/name@refs/pr/7/model.safetensors", "refs%2Fpr%2F7", Some("refs/refs/pr/7")),
        ("owner/name@dev/model.safetensors", "dev", Some("refs/dev")),
        ("owner/name/model.safetensors@team/dev", "team%2Fdev", Some("refs/team/dev")),
        (&format!("owner/name@{COMMIT}"), COMMIT, None),
    ] {
        let user = User::of(&hub);
        succeeds(&mut user.tensors(source));
        assert!(hub.requests()[0].path.starts_with(&format!("/owner/name/resolve/{asked}/")), "{source}");
        assert!(noted.is_none_or(|noted| user.cached(noted).is_file()) && !user.cached("refs/main").exists());
    }
    for mistake in ["owner/name@", "owner/name@../up", "out/model.pt", "MODEL.GGUF"] {
        fails(&mut User::of(&hub).tensors(mistake), "(os error");
        assert!(hub.requests().is_empty());
    }
}

/// The library's calls heed the environment, so the test runs itself again, in a process that has the settings.
#[test]
fn a_cached_model_does_without_its_optional_files_while_the_hub_is_out_of_reach() {
    if std::env::var_os("CONSORT_TEST_OUT_OF_REACH").is_some() {
        let files = consort::library::ModelFiles::find("owner/name").unwrap();
        assert_eq!(files.optional_file("modules.json").unwrap(), None);
        assert!(!files.file("config.json").unwrap_err().to_string().contains("no such file"));
        assert!(!format!("{files:?}").contains(TOKEN));
        return drop(files.weights(consort::Device::default()).unwrap());
    }
    let user = User::of(&hub(&MODEL, faithful));
    fails(user.list().env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE is set");
    succeeds(&mut user.list());
    for (variable, value) in [("HF_HUB_OFFLINE", "1".into()), ("HF_ENDPOINT", nobody())] {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.env_clear().envs(user.list().get_envs().filter_map(|(name, value)| Some((name, value?))));
        again.env("CONSORT_TEST_OUT_OF_REACH", "1").env("HF_TOKEN", TOKEN).env(variable, value);
        let text = succeeds(again.args(["--exact", std::thread::current().name().unwrap()]));
        assert!(text.contains("1 passed") && text.contains("warning: going on without \"modules.json\""), "{text}");
    }
    assert!(!user.cached(".no_exist").exists());
}
