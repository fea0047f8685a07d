//! Bringing one file to disk: resumed where it was cut off, and checked against what the hub says of it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use ring::digest;
use ureq::Response;
use url::Url;

use super::http::{self, Answers, Failure, Outcome};
use super::settings;
use crate::library::header::{TELLING_BYTES, is_text, is_web_page};
use crate::library::shard::Shard;
use crate::library::{choice, file, index};

const CHUNK: usize = 1 << 18;

/// What the hub says of a file. A mirror may say nothing.
#[derive(Default)]
pub(super) struct Description {
    /// In hexadecimal: the SHA-256 of a large file, or Git's id of a small one.
    pub hash: Option<String>,
    pub size: Option<u64>,
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn hex(digest: digest::Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn content_length(response: &Response) -> Option<u64> {
    response.header("content-length")?.parse().ok()
}

impl Description {
    pub(super) fn of(answers: &Answers) -> Self {
        // A store's own ETag can look like a hash and be none, so only one that comes with the commit counts.
        let from_hub = Some(&answers.last).filter(|last| last.status() == 200 && last.has("x-repo-commit"));
        let etag = answers.header("x-linked-etag").or_else(|| from_hub?.header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_ascii_lowercase());
        // Some servers give a length of 0 in every answer to HEAD.
        let length = content_length(&answers.last).filter(|&length| answers.last.status() == 200 && length > 0);
        let size = answers.header("x-linked-size").and_then(|size| size.parse().ok()).or(length);
        Self { hash: etag.filter(|etag| is_hex(etag, 40) || is_hex(etag, 64)), size }
    }
}

pub(super) fn in_cache(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure::Lasting(format!("cannot write {path:?}: {cause}"))
}

pub(super) struct Download<'a> {
    pub url: &'a Url,
    /// The file's name in the model.
    pub name: &'a str,
    pub description: &'a Description,
    /// Where the bytes gather. It may hold the start of the file already.
    pub partial: &'a Path,
}

impl Download<'_> {
    /// Completes the partial file. After a failure, what is left of it is worth resuming.
    pub(super) fn run(&self) -> Outcome<()> {
        let attempt = || {
            let was_begun = self.present() > 0;
            self.transfer()?;
            let Some(flaw) = self.flaw().map_err(in_cache(self.partial))? else { return Ok(()) };
            fs::remove_file(self.partial).map_err(in_cache(self.partial))?;
            // The fault may be in the bytes that were there before.
            Err(if was_begun { Failure::passing(flaw) } else { Failure::Lasting(flaw) })
        };
        http::retry(attempt, || self.present())
    }

    fn present(&self) -> u64 {
        fs::metadata(self.partial).map_or(0, |partial| partial.len())
    }

    fn transfer(&self) -> Outcome<()> {
        let present = self.present();
        let size = self.description.size;
        if present > 0 && size.is_some_and(|size| present >= size) {
            return Ok(());
        }
        // The hub was in reach a moment ago, and has this file.
        let response = match http::request("GET", self.url, present) {
            Err(Failure::Unreachable(cause)) => return Err(Failure::passing(cause)),
            answers => answers?.last,
        };
        let resumes =
            response.header("content-range").is_some_and(|range| range.starts_with(&format!("bytes {present}-")));
        let start = match response.status() {
            200 => 0,
            206 if resumes => present,
            206 | 416 if present > 0 => {
                fs::remove_file(self.partial).map_err(in_cache(self.partial))?;
                return Err(Failure::passing("the server cannot resume it"));
            }
            status => return Err(Failure::Lasting(format!("status {status}"))),
        };
        let announced = content_length(&response).map(|length| length.saturating_add(start));
        if let Some((announced, size)) = announced.zip(size).filter(|(announced, size)| start == 0 && announced != size)
        {
            let what = if response.content_type() == "text/html" { "a web page" } else { "a body" };
            return Err(Failure::Lasting(format!(
                "the answer is {what} of {announced} bytes, and the file has {size}"
            )));
        }
        self.receive(response, start, size.or(announced))
    }

    fn receive(&self, response: Response, start: u64, size: Option<u64>) -> Outcome<()> {
        let unwritable = in_cache(self.partial);
        let mut out =
            File::options().create(true).write(true).truncate(false).open(self.partial).map_err(&unwritable)?;
        out.set_len(start).and_then(|()| out.seek(SeekFrom::End(0))).map_err(&unwritable)?;
        let bar = if settings::hides_progress() { ProgressBar::hidden() } else { ProgressBar::new(size.unwrap_or(0)) };
        let style = ProgressStyle::with_template("{bar:32} {bytes}/{total_bytes}  {msg}").map_err(Failure::lasting)?;
        let bar = bar.with_style(style).with_message(self.name.escape_debug().to_string()).with_position(start);
        // One byte too many is enough to tell that the body is too long.
        let limit = size.map_or(u64::MAX, |size| size.saturating_sub(start).saturating_add(1));
        let mut body = bar.wrap_read(response.into_reader().take(limit));
        let mut chunk = vec![0; CHUNK];
        loop {
            match body.read(&mut chunk) {
                Ok(0) => break,
                Ok(len) => out.write_all(&chunk[..len]).map_err(&unwritable)?,
                Err(cause) => return Err(Failure::passing(format!("the download was cut off: {cause}"))),
            }
        }
        if size.is_some_and(|size| self.present() < size) {
            return Err(Failure::passing("the download was cut off"));
        }
        out.sync_all().map_err(unwritable)
    }

    /// What is wrong with the bytes that have arrived, if anything.
    fn flaw(&self) -> io::Result<Option<String>> {
        let present = self.present();
        let is_wrong_size = self.description.size.is_some_and(|size| size != present);
        let hash = self.description.hash.as_ref();
        if !is_wrong_size && hash.map(|hash| self.has_hash(hash)).transpose()? == Some(true) {
            return Ok(None);
        }
        let mut start = Vec::new();
        File::open(self.partial)?.take(TELLING_BYTES as u64).read_to_end(&mut start)?;
        let may_be_page = file::has_ending(Path::new(self.name), &["html", "htm", "md"]);
        Ok(match hash {
            _ if is_web_page(&start) && !may_be_page => Some("the answer is a web page, not the file".into()),
            _ if is_wrong_size => Some("the answer is not of the size that the hub gives for the file".into()),
            Some(hash) => Some(format!("the answer does not have the file's hash, {hash}")),
            None => self.misfit(&start),
        })
    }

    /// How the bytes differ from the kind of file that the name says, which is the best evidence if there is no hash.
    fn misfit(&self, start: &[u8]) -> Option<String> {
        if choice::is_native(self.name) {
            return Shard::open(self.partial).err().map(|cause| cause.message().into());
        }
        if choice::is_weights(self.name) {
            return is_text(start).then(|| "the answer is empty or text, not weights".into());
        }
        if choice::is_weights_index(self.name) {
            return index::read(self.partial).err().map(|cause| cause.message().into());
        }
        let mut text = Vec::new();
        let _ = file::decoded(start).read_to_end(&mut text);
        let is_json = matches!(text.trim_ascii_start(), [b'{' | b'[', ..]);
        (file::has_ending(Path::new(self.name), &["json"]) && !is_json).then(|| "the answer is not JSON".into())
    }

    fn has_hash(&self, expected: &str) -> io::Result<bool> {
        if expected.len() == 64 {
            return Ok(self.digest(&digest::SHA256, "")? == expected);
        }
        // Git hashes a header before the bytes. A web server whose ETag is a SHA-1 does not.
        let sha1 = &digest::SHA1_FOR_LEGACY_USE_ONLY;
        Ok(self.digest(sha1, &format!("blob {}\0", self.present()))? == expected || self.digest(sha1, "")? == expected)
    }

    fn digest(&self, algorithm: &'static digest::Algorithm, header: &str) -> io::Result<String> {
        let mut context = digest::Context::new(algorithm);
        let mut bytes = header.as_bytes().chain(File::open(self.partial)?);
        let mut chunk = vec![0; CHUNK];
        loop {
            match bytes.read(&mut chunk)? {
                0 => return Ok(hex(context.finish())),
                len => context.update(&chunk[..len]),
            }
        }
    }
}
