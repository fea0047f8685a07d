//! A server on loopback that answers as the Hugging Face hub does, unless a test has it misbehave.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest;
use serde_json::json;

pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub(super) fn is_get(&self) -> bool {
        self.method == "GET"
    }
}

#[derive(Default)]
pub(super) struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// Only so many bytes of the body are sent.
    pub cut: Option<usize>,
    /// The connection stays open until the client closes it.
    pub stalls: bool,
}

impl Reply {
    pub(super) fn new(status: u16, body: &[u8]) -> Self {
        Self { status, body: body.into(), ..Self::default() }.with("content-length", body.len())
    }

    pub(super) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub(super) fn without(mut self, names: &[&str]) -> Self {
        self.headers.retain(|name, _| !names.contains(name));
        self
    }

    /// The bytes, or the range of them that was asked for.
    pub(super) fn bytes(request: &Request, bytes: &[u8]) -> Self {
        let Some(range) = request.headers.get("range") else { return Self::new(200, bytes) };
        let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
        Self::new(206, &bytes[start..])
            .with("content-range", format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len()))
    }
}

pub(super) struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(super) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let shared = Arc::new((answer, server.requests.clone()));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    let (answer, requests) = &*shared;
                    let request = receive(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    send(stream, &request, &answer(&request)).ok()
                });
            }
        });
        server
    }

    /// The requests since the last call.
    pub(super) fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn receive(stream: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let headers =
        lines.filter_map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())));
    Some(Request { method: words.next()?, path: words.next()?, headers: headers.collect() })
}

fn send(mut stream: TcpStream, request: &Request, reply: &Reply) -> std::io::Result<()> {
    let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    write!(stream, "HTTP/1.1 {} Status\r\nconnection: close\r\n{headers}\r\n", reply.status)?;
    if request.is_get() {
        stream.write_all(&reply.body[..reply.cut.unwrap_or(usize::MAX).min(reply.body.len())])?;
        if reply.stalls {
            stream.read_to_end(&mut Vec::new())?;
        }
    }
    Ok(())
}

fn hash(algorithm: &'static digest::Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hash(&digest::SHA256, bytes)
}

pub(super) fn git_id(bytes: &[u8]) -> String {
    hash(&digest::SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
}

/// A hub with one model, which has these files at every revision. `alter` is given each reply before it is sent.
pub(super) fn hub(files: &[(&str, &[u8])], alter: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Server {
    let files: BTreeMap<_, _> = files.iter().map(|(name, bytes)| (name.to_string(), bytes.to_vec())).collect();
    Server::start(move |request| {
        let name = request.path.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/'));
        let reply = match name.map(|(_, name)| files.get(name)) {
            Some(Some(bytes)) => Reply::bytes(request, bytes).with("etag", format!("\"{}\"", git_id(bytes))),
            Some(None) => Reply::new(404, b"").with("x-error-code", "EntryNotFound"),
            None => {
                let siblings: Vec<_> = files.keys().map(|name| json!({"rfilename": name})).collect();
                Reply::new(200, json!({"sha": COMMIT, "siblings": siblings}).to_string().as_bytes())
            }
        };
        alter(request, reply.with("x-repo-commit", COMMIT))
    })
}
