//! Tells the runtime of each capture, since a fence or a wait for the whole GPU would break it.
//!
//! A capture may spread to other GPUs, or be in a green context, which a fence covers too. So every
//! GPU that is open hears of every one.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use super::cards::{self, Card};
use super::driver::{self, Call, Handle, Outcome, PER_THREAD_STREAM, ask};
use super::lock;

/// A stream's handle, and its thread if that matters.
type Key = (Handle, Option<ThreadId>);

/// The streams on which a capture has begun and not ended, each with the cards that were told.
static BEGUN: Mutex<Vec<(Key, Vec<&'static Card>)>> = Mutex::new(Vec::new());

fn key(stream: Handle) -> Key {
    (
        stream,
        (stream == PER_THREAD_STREAM).then(|| thread::current().id()),
    )
}

/// # Safety
///
/// The stream is alive.
pub unsafe fn begin(call: Call<'_>, stream: Handle) -> Outcome {
    let stream = call.stream(stream);
    // SAFETY: the caller's promise. This opens the stream's own card.
    _ = unsafe { cards::of_stream(stream) };
    let told = Vec::from_iter(cards::opened().inspect(|card| card.gpu.begin_capture()));
    call.pass().inspect_err(|_| tell_of_end(&told))?;
    lock(&BEGUN).push((key(stream), told));
    Ok(())
}

/// A call that fails may have ended the capture or not, so the driver is asked.
///
/// # Safety
///
/// The stream is alive.
pub unsafe fn end(call: Call<'_>, stream: Handle) -> Outcome {
    let (stream, outcome) = (call.stream(stream), call.pass());
    // SAFETY: the caller's promise.
    let goes_on =
        || ask(|it| unsafe { driver::cuStreamIsCapturing(stream, it) }).is_ok_and(|it| it != 0);
    if outcome.is_ok() || !goes_on() {
        tell_of_end(&take(key(stream)));
    }
    outcome
}

/// Destroying a stream ends its capture. Its handle may be another's as soon as the driver returns.
pub fn destroy_stream(call: Call<'_>, stream: Handle) -> Outcome {
    let (told, outcome) = (take(key(stream)), call.pass());
    tell_of_end(&told);
    outcome
}

/// Ends the captures on a card.
pub fn forget(card: &Card) {
    for (_, told) in lock(&BEGUN).iter_mut() {
        tell_of_end(&Vec::from_iter(
            told.extract_if(.., |it| it.number == card.number),
        ));
    }
}

fn take(key: Key) -> Vec<&'static Card> {
    lock(&BEGUN)
        .extract_if(.., |it| it.0 == key)
        .flat_map(|it| it.1)
        .collect()
}

fn tell_of_end(told: &[&Card]) {
    told.iter().for_each(|card| card.gpu.end_capture());
}
