//! Who holds a device's memory: each live tensor's parameter, or the call and the job that made it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytesize::ByteSize;
use parking_lot::Mutex;
use serde::Serialize;

use super::line::Line;
use crate::error::Site;
use crate::module_path::ModulePath;
use crate::ops::{BufferMeta, Slot};

/// How many groups of tensors an out-of-memory error names.
const LARGEST: usize = 3;

/// One live tensor.
#[derive(Clone)]
pub(crate) struct Holder {
    pub bytes: usize,
    /// `None` for one that has been freed, while the next report has yet to say so.
    pub made: Option<(Site, BufferMeta)>,
    pub job: Option<Arc<str>>,
    pub parameter: ModulePath,
}

/// A parameter, or the other live tensors that one line made in jobs of one name. See
/// [`Client::live_tensors`](crate::Client::live_tensors).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LiveTensors {
    /// The parameter's name in its model, such as `blocks.7.down.weight`.
    pub parameter: Option<&'static str>,
    /// The call that made them.
    pub operation: &'static str,
    /// The file and line of that call. For a gradient, it is the line of the forward call.
    pub line: String,
    /// The name of the job that made them, which may have ended.
    pub job: Option<String>,
    /// How many they are.
    pub count: usize,
    /// Their size together.
    pub bytes: usize,
}

impl LiveTensors {
    /// The largest first.
    pub(super) fn group(holders: impl Iterator<Item = Holder>) -> Vec<Self> {
        let mut groups = BTreeMap::new();
        for Holder { bytes, made, job, parameter } in holders {
            let Some((site, _)) = made else { continue };
            let parameter = parameter.parameter();
            let group = groups.entry((parameter, site.location, site.operation, job.clone())).or_insert_with(|| Self {
                parameter,
                operation: site.operation,
                line: Line(&site).to_string(),
                job: job.as_deref().map(Into::into),
                ..Self::default()
            });
            group.count += 1;
            group.bytes += bytes;
        }
        let mut groups: Vec<Self> = groups.into_values().collect();
        groups.sort_by_key(|group| Reverse(group.bytes));
        groups
    }

    /// What an out-of-memory error says of these groups, if there are any.
    pub(super) fn note(groups: &[Self]) -> Option<String> {
        let size = |bytes: usize| ByteSize(bytes as u64);
        let parameters = || groups.iter().filter(|group| group.parameter.is_some());
        let mut parts: Vec<(usize, String)> = Vec::new();
        if let Some(largest) = parameters().find_map(|group| group.parameter) {
            let bytes = parameters().map(|group| group.bytes).sum();
            parts.push((bytes, format!("{} of parameters such as `{}`", size(bytes), largest.escape_debug())));
        }
        let others = groups.iter().filter(|group| group.parameter.is_none()).take(LARGEST);
        for Self { operation, line, job, count, bytes, .. } in others {
            let job = job.as_ref().map_or(String::new(), |job| format!(" in the job {job:?}"));
            parts.push((*bytes, format!("{} from {count} × `{operation}` at {line}{job}", size(*bytes))));
        }
        parts.sort_by_key(|(bytes, _)| Reverse(*bytes));
        let parts: Vec<String> = parts.into_iter().take(LARGEST).map(|(_, text)| text).collect();
        (!parts.is_empty()).then(|| format!("largest holders: {}", parts.join(", ")))
    }
}

/// The names that handles have given to slots since the actor last took its mail. They need no message, and wake nobody.
#[derive(Default)]
pub(super) struct NewNames {
    names: Mutex<BTreeMap<Slot, ModulePath>>,
    has_any: AtomicBool,
}

impl NewNames {
    pub(super) fn add(&self, slot: Slot, name: ModulePath) {
        let mut names = self.names.lock();
        names.insert(slot, name);
        self.has_any.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn take(&self) -> Option<BTreeMap<Slot, ModulePath>> {
        self.has_any.load(Ordering::Relaxed).then(|| {
            let mut names = self.names.lock();
            self.has_any.store(false, Ordering::Relaxed);
            std::mem::take(&mut *names)
        })
    }
}
