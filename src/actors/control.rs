//! What an actor acts on as soon as it takes its mail, whatever is queued.

use super::mailbox::SeqNo;
use super::priority::Priority;
use super::unreported::OwnerId;

pub(super) enum Control {
    /// What a message was set aside for is there: the data of a `Receive`, or the validation of a `Run`.
    Arrived(SeqNo),
    /// Another device's work of this priority waits for a `Send`.
    InheritPriority(SeqNo, Priority),
    /// Nobody waits for a message's answer any more.
    Unwanted(SeqNo),
    /// A job no longer wants the work that it has queued so far. Unless it has ended, it still wants its errors.
    Cancel { owner: OwnerId, has_ended: bool },
    /// A job will queue nothing more.
    Finished(OwnerId),
    /// The hardware has reached the oldest fence of the in-flight limit.
    FenceDone,
    /// Something that the actor may be waiting for has changed: a device has been given up, or the process is exiting.
    Recheck,
    /// Run the tasks that are held, and give back the memory that is kept for reuse.
    Trim,
    /// The tensors that are live now are likely to stay, since a replica has just been built.
    LongLived,
}
