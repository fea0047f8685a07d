//! Writes a trace, an event to a line.
//!
//! Most events are arrows and counters with a few numbers in them, so those are written without a serializer.

use std::collections::HashMap;
use std::fmt;
use std::io::{Result, Write};

use serde::Serialize;
use serde_json::json;

use super::{EarlierTensor, Header, VERSION};
use crate::profile::lanes::{LaneKey, Lanes};
use crate::profile::record::{Kind, Place, Record, Time};
use crate::profile::{Trace, queue_depth};

/// A process and a thread, in the format's terms.
#[derive(Clone, Copy)]
struct Lane {
    pid: u64,
    tid: u64,
}

/// A time in the format's unit.
struct Microseconds(Time);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

struct Writer<'a, W> {
    sink: W,
    rows: Lanes<'a>,
    lanes: HashMap<LaneKey<'a>, Lane>,
    /// Where each send lies, by its device and id; and each job, by its rank and number.
    sends: HashMap<(Place<'a>, u64), (Lane, Time)>,
    jobs: HashMap<(u32, u64), (Lane, Time)>,
    /// The last memory of each device's lane.
    memory: HashMap<u64, u64>,
    arrows: u64,
}

pub(in crate::profile) fn write(trace: &Trace, sink: &mut impl Write) -> Result<()> {
    let header = Header {
        version: VERSION,
        began_unix_us: trace.began,
        records: trace.len(),
        dropped: trace.dropped,
        overwritten: trace.overwritten,
        reason: trace.reason.clone(),
        peaks: trace.peaks.clone(),
    };
    write!(sink, "{{\"consort\":{},\n\"displayTimeUnit\":\"ns\",\"traceEvents\":[", json!(header))?;
    for (number, rank) in trace.ranks().into_iter().enumerate() {
        let name = json!({"ph": "M", "name": "process_name", "pid": u64::from(rank) + 1, "args": {"name": format!("rank {rank}")}});
        write!(sink, "{}\n{name}", if number > 0 { "," } else { "" })?;
    }
    let (rows, lanes, sends, jobs, memory) = Default::default();
    let mut writer = Writer { sink, rows, lanes, sends, jobs, memory, arrows: 0 };
    trace.records.iter().try_for_each(|record| writer.record(record))?;
    trace.devices().values().try_for_each(|device| writer.queue(device))?;

    write!(writer.sink, "\n],\"consortTensors\":[")?;
    for (number, tensor) in trace.earlier.iter().enumerate() {
        writeln!(writer.sink, "{}", if number > 0 { "," } else { "" })?;
        writer.json(&EarlierTensor { rank: tensor.rank, name: tensor.name.clone(), args: tensor })?;
    }
    writeln!(writer.sink, "\n]}}")?;
    writer.sink.flush()
}

impl<'a, W: Write> Writer<'a, W> {
    fn json(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        Ok(serde_json::to_writer(&mut self.sink, value)?)
    }

    /// Begins an event. The caller adds the rest, and the closing brace.
    fn open(&mut self, phase: &str, category: &str, name: &str, (lane, time): (Lane, Time)) -> Result<()> {
        [",\n{\"ph\":\"", phase, "\",\"cat\":\"", category, "\",\"name\":"]
            .iter()
            .try_for_each(|text| self.sink.write_all(text.as_bytes()))?;
        self.json(name)?;
        write!(self.sink, ",\"pid\":{},\"tid\":{},\"ts\":{}", lane.pid, lane.tid, Microseconds(time))
    }

    fn lane(&mut self, key: LaneKey<'a>) -> Result<Lane> {
        if let Some(&lane) = self.lanes.get(&key) {
            return Ok(lane);
        }
        // Viewers order lanes by their numbers, and take one that equals a process's for its main thread.
        let tid = (key.kind as u64 + 1) * 10_000_000 + self.lanes.len() as u64;
        let lane = Lane { pid: u64::from(key.rank) + 1, tid };
        self.lanes.insert(key, lane);
        let name = json!({"ph": "M", "name": "thread_name", "pid": lane.pid, "tid": tid, "args": {"name": key.name()}});
        write!(self.sink, ",\n{name}").map(|()| lane)
    }

    fn arrow(&mut self, name: &str, from: (Lane, Time), to: (Lane, Time)) -> Result<()> {
        self.arrows += 1;
        self.open("s", "flow", name, from)?;
        write!(self.sink, ",\"id\":{}}}", self.arrows)?;
        // `bp` ties the arrow's head to the slice around it, not to the next.
        self.open("f", "flow", name, to)?;
        write!(self.sink, ",\"id\":{},\"bp\":\"e\"}}", self.arrows)
    }

    fn counter(&mut self, name: &str, at: (Lane, Time), unit: &str, value: u64) -> Result<()> {
        self.open("C", "counter", name, at)?;
        write!(self.sink, ",\"args\":{{\"{unit}\":{value}}}}}")
    }

    fn record(&mut self, record: &'a Record) -> Result<()> {
        let key = self.rows.place(record);
        let here = (self.lane(key)?, record.start);
        self.open("X", record.kind.name(), &record.name, here)?;
        write!(self.sink, ",\"dur\":{},\"args\":", Microseconds(record.duration))?;
        self.json(record)?;
        self.sink.write_all(b"}")?;
        match &record.totals {
            Some(totals) => self.link_job(record, &totals.requests, here),
            None if record.kind.is_message() => self.link_message(record, here),
            None => Ok(()),
        }
    }

    /// Draws an arrow from each request to its first batch.
    fn link_job(&mut self, job: &Record, requests: &[u64], here: (Lane, Time)) -> Result<()> {
        self.jobs.insert((job.rank, job.caller), here);
        for &request in requests {
            self.jobs.remove(&(job.rank, request)).map_or(Ok(()), |request| self.arrow("batch", request, here))?;
        }
        Ok(())
    }

    fn link_message(&mut self, record: &'a Record, here: (Lane, Time)) -> Result<()> {
        let caller = (self.lane(LaneKey::of_thread(record))?, record.queued_ns);
        self.open("X", "enqueue", &record.name, caller)?;
        self.sink.write_all(b",\"dur\":0.001}")?;
        self.arrow("enqueue", caller, here)?;
        if record.kind == Kind::Send {
            self.sends.insert((record.place(), record.id), here);
        } else if record.kind == Kind::Receive {
            let send = self.sends.remove(&((record.rank, &*record.source), record.source_id));
            send.map_or(Ok(()), |send| self.arrow("transfer", send, here))?;
        }
        if self.memory.insert(here.0.tid, record.live_bytes) != Some(record.live_bytes) {
            self.counter(&format!("{} memory", &*record.device), here, "bytes", record.live_bytes)?;
        }
        Ok(())
    }

    fn queue(&mut self, device: &[&'a Record]) -> Result<()> {
        let key = self.rows.place(device[0]);
        let lane = self.lane(key)?;
        let name = format!("{} queue", key.owner);
        queue_depth::plotted(device)
            .into_iter()
            .try_for_each(|(time, depth)| self.counter(&name, (lane, time), "messages", depth))
    }
}
