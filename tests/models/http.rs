//! Starting `consort serve`, and a small HTTP client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Served {
    pub process: Child,
    address: String,
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body.parse().unwrap()
    }

    /// The data of its server-sent events, which must end with `[DONE]`.
    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        assert!(self.head.contains("text/event-stream"), "{self:?}");
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| event.strip_prefix("data: ").unwrap().parse().unwrap()).collect()
    }

    /// Its status, and the parameter that it blames.
    pub(crate) fn refusal(&self) -> (u16, String) {
        let error = &self.body.parse::<Value>().unwrap()["error"];
        assert!(error["message"].is_string() && error["type"].is_string(), "{self:?}");
        (self.status, error["param"].as_str().unwrap_or_default().into())
    }
}

impl Served {
    pub(crate) fn start(mut command: Command) -> Self {
        let mut process = command.args(["--port", "0"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next();
        let Some(line) = line else { panic!("{:?}", process.wait_with_output()) };
        let address = line.unwrap().strip_prefix("listening on http://").unwrap().into();
        Self { process, address }
    }

    pub(crate) fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    /// In HTTP/1.0, so that a body ends with the connection. `headers` are whole lines.
    pub(crate) fn send(&self, target: &str, headers: &str, body: &[u8]) -> TcpStream {
        let mut socket = self.connect();
        let head = format!("{target} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        socket
    }

    pub(crate) fn get(&self, path: &str) -> Reply {
        reply(self.send(&format!("GET {path}"), "", b""))
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Reply {
        reply(self.send(&format!("POST {path}"), "", body.to_string().as_bytes()))
    }

    /// The sum of a metric's samples.
    pub(crate) fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").body;
        let samples = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub(crate) fn wait_for(&self, name: &str, value: f64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed() < PATIENCE, "{name} is {}, not {value}", self.metric(name));
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Sends SIGTERM, and gives what it has logged once it has exited with 0.
    #[cfg(unix)]
    pub(crate) fn stop(mut self) -> String {
        assert!(Command::new("kill").arg(self.process.id().to_string()).status().unwrap().success());
        let mut log = String::new();
        self.process.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        assert!(self.process.wait().unwrap().success(), "{log}");
        log
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub(crate) fn reply(mut socket: TcpStream) -> Reply {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    Reply { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.into(), body: body.into() }
}
