//! Times a launch and finds which blocks it changes, with more work on its own stream. Nothing waits
//! for the launch: its row is written when a later one finds it finished.
//!
//! ```text
//! clear the slots, add each block's digest, start, the launch, end, subtract each digest, copy out, done
//! ```

use std::collections::VecDeque;
use std::ffi::CStr;
use std::ptr;

use snugmem::Stream;
use snugmem_runtime::Block;
use snugmem_runtime::reports::{self, Launch, Measured};

use crate::linux::cards::Card;
use crate::linux::driver::{self, Handle, Outcome, UNKNOWN, ask};

const DIGEST: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("digest.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("it is text"),
    };
/// A smaller block counts as written by every launch that names it.
const LEAST_DIGESTED: u64 = 1 << 20;
/// When all have been used, the meter waits for its launches and starts again.
const SLOTS: usize = 1 << 16;
const SLOT_BYTES: usize = 8;
const NOT_READY: u32 = 600;

/// What it has of the driver lasts as long as the context.
pub struct Meter {
    card: &'static Card,
    digest: Handle,
    slots: u64,
    /// Pinned memory to which the slots are copied.
    copies: *mut u64,
    next_slot: usize,
    spare_events: Vec<[Handle; 3]>,
    running: VecDeque<Running>,
}

// SAFETY: the pinned memory is the meter's alone, and any thread may read it.
unsafe impl Send for Meter {}

struct Running {
    /// The start, the end and the one after the copy. `None` if the measurement has failed.
    events: Option<[Handle; 3]>,
    is_refused: bool,
    first_slot: usize,
    /// The blocks whose digests are in the slots from that one on.
    blocks: Vec<Block>,
}

impl Meter {
    pub fn new(card: &'static Card) -> Outcome<Self> {
        in_context(card, || {
            // SAFETY: both are C strings, and the module has just been loaded.
            let digest = unsafe {
                let module = ask(|it| driver::cuModuleLoadData(it, DIGEST.as_ptr()))?;
                ask(|it| driver::cuModuleGetFunction(it, module, c"add_digest".as_ptr()))?
            };
            Ok(Self {
                card,
                digest,
                slots: ask(|it| driver::cuMemAlloc_v2(it, SLOTS * SLOT_BYTES))?,
                copies: ask(|it| driver::cuMemHostAlloc(it, SLOTS * SLOT_BYTES, 0))?,
                next_slot: 0,
                spare_events: Vec::new(),
                running: VecDeque::new(),
            })
        })
    }

    /// Runs `launch`, which queues work that has these `words` in its arguments.
    ///
    /// # Safety
    ///
    /// The stream is alive, is the card's, and is not capturing.
    pub unsafe fn measure(
        &mut self,
        kernel: u64,
        (stream, name): (Handle, Stream),
        words: &[u64],
        launch: impl FnOnce() -> Outcome,
    ) -> Outcome {
        let card = self.card;
        self.end_launches(self.next_slot + words.len() > SLOTS);
        if self.running.is_empty() {
            self.next_slot = 0;
        }
        let mut running = Running {
            events: None,
            is_refused: false,
            first_slot: self.next_slot,
            blocks: Vec::new(),
        };
        let begun = card.gpu.visit_blocks(words, |named| {
            let blocks = &Vec::from_iter(named.iter().map(|it| it.0));
            reports::begin_launch(
                card.number,
                &Launch {
                    kernel,
                    stream_id: name.id(),
                    blocks,
                },
            );
            let large = named
                .iter()
                .filter(|(it, is_readable)| *is_readable && it.bytes >= LEAST_DIGESTED);
            running
                .blocks
                .extend(large.map(|it| it.0).take(SLOTS - self.next_slot));
            // SAFETY: the caller's promise, and the blocks cannot be freed meanwhile.
            in_context(card, || unsafe { self.queue_before(&running, stream) })
        });
        let outcome = launch();
        running.is_refused = outcome.is_err();
        running.events = begun.ok().filter(|&events| {
            let addresses = Vec::from_iter(running.blocks.iter().map(|it| it.address));
            let queued = card.gpu.visit_blocks(&addresses, |live| {
                // SAFETY: as above.
                in_context(card, || unsafe {
                    self.queue_after(&running, live, events, stream)
                })
            });
            queued.is_ok()
        });
        self.next_slot += running.blocks.len();
        self.running.push_back(running);
        outcome
    }

    /// Waits for every launch, and writes its row.
    pub fn end_all(&mut self) {
        self.end_launches(true);
    }

    /// # Safety
    ///
    /// As for [`measure`](Self::measure), and the blocks are live.
    unsafe fn queue_before(&mut self, running: &Running, stream: Handle) -> Outcome<[Handle; 3]> {
        let event = || ask(|it| driver::cuEventCreate(it, 0));
        let events = self
            .spare_events
            .pop()
            .map_or_else(|| Outcome::Ok([event()?, event()?, event()?]), Ok)?;
        // SAFETY: the caller's promise, and the slots and the events are this launch's.
        unsafe {
            if let bytes @ 1.. = running.blocks.len() * SLOT_BYTES {
                driver::cuMemsetD8Async(self.slot(running.first_slot), 0, bytes, stream)?;
            }
            for (slot, block) in (running.first_slot..).zip(&running.blocks) {
                self.add_digest(block, slot, 1, stream)?;
            }
            driver::cuEventRecord(events[0], stream).map(|()| events)
        }
    }

    /// A block that another thread has freed keeps its first digest, and so counts as changed.
    ///
    /// # Safety
    ///
    /// As for [`measure`](Self::measure), and the `live` blocks stay so.
    unsafe fn queue_after(
        &self,
        running: &Running,
        live: &[(Block, bool)],
        [_, end, done]: [Handle; 3],
        stream: Handle,
    ) -> Outcome {
        let is_live = |block: &Block| {
            live.binary_search_by_key(&block.serial, |it| it.0.serial)
                .is_ok()
        };
        // SAFETY: the caller's promise, and the slots and the events are this launch's.
        unsafe {
            driver::cuEventRecord(end, stream)?;
            for (slot, block) in (running.first_slot..)
                .zip(&running.blocks)
                .filter(|it| is_live(it.1))
            {
                self.add_digest(block, slot, u64::MAX, stream)?;
            }
            if let bytes @ 1.. = running.blocks.len() * SLOT_BYTES {
                let (to, from) = (
                    self.copies.add(running.first_slot),
                    self.slot(running.first_slot),
                );
                driver::cuMemcpyDtoHAsync_v2(to, from, bytes, stream)?;
            }
            driver::cuEventRecord(done, stream)
        }
    }

    /// # Safety
    ///
    /// The stream is alive, and the block is live.
    unsafe fn add_digest(
        &self,
        block: &Block,
        slot: usize,
        factor: u64,
        stream: Handle,
    ) -> Outcome {
        let values = [
            block.address,
            block.bytes.div_ceil(8),
            self.slot(slot),
            factor,
        ];
        let arguments = values.each_ref().map(ptr::from_ref);
        // SAFETY: the kernel takes these four, and a block's room is a multiple of a word.
        unsafe {
            driver::cuLaunchKernel(
                self.digest,
                1024,
                1,
                1,
                256,
                1,
                1,
                0,
                stream,
                arguments.as_ptr(),
                0,
            )
        }
    }

    fn slot(&self, index: usize) -> u64 {
        self.slots + (index * SLOT_BYTES) as u64
    }

    /// Writes the rows of the launches that have finished, or with `waits` of all.
    fn end_launches(&mut self, waits: bool) {
        while let Some(running) = self.running.front() {
            let events = running.events.ok_or(UNKNOWN);
            let milliseconds = events.and_then(|[start, end, done]| {
                // SAFETY: the events are this launch's.
                in_context(self.card, || unsafe {
                    if waits {
                        driver::cuEventSynchronize(done)
                    } else {
                        driver::cuEventQuery(done)
                    }?;
                    ask(|it| driver::cuEventElapsedTime(it, start, end))
                })
            });
            let unchanged;
            let measured = match milliseconds {
                Err(NOT_READY) => return,
                _ if running.is_refused => Measured::Refused,
                Err(_) => Measured::Lost,
                Ok(milliseconds) => {
                    // SAFETY: the slots are this launch's, and their copy has finished.
                    let is_zero = |slot| unsafe { self.copies.add(slot).read_volatile() } == 0;
                    let blocks = (running.first_slot..).zip(&running.blocks);
                    unchanged =
                        Vec::from_iter(blocks.filter(|it| is_zero(it.0)).map(|it| it.1.serial));
                    Measured::Ran((f64::from(milliseconds) * 1e6).round() as u64, &unchanged)
                }
            };
            reports::end_launch(self.card.number, measured);
            self.spare_events.extend(running.events);
            self.running.pop_front();
        }
    }
}

fn in_context<T>(card: &Card, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    card.gpu.device().in_context(work).unwrap_or(Err(UNKNOWN))
}
