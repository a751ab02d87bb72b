//! The rules, and the report that one was broken.

use alloc::string::{String, ToString};
use core::error::Error;

/// A part of the storage or the resource contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// The alignment is a power of two, and no more memory is free than exists.
    Properties,
    /// A new buffer starts at offset 0, and has at least the size asked for.
    Size,
    /// No two buffers have the same id, even after one has been given back.
    UniqueIds,
    /// A resource is exactly its range. It keeps what was written, and disturbs no other range.
    Contents,
    /// Giving a buffer back leaves the others alone, and after a flush its memory can be had again.
    Dealloc,
    /// A size that cannot be had is `OutOfMemory` or `TooLarge`, and the storage still works.
    Refusal,
    /// A pinned resource is the same range, and its lease ends no later than the resource does.
    Lease,
    /// If there are fences, the default stream has them, and one has passed after a wait for it.
    Fences,
    /// If relocation is claimed, the barrier waits for earlier work, and completion for the
    /// copies. Alone or in a batch, between buffers or within one, a copy changes only its target.
    Relocation,
    /// If relocation is not claimed, its methods return `Unsupported`.
    NoRelocation,
    /// As a trait object under a manager with a limit, the storage keeps every block's contents.
    Managed,
    /// An allocation of any size, zero too, is aligned as asked, and is where its resource says.
    Alignment,
    /// A resource is equal to itself, and equal resources free each other's allocations.
    Equality,
    /// Threads can allocate at once, and free each other's allocations.
    Threads,
    /// A tracker and a pool refuse a wrong size, a stranger and a second free.
    Records,
    /// A pool over the resource can be filled to its limit, says so, and can be filled again.
    Exhaustion,
    /// Everything that was allocated could be freed.
    NoLeak,
    /// Clones of a storage work on many threads at once. A completion waits for its own clone's
    /// copies, and no call on another clone, nor its drop, loses a copy or changes a block.
    Clones,
}

impl Rule {
    pub(super) fn judge<T>(self, outcome: Outcome<T>) -> Result<T, Failure> {
        outcome.map_err(|Finding(detail)| Failure { rule: self, detail })
    }
}

/// A rule that a storage or a resource broke. Its message says what was seen.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the rule {rule:?} is broken: {detail}")]
pub struct Failure {
    rule: Rule,
    detail: String,
}

impl Failure {
    /// The rule that was broken.
    pub fn rule(&self) -> Rule {
        self.rule
    }
}

/// What one check saw that it should not have.
pub(super) struct Finding(pub String);

pub(super) type Outcome<T = ()> = Result<T, Finding>;

/// Turns the error of a call that had to succeed into a finding.
pub(super) fn failed<E: Error>(call: &str) -> impl FnOnce(E) -> Finding {
    move |error| Finding(call.to_string() + " failed: " + &error.to_string())
}

/// Ends the check with a formatted finding, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::conformance::failure::Finding(alloc::format!($($message)+)));
        }
    };
}
pub(super) use ensure;
