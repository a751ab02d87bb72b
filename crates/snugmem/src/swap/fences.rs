//! Asks the device how far launches have come, and never with the state locked.

use super::threads::Shared;
use crate::storage::{IoError, Progress};

/// Asks which launches have finished.
pub(super) fn poll_fences(shared: &Shared) -> Result<(), IoError> {
    loop {
        let (oldest, mut has_advanced) = (shared.lock().queues.oldest_fences(), false);
        for (stream, launch, fence) in oldest {
            if fence.has_passed()? {
                let mut state = shared.lock();
                state.queues.finish(stream, launch);
                (state.is_stale, has_advanced) = (true, true);
            }
        }
        if !has_advanced {
            return Ok(());
        }
    }
}

/// Fences the launches that no fence follows, and says whether that could be done for any.
pub(super) fn fence_tails(shared: &Shared) -> Result<bool, IoError> {
    let (tails, mut whole) = (shared.lock().queues.unfenced(), None);
    let mut has_fenced = false;
    for (stream, launch) in tails {
        let progress = match (&mut whole, shared.setup.has_device_fences) {
            (_, false) => shared.memory.record(Some(stream))?,
            (None, true) => whole.insert(shared.memory.record(None)?).clone(),
            (Some(progress), true) => progress.clone(),
        };
        has_fenced |= !matches!(progress, Progress::Capturing);
        let mut state = shared.lock();
        state.queues.add_fence(stream, launch, &progress);
        state.is_stale |= has_fenced;
    }
    Ok(has_fenced)
}
