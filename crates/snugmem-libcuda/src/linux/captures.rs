//! Tells the runtime of each capture, since a fence or a wait for the whole GPU would break it.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use super::cards::{self, Card, Queue};
use super::driver::{self, Call, Handle, Outcome, PER_THREAD_STREAM, ask};
use super::lock;

/// A stream's handle, and its thread if that matters.
type Key = (Handle, Option<ThreadId>);

/// The streams on which a capture has begun and not ended.
static BEGUN: Mutex<Vec<(Key, &'static Card)>> = Mutex::new(Vec::new());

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
    // SAFETY: the caller's promise.
    let Ok(Queue::Served(card, _)) = (unsafe { cards::of_stream(stream) }) else {
        return call.pass();
    };
    card.gpu.begin_capture();
    call.pass().inspect_err(|_| card.gpu.end_capture())?;
    lock(&BEGUN).push((key(stream), card));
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
        take(key(stream)).inspect(|card| card.gpu.end_capture());
    }
    outcome
}

/// Destroying a stream ends its capture. Its handle may be another's as soon as the driver returns.
pub fn destroy_stream(call: Call<'_>, stream: Handle) -> Outcome {
    let (card, outcome) = (take(key(stream)), call.pass());
    card.inspect(|card| card.gpu.end_capture());
    outcome
}

/// Ends the captures on a card.
pub fn forget(card: &Card) {
    let ended = lock(&BEGUN)
        .extract_if(.., |it| it.1.number == card.number)
        .count();
    (0..ended).for_each(|_| card.gpu.end_capture());
}

fn take(key: Key) -> Option<&'static Card> {
    let mut begun = lock(&BEGUN);
    let at = begun.iter().position(|it| it.0 == key)?;
    Some(begun.remove(at).1)
}
