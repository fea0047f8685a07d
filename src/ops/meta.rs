//! What is known of a buffer before it is made, in a form that costs a message only a pointer.
//!
//! A program uses few distinct shapes, again and again, and both its own threads and the actors refer to them in every
//! operation. So the first few thousand are kept for good, and need no reference count for those threads to share.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Layout, Spec};

/// How many are kept for good. Together they take about a megabyte.
const MAX_KEPT: usize = 4096;
/// How many of those each thread finds without a lock.
const RECENT: usize = 64;

pub(crate) struct Meta {
    pub spec: Spec,
    /// Dense.
    pub layout: Layout,
    pub elements: usize,
    pub bytes: usize,
}

pub(crate) enum BufferMeta {
    Kept(&'static Meta),
    Counted(Arc<Meta>),
}

impl BufferMeta {
    #[inline]
    pub(crate) fn of(spec: &Spec) -> Self {
        thread_local!(static KNOWN: [Cell<Option<&'static Meta>>; RECENT] = const { [const { Cell::new(None) }; RECENT] });
        let hash =
            spec.shape.iter().fold(spec.dtype as usize + 1, |hash, &size| (hash ^ size).wrapping_mul(0x9e37_79b1));
        KNOWN.with(|known| {
            let recent = &known[(hash >> 16) % RECENT];
            match recent.get().filter(|meta| meta.spec == *spec).or_else(|| kept(spec)) {
                Some(meta) => {
                    recent.set(Some(meta));
                    Self::Kept(meta)
                }
                None => Self::Counted(Arc::new(Meta::of(spec))),
            }
        })
    }
}

#[inline(never)]
fn kept(spec: &Spec) -> Option<&'static Meta> {
    static KEPT: Mutex<BTreeMap<(u8, &[usize]), &Meta>> = Mutex::new(BTreeMap::new());
    let mut kept = KEPT.lock();
    let known: &BTreeMap<(u8, &[usize]), &'static Meta> = &kept;
    let known = known.get(&(spec.dtype as u8, &*spec.shape)).copied();
    if known.is_some() || kept.len() == MAX_KEPT {
        return known;
    }
    let meta: &'static Meta = Box::leak(Box::new(Meta::of(spec)));
    kept.insert((spec.dtype as u8, &meta.spec.shape), meta);
    Some(meta)
}

impl Meta {
    fn of(spec: &Spec) -> Self {
        Self { spec: *spec, layout: Layout::dense(spec.shape), elements: spec.shape.elements(), bytes: spec.bytes() }
    }
}

impl Clone for BufferMeta {
    #[inline(always)]
    fn clone(&self) -> Self {
        match self {
            Self::Kept(meta) => Self::Kept(meta),
            Self::Counted(meta) => Self::Counted(meta.clone()),
        }
    }

    #[inline(always)]
    fn clone_from(&mut self, source: &Self) {
        if !std::ptr::eq::<Meta>(&**self, &**source) {
            *self = source.clone();
        }
    }
}

impl Deref for BufferMeta {
    type Target = Meta;

    #[inline(always)]
    fn deref(&self) -> &Meta {
        match self {
            Self::Kept(meta) => meta,
            Self::Counted(meta) => meta,
        }
    }
}

impl fmt::Debug for BufferMeta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(f)
    }
}
