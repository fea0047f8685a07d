//! Reads a trace as a stream, keeping only its records.

use std::fmt;
use std::io::{BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::window::{Fault, Window};
use super::{EarlierTensor, Header, VERSION};
use crate::profile::Trace;
use crate::profile::record::{FILE_TEXTS, Kind, Record, Text, Time};
use crate::profile::trace::{MAX_RECORDS, MAX_TIME};

/// One for each dtype on each device of each rank.
const MAX_PEAKS: usize = 1 << 14;

/// `None` for an event that is only for viewers, as most are. Those are skipped as soon as their category is known.
struct Event(Option<Box<Record>>);

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Key {
    Cat,
    Name,
    Pid,
    Ts,
    Dur,
    Args,
    #[serde(other)]
    Other,
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EventVisitor)
    }
}

struct EventVisitor;

impl<'de> Visitor<'de> for EventVisitor {
    type Value = Event;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an event")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Event, A::Error> {
        let (mut kind, mut name, mut pid, mut times, mut args) = (None, Text::default(), 0u32, [f64::NAN; 2], None);
        while kind != Some(Kind::Other) {
            match map.next_key()? {
                Some(Key::Cat) => kind = Some(map.next_value()?),
                Some(Key::Name) => name = map.next_value()?,
                Some(Key::Pid) => pid = map.next_value()?,
                Some(Key::Ts) => times[0] = map.next_value()?,
                Some(Key::Dur) => times[1] = map.next_value()?,
                Some(Key::Args) => args = Some(map.next_value::<Record>()?),
                Some(Key::Other) => _ = map.next_value::<IgnoredAny>()?,
                None => break,
            }
        }
        let Some(kind) = kind.filter(|&kind| kind != Kind::Other) else {
            while kind.is_some() && map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
            return Ok(Event(None));
        };
        let [start, duration] =
            times.map(|microseconds| (microseconds >= 0.0).then(|| (microseconds * 1e3).round() as Time));
        let record =
            || Some(Record { kind, name, rank: pid.checked_sub(1)?, start: start?, duration: duration?, ..args? });
        let possible = record().filter(|x| x.start.saturating_add(x.duration) <= MAX_TIME && x.queued_ns <= x.start);
        possible
            .map(|record| Event(Some(Box::new(record))))
            .ok_or_else(|| de::Error::custom("a slice has impossible times, or no arguments"))
    }
}

fn parse(
    text: &mut Window<impl Read>,
    header: &mut Option<Header>,
    records: &mut Vec<Record>,
    earlier: &mut Vec<Record>,
) -> Result<(), Fault> {
    let require = |holds: bool, cause: &str| if holds { Ok(()) } else { Err(Fault::Invalid(cause.into())) };
    text.members(*b"{}", |text| {
        let key: String = text.value()?;
        text.skip(b':')?;
        match &*key {
            "consort" => {
                let header = header.insert(text.value()?);
                require(header.version <= VERSION && header.records <= MAX_RECORDS, "its header is refused")
            }
            "traceEvents" => text.members(*b"[]", |text| {
                records.extend(text.value::<Event>()?.0.map(|record| *record));
                require(records.len() <= MAX_RECORDS, "it is past the limit of ten million records")
            }),
            "consortTensors" => text.members(*b"[]", |text| {
                let EarlierTensor { rank, name, args } = text.value()?;
                earlier.push(Record { rank, name, ..args });
                require(earlier.len() <= MAX_RECORDS, "it is past the limit of ten million tensors")
            }),
            _ => text.value().map(|IgnoredAny| ()),
        }
    })?;
    require(text.peek()?.is_none(), "there is more text after the trace")
}

pub(in crate::profile) fn read(file: impl Read) -> Result<Trace, String> {
    let mut file = BufReader::new(file);
    let bytes: Box<dyn Read> = match file.fill_buf().map_err(|cause| cause.to_string())? {
        [] => return Err("it is empty".into()),
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        _ => Box::new(file),
    };
    let text = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut header = None;
    let [mut records, mut earlier] = [Vec::new(), Vec::new()];
    let parsed = parse(&mut Window::new(text), &mut header, &mut records, &mut earlier);
    FILE_TEXTS.take();

    match (header, parsed) {
        (Some(Header { version, .. }), _) if version > VERSION => {
            Err(format!("its format is version {version}, and this release reads up to {VERSION}; use a newer Consort"))
        }
        (Some(Header { records, .. }), _) if records > MAX_RECORDS => {
            Err(format!("it has {records} records, which is past the limit of ten million"))
        }
        (_, Err(Fault::CutOff)) => Err("it is cut off".into()),
        (_, Err(Fault::Unreadable(cause))) => Err(format!("it cannot be read: {cause}")),
        (None, _) => {
            Err("it is not a trace that Consort wrote; record one with `--trace` or `consort::profile`".into())
        }
        (_, Err(Fault::Invalid(cause))) => Err(format!("it is damaged after record {}: {cause}", records.len())),
        (Some(header), Ok(())) if header.records != records.len() => {
            Err(format!("it is damaged: it has {} records, and its header says {}", records.len(), header.records))
        }
        (Some(header), Ok(())) if header.peaks.len() > MAX_PEAKS => {
            Err(format!("it is past the limit of {MAX_PEAKS} measured peaks"))
        }
        (Some(Header { began_unix_us, dropped, overwritten, reason, peaks, .. }), Ok(())) => {
            Ok(Trace { earlier, dropped, overwritten, reason, peaks, ..Trace::new(records, began_unix_us) })
        }
    }
}
