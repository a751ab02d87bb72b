//! Calls the gate of swap for a program that knows nothing of it.

use std::ffi::c_void;
use std::ops::Range;
use std::slice;
use std::sync::Once;

use snugmem::internal::{Bytes, Gate};
use snugmem::{IoError, Launch, Pass, Stream};
use snugmem_runtime::reports::say;
use snugmem_runtime::{Gpu, runtime};

use super::cards::Card;
use super::driver::{self, Call, Handle, Outcome, Status};
use super::launches::{Source, Work, addresses_in, graphs};
use super::{memory, process};

/// A larger copy from the host is taken to have no pointers.
const MOST_SCANNED: u64 = 1 << 20;
pub const ILLEGAL_ADDRESS: Status = 700;

const MEMORY_TYPE: u32 = 2;
/// The kinds of memory that the host can read: that which the driver does not know, and pinned.
const READABLE: [u32; 2] = [0, 1];

pub fn gates() -> impl Iterator<Item = &'static Gate> {
    let gpus = runtime().swaps().then(|| runtime().opened());
    gpus.into_iter().flatten().filter_map(Gpu::gate)
}

/// Runs `launch`, which queues `work` on a card's stream, with the blocks that `words` name mapped.
///
/// # Safety
///
/// The stream is alive, is the card's, and is not capturing.
pub unsafe fn gated(
    card: &Card,
    (stream, name): (Handle, Stream),
    work: Work,
    words: &[u64],
    launch: impl FnOnce() -> Outcome,
) -> Outcome {
    // No gate follows the streams of another GPU.
    let own = card.gpu.gate();
    let mut others = gates().filter(|&gate| !own.is_some_and(|own| std::ptr::eq(own, gate)));
    others.try_for_each(|gate| keep_in(gate, words))?;
    let Some(gate) = own else {
        return launch();
    };
    let told = Launch::new(name).kernel(work.kernel()).opaque();
    let pass = retrying(|| match work {
        Work::Graph(graph) => gate.enter_extents(told, &graphs::extents(graph)),
        _ => gate.enter(told, words),
    })?;
    if pass.is_too_wide() {
        name_arena(card, &gate.blocks_around(words));
    }
    let outcome = launch();
    // SAFETY: the caller's promise.
    pass.end_with(|| unsafe { card.gpu.device().record_raw(stream as u64) });
    outcome
}

/// Runs `call`, which queues no work, with the blocks that `words` name mapped.
pub fn while_mapped(words: &[u64], call: impl FnOnce() -> Outcome) -> Outcome {
    let passes = gates().map(|gate| retrying(|| gate.enter(Launch::default(), words)));
    let passes = passes.collect::<Outcome<Vec<_>>>()?;
    let outcome = call();
    passes.into_iter().for_each(Pass::cancel);
    outcome
}

/// Maps the blocks that `words` name for the rest of their lives, since no launch will name them.
pub fn keep(words: &[u64]) -> Outcome {
    gates().try_for_each(|gate| keep_in(gate, words))
}

/// Passes on a call that puts `address` in a tensor map. Its layout is the driver's own, so the
/// block is kept unless the address can be seen there.
///
/// # Safety
///
/// The driver has the say on `map`.
pub unsafe fn encode(call: Call<'_>, map: *const [u64; 16], address: u64) -> Outcome {
    call.pass()?;
    // SAFETY: the driver has written it.
    let is_seen = unsafe { map.read_unaligned() }.contains(&address);
    if is_seen { Ok(()) } else { keep(&[address]) }
}

/// Notes the pointers that a copy has put in device memory.
///
/// # Safety
///
/// The driver has taken `work`, and the program's call has not returned.
pub unsafe fn follow_pointers(work: Work) -> Outcome {
    let (Work::Copy(to, from, bytes @ 1.., source), true) = (work, runtime().swaps()) else {
        return Ok(());
    };
    let is_small = bytes <= MOST_SCANNED;
    if source == Source::Device || source == Source::Either && !(is_small && is_readable(from)) {
        gates().for_each(|gate| gate.note_copy(from..from + bytes, to));
        return Ok(());
    }
    let skipped = (to.next_multiple_of(8) - to).min(bytes);
    let length = if is_small { bytes - skipped } else { 0 };
    // SAFETY: the program has given the driver these bytes of the host to read.
    let copied = unsafe { slice::from_raw_parts((from + skipped) as *const u8, length as usize) };
    let words = Vec::from_iter(addresses_in(copied).map(|(at, word)| (to + skipped + at, word)));
    if words.is_empty() {
        gates().for_each(|gate| gate.note_plain(to..to + bytes));
        return Ok(());
    }
    let holder = gates().position(|gate| gate.note_words(to..to + bytes, &words));
    // In a global variable, or on another GPU, nothing will name the holder to the target's gate.
    let words = Vec::from_iter(words.into_iter().map(|(_, word)| word));
    let mut others = gates().enumerate().filter(|&(at, _)| Some(at) != holder);
    others.try_for_each(|(_, gate)| keep_in(gate, &words))
}

/// Says once that swap may be the cause of a fault.
#[cold]
pub fn explain_fault() {
    static SAID: Once = Once::new();
    if runtime().opened().any(Gpu::has_swapped) {
        SAID.call_once(|| {
            say("a kernel used an address with no memory behind it. Swap may be the cause: it cannot see a pointer that a kernel reads from host memory or builds by itself. Run with --spill in place of --swap");
        });
    }
}

/// Page tables take device memory too.
fn retrying<'a>(enter: impl Fn() -> Result<Pass<'a>, IoError>) -> Outcome<Pass<'a>> {
    memory::retrying(|| enter().map_err(report))
}

fn keep_in(gate: &Gate, words: &[u64]) -> Outcome {
    let mut blocks = gate.blocks_around(words).into_iter();
    blocks.try_for_each(|block| gate.keep(block.start).map_err(report))
}

fn report(error: IoError) -> Status {
    match error {
        IoError::OutOfMemory { .. } => driver::OUT_OF_MEMORY,
        error => process::report(&error.into()),
    }
}

fn is_readable(address: u64) -> bool {
    let mut kind = 0u32;
    let values = [(&raw mut kind).cast::<c_void>()];
    // SAFETY: both lists have one item, and the attribute has 32 bits.
    let asked =
        unsafe { driver::cuPointerGetAttributes(1, &MEMORY_TYPE, values.as_ptr(), address) };
    // The driver does not know a block that is unmapped either.
    let is_ours = || gates().any(|gate| !gate.blocks_around(&[address]).is_empty());
    asked.is_ok() && READABLE.contains(&kind) && !is_ours()
}

#[cold]
fn name_arena(card: &Card, extents: &[Range<u64>]) {
    static SAID: Once = Once::new();
    let largest = extents
        .iter()
        .map(|it| it.end - it.start)
        .max()
        .unwrap_or(0);
    if !SAID.is_completed() && largest > card.gpu.stats().held_bytes[0].current {
        SAID.call_once(|| {
            say(format_args!(
                "one block of {} is more than the GPU has room for, so part of it stays on the host, which is slow. If it is a runtime's arena, turn that off: XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async for JAX, TF_GPU_ALLOCATOR=cuda_malloc_async for TensorFlow, use_cuda_mempool=1 for ONNX Runtime",
                Bytes(largest)
            ));
        });
    }
}
