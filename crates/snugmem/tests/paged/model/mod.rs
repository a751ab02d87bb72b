//! A plain model of a pool's blocks, streams and arenas, which drives the real pool beside it.
//!
//! Every block is filled with a tag of its own on its stream, and read on each stream that uses
//! it. So the device itself reports reuse before a fence, and an unmap under unfinished work.

mod checks;
mod op;
mod sleep;

use std::collections::BTreeSet;

pub use op::{ARENAS, Op, Reach, STREAMS, Setup, TAGS};
use snugmem::sim::SimDevice;
use snugmem::{Arena, Config, DeviceSpan, Error, IoError, PagedPool, Request, Stream};

use crate::{SimBlock, SimPool, assert_clean, on, span};

pub struct Model {
    setup: Setup,
    device: SimDevice,
    pool: SimPool,
    /// For each index, the streams that it has stood for. All but the last are destroyed.
    streams: [Vec<Stream>; STREAMS],
    held: BTreeSet<Stream>,
    /// Pairs of a stream and one that it must wait for before it allocates again.
    owed_waits: BTreeSet<(Stream, Stream)>,
    capturing: BTreeSet<Stream>,
    arenas: [Option<OpenArena>; ARENAS],
    /// By tag: whether it is asleep, and whether its contents are gone.
    asleep: [bool; TAGS.len()],
    discarded: [bool; TAGS.len()],
    live: Vec<Live>,
    freed: Vec<Freed>,
    peak_live_bytes: u64,
    foreign_bytes: u64,
    /// The numbers of the driver calls that were told to fail.
    failures: BTreeSet<u64>,
    /// The source of tags and of stream numbers.
    serial: u64,
}

struct OpenArena {
    arena: Arena<SimDevice>,
    is_frozen: bool,
    /// What was freed since the freeze and not allocated again, with its tag.
    kept: Vec<(DeviceSpan, u64)>,
}

struct Live {
    block: SimBlock,
    tag: u64,
    /// `None` also once its arena has been closed.
    arena: Option<usize>,
    /// The index of its arena's tag.
    group: usize,
    /// Every stream that has used it.
    users: BTreeSet<Stream>,
    /// Its own stream, and the others, for as long as they are not retired.
    own: Option<Stream>,
    others: BTreeSet<Stream>,
    /// Its first stream, paired with each that used it unrecorded.
    owed_waits: BTreeSet<(Stream, Stream)>,
    first: Stream,
}

/// A freed block that may be pending.
struct Freed {
    bytes: u64,
    /// If so it counts as pending with no memory behind it.
    was_asleep: bool,
    /// Its streams that the pool may not have seen idle since the free.
    unseen: BTreeSet<Stream>,
    /// Its other streams that have surely been stuck since the free.
    stuck: BTreeSet<Stream>,
}

impl Model {
    pub fn new(setup: Setup) -> Self {
        let device = setup
            .capacity
            .map_or_else(SimDevice::unlimited, SimDevice::new);
        let mut config = Config::new().spill(setup.spill);
        if setup.device_fences {
            config = config.device_fences();
        }
        let config = setup.page_size.into_iter().fold(config, Config::page_size);
        let config = setup.limit.into_iter().fold(config, Config::limit);
        Self {
            setup,
            pool: PagedPool::with_config(device.clone(), config).unwrap(),
            device,
            streams: std::array::from_fn(|index| vec![Stream::new(index as u64)]),
            held: BTreeSet::new(),
            owed_waits: BTreeSet::new(),
            capturing: BTreeSet::new(),
            arenas: Default::default(),
            asleep: Default::default(),
            discarded: Default::default(),
            live: Vec::new(),
            freed: Vec::new(),
            peak_live_bytes: 0,
            foreign_bytes: 0,
            failures: BTreeSet::new(),
            serial: STREAMS as u64,
        }
    }

    pub fn apply(&mut self, op: Op, reach: &mut Reach) {
        let (before, calls) = (self.pool.stats(), self.device.calls());
        match op {
            Op::Allocate {
                stream,
                arena,
                bytes,
                align,
            } => {
                let arena = arena.filter(|&index| self.arenas[index].is_some());
                self.allocate(self.stream(stream), arena, bytes, align, reach);
            }
            Op::Free(block) => self.free(block),
            Op::Use { block, stream } => self.record_use(block, self.stream(stream)),
            Op::UnrecordedUse { block, stream } => self.use_unrecorded(block, self.stream(stream)),
            Op::Hold(stream) => {
                self.device.hold(self.stream(stream));
                self.held.insert(self.stream(stream));
            }
            Op::Advance { stream, keep } => {
                self.device.advance(self.stream(stream), keep);
                self.unstick(self.stream(stream));
            }
            Op::Finish(stream) => self.finish(stream),
            Op::BeginCapture(stream) => {
                self.device.set_capturing(self.stream(stream), true);
                self.capturing.insert(self.stream(stream));
            }
            Op::EndCaptures => self.end_captures(),
            Op::Retire { stream, destroy } => self.retire(stream, destroy),
            Op::Open(index) => self.open(index),
            Op::Freeze(index) => self.set_frozen(index, true),
            Op::Thaw(index) => self.set_frozen(index, false),
            Op::Close(index) => self.close(index),
            Op::Poll => self.poll(),
            Op::Trim => match self.pool.trim() {
                Ok(bytes) => assert_eq!(bytes, before.held_bytes - self.pool.stats().held_bytes),
                Err(error) => self.check_driver_error(&error, calls, reach),
            },
            Op::Settle => self.settle(),
            Op::Foreign(bytes) => {
                self.device.set_foreign_bytes(bytes);
                self.foreign_bytes = bytes;
            }
            Op::Sleep { tag, discard } => self.sleep(tag, discard, reach),
            Op::Wake => self.wake(reach),
            Op::Unspill => self.unspill(reach),
            Op::Sweep => {
                _ = self
                    .pool
                    .sweep()
                    .map_err(|it| self.check_driver_error(&it, calls, reach))
            }
            Op::TrimHost => {
                _ = self
                    .pool
                    .trim_host()
                    .map_err(|it| self.check_driver_error(&it, calls, reach))
            }
            Op::Fail { call, is_full } => {
                if is_full {
                    self.device
                        .fail_call_with(call, IoError::OutOfMemory { size: 0 });
                } else {
                    self.device.fail_call(call);
                }
                self.failures.insert(calls + call);
            }
        }
        self.check(&before, reach);
    }

    /// Drops everything, with work still queued.
    pub fn end(mut self) {
        self.device.clear_failures();
        self.end_captures();
        let device = self.device.clone();
        drop(self);
        assert_clean(&device);
    }

    fn stream(&self, index: usize) -> Stream {
        *self.streams[index].last().unwrap()
    }

    fn allocate(
        &mut self,
        stream: Stream,
        arena: Option<usize>,
        bytes: u64,
        align: u64,
        reach: &mut Reach,
    ) {
        for (_, other) in Vec::from_iter(self.owed_waits.extract_if(.., |it| it.0 == stream)) {
            self.device.advance(other, 0);
            self.unstick(other);
        }
        let is_beside = self.owed_waits.iter().any(|it| self.held.contains(&it.1));
        reach.beside_unrecorded_work += u64::from(is_beside);
        let (before, calls) = (self.pool.stats(), self.device.calls());
        let outcome = self.request(arena, on(stream, bytes).align(align));
        let (after, group) = (self.pool.stats(), arena.unwrap_or(ARENAS));
        if self.asleep[group] && bytes > 0 {
            return assert_eq!(outcome.unwrap_err(), Error::Asleep(TAGS[group].into()));
        }
        if after.spilled_bytes > before.spilled_bytes {
            assert!(after.spilled_bytes <= self.setup.spill, "{after:?}");
            reach.spills += 1;
        }
        if after.waits > before.waits {
            self.freed.iter_mut().for_each(|freed| freed.stuck.clear());
        }
        let block = match outcome {
            Ok(block) => block,
            Err(error) => {
                if !self.has_failed_since(calls) {
                    assert!(
                        after.held_bytes <= before.held_bytes,
                        "a refusal kept pages"
                    );
                }
                return self.check_refusal(&error, bytes, align, calls, reach);
            }
        };
        let created = after.device_allocations - before.device_allocations;
        let released = after.device_releases - before.device_releases;
        reach.page_moves += u64::from(after.maps - before.maps > created);
        reach.remaps += u64::from(after.unmaps > before.unmaps && released == 0);
        reach.served_after_waiting += u64::from(after.waits > before.waits);

        assert_eq!(block.size(), bytes);
        assert_eq!(block.address() % align.max(512), 0);
        if bytes == 0 {
            return;
        }
        let new = span(&block);
        assert!(!self.live.iter().any(|old| overlap(&span(&old.block), &new)));
        if let Some(open) = arena.and_then(|index| self.arenas[index].as_mut()) {
            open.kept.retain(|(old, _)| !overlap(old, &new));
        }
        self.serial += 1;
        self.device.write(stream, &new, self.serial).unwrap();
        self.live.push(Live {
            block,
            tag: self.serial,
            arena,
            group,
            users: [stream].into(),
            own: Some(stream),
            others: BTreeSet::new(),
            owed_waits: BTreeSet::new(),
            first: stream,
        });
    }

    fn request(&self, arena: Option<usize>, request: Request) -> Result<SimBlock, Error> {
        match arena.and_then(|index| self.arenas[index].as_ref()) {
            Some(open) => open.arena.allocate(request),
            None => self.pool.allocate(request),
        }
    }

    fn free(&mut self, block: usize) {
        let Some(index) = block.checked_rem(self.live.len()) else {
            return;
        };
        let live = self.live.swap_remove(index);
        let span = span(&live.block);
        let users = live.own.iter().chain(&live.others);
        for &stream in users.filter(|_| !self.asleep[live.group]) {
            self.device.read(stream, &span, live.tag).unwrap();
        }
        self.owed_waits.extend(live.owed_waits);
        self.freed.push(Freed {
            bytes: span.size(),
            was_asleep: self.asleep[live.group],
            unseen: live.users,
            stuck: &live.others & &self.held,
        });
        let open = live.arena.and_then(|index| self.arenas[index].as_mut());
        if let Some(open) = open.filter(|open| open.is_frozen) {
            open.kept.push((span, live.tag));
        }
    }

    fn record_use(&mut self, block: usize, stream: Stream) {
        let Some(index) = block.checked_rem(self.live.len()) else {
            return;
        };
        let live = &mut self.live[index];
        if self.asleep[live.group] {
            return;
        }
        live.block.record_use(stream).unwrap();
        self.device
            .read(stream, &span(&live.block), live.tag)
            .unwrap();
        live.users.insert(stream);
        if live.own != Some(stream) {
            live.others.insert(stream);
        }
    }

    fn use_unrecorded(&mut self, block: usize, stream: Stream) {
        let index = block.checked_rem(self.live.len());
        let Some(live) = index.map(|index| &mut self.live[index]) else {
            return;
        };
        if self.setup.device_fences && !self.asleep[live.group] {
            (self.device.read(stream, &span(&live.block), live.tag)).unwrap();
            live.owed_waits.insert((live.first, stream));
        }
    }

    fn finish(&mut self, index: usize) {
        for stream in self.streams[index].clone() {
            self.device.finish(stream);
            self.held.remove(&stream);
            self.unstick(stream);
        }
    }

    fn unstick(&mut self, stream: Stream) {
        for freed in &mut self.freed {
            freed.stuck.remove(&stream);
        }
    }

    fn end_captures(&mut self) {
        for stream in std::mem::take(&mut self.capturing) {
            self.device.set_capturing(stream, false);
        }
    }

    fn retire(&mut self, index: usize, destroy: bool) {
        let (stream, calls) = (self.stream(index), self.device.calls());
        match self.pool.retire_stream(stream) {
            Ok(()) => {}
            Err(Error::Capturing(_)) => return assert!(self.capturing.contains(&stream)),
            Err(error) => return assert!(self.has_failed_since(calls), "{error}"),
        }
        for live in &mut self.live {
            // With device fences, only a stream that is gone ceases to be its blocks' own.
            (live.own).take_if(|own| *own == stream && (destroy || !self.setup.device_fences));
            live.others.remove(&stream);
        }
        if destroy {
            self.device.destroy_stream(stream);
            self.capturing.remove(&stream);
            self.serial += 1;
            self.streams[index].push(Stream::new(self.serial));
        }
    }

    fn open(&mut self, index: usize) {
        self.arenas[index].get_or_insert_with(|| OpenArena {
            arena: self.pool.tagged(TAGS[index]),
            is_frozen: false,
            kept: Vec::new(),
        });
    }

    fn set_frozen(&mut self, index: usize, is_frozen: bool) {
        if let Some(open) = &mut self.arenas[index] {
            open.is_frozen = is_frozen;
            if is_frozen {
                open.arena.freeze();
            } else {
                open.arena.thaw();
                open.kept.clear();
            }
        }
    }

    fn close(&mut self, index: usize) {
        self.arenas[index] = None;
        for live in &mut self.live {
            live.arena.take_if(|arena| *arena == index);
        }
    }

    fn poll(&mut self) {
        let calls = self.device.calls();
        self.pool.poll();
        if !self.has_failed_since(calls) {
            let unseen = &self.held | &self.capturing;
            if self.setup.device_fences && !unseen.is_empty() {
                return;
            }
            self.freed.retain_mut(|freed| {
                freed.unseen.retain(|stream| unseen.contains(stream));
                !freed.unseen.is_empty()
            });
        }
    }

    fn settle(&mut self) {
        self.clear_failures();
        self.end_captures();
        (0..STREAMS).for_each(|index| self.finish(index));
        self.poll();
        assert_eq!(self.pool.stats().pending_bytes, 0);
        assert_eq!(self.device.fences(), 0);
        self.check_trim();
    }

    fn clear_failures(&mut self) {
        self.device.clear_failures();
        self.failures.clear();
    }

    /// Whether a driver call was made to fail since the device had counted `calls`.
    fn has_failed_since(&self, calls: u64) -> bool {
        let next = self.failures.range(calls + 1..).next();
        next.is_some_and(|&call| call <= self.device.calls())
    }
}

fn overlap(a: &DeviceSpan, b: &DeviceSpan) -> bool {
    a.address() < b.address() + b.size() && b.address() < a.address() + a.size()
}
