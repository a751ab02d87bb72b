//! Kernels, copies, fills and graphs, which a trace may record with the blocks that they name.

mod meter;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, Mutex};

use meter::Meter;
use snugmem_runtime::reports::{self, say};
use snugmem_runtime::{Located, MOST_GPUS, runtime};
pub use work::{Config, Work};

use super::cards::{self, Card, Queue};
use super::driver::{self, Call, Handle, Outcome, ask};
use super::lock;
use super::memory::with_room;
use super::process::Unserved;

static IS_RECORDING: LazyLock<bool> = LazyLock::new(reports::has_launches);
/// Each is held for the whole of a launch, so that launches end in the order in which they began.
static METERS: [Mutex<Option<Outcome<Meter>>>; MOST_GPUS] = [const { Mutex::new(None) }; MOST_GPUS];
/// The addresses that were named in the capture of each graph, and so by each executable one.
static GRAPHS: Mutex<BTreeMap<Handle, BTreeSet<u64>>> = Mutex::new(BTreeMap::new());

/// # Safety
///
/// The stream is alive, and the work is as the program gave it to the driver.
#[inline]
pub unsafe fn launch(call: Call<'_>, stream: Handle, work: Work) -> Outcome {
    match *IS_RECORDING {
        // SAFETY: the caller's promise.
        true => unsafe { record(call, call.stream(stream), work) },
        false => with_room(call),
    }
}

#[cold]
unsafe fn record(call: Call<'_>, stream: Handle, work: Work) -> Outcome {
    let words = match work {
        Work::Graph(graph) => lock(&GRAPHS)
            .get(&graph)
            .into_iter()
            .flatten()
            .copied()
            .collect(),
        // SAFETY: the caller's promise.
        _ => unsafe { work.words() },
    };
    // SAFETY: the caller's promise.
    match unsafe { cards::of_stream(stream) } {
        Ok(Queue::Served(card, name)) => {
            let mut meter = lock(&METERS[card.number]);
            let new = || {
                Meter::new(card).inspect_err(|status| {
                    say(format_args!(
                        "launches are not recorded: the driver failed with status {status}"
                    ));
                })
            };
            match meter.get_or_insert_with(new) {
                // SAFETY: the caller's promise.
                Ok(meter) => unsafe {
                    meter.measure(work.kernel(), (stream, name), &words, || with_room(call))
                },
                Err(_) => with_room(call),
            }
        }
        Ok(Queue::Unserved(Unserved::Graph)) => {
            // SAFETY: the caller's promise, and the outputs that are null are optional.
            let graph =
                ask(|it| unsafe { driver::cuStreamGetCaptureInfo_v2(stream, &mut 0, 0, it, 0, 0) });
            let named = words
                .into_iter()
                .filter(|&it| matches!(runtime().locate(it), Located::Inside(_)));
            let named = Vec::from_iter(named);
            if let Ok(graph) = graph {
                lock(&GRAPHS).entry(graph).or_default().extend(named);
            }
            with_room(call)
        }
        _ => with_room(call),
    }
}

pub fn instantiate(graph: Handle, executable: Handle) {
    let mut graphs = lock(&GRAPHS);
    if let Some(named) = graphs.get(&graph).cloned() {
        graphs.insert(executable, named);
    }
}

pub fn forget_graph(graph: Handle) {
    lock(&GRAPHS).remove(&graph);
}

/// Waits for a card's launches, and lets go of what a reset of its context destroys.
pub fn forget(card: &Card) {
    if let Some(Ok(mut meter)) = lock(&METERS[card.number]).take() {
        meter.end_all();
    }
}

/// Waits for every launch, and measures no more. It does not wait for a thread that is launching.
pub fn finish() {
    for mut meter in METERS.iter().filter_map(|it| it.try_lock().ok()) {
        if let Some(Ok(mut meter)) = meter.replace(Err(driver::UNKNOWN)) {
            meter.end_all();
        }
    }
}
