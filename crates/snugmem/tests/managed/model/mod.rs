//! A shadow of a manager, which knows what each block holds and where it may be.

mod op;
mod setup;
mod subject;

use std::cell::{Cell, RefCell};

pub use op::{Op, Reach, STREAMS};
pub use setup::{BYTES_UNIT, LARGEST, Setup};
use snugmem::sim::SimDevice;
use snugmem::{
    Binding, Error, Handle, ManagedMemoryBinding, Manager, MemoryHandle, MemoryLock,
    MemoryManagement, Request, StorageHandle, Stream,
};
use subject::{Contents, Device};
pub use subject::{Subject, pattern};

/// What the settings promise.
#[derive(Clone, Copy, Debug)]
pub struct Promises {
    pub limit: u64,
    pub moves_unasked: bool,
    pub shares_buffers: bool,
    /// The offset that alignment counts from, unless it is addresses that are aligned.
    pub origin: Option<u64>,
}

struct Block {
    tag: u64,
    stream: Stream,
    align: u64,
    is_dedicated: bool,
    handles: Vec<Handle>,
    leases: Vec<ManagedMemoryBinding>,
    binding: Binding,
    place: StorageHandle,
}

/// What a runtime has queued and not launched.
struct Queue {
    device: SimDevice,
    bindings: RefCell<Vec<(u64, Binding)>>,
    has_synced: Cell<bool>,
}

impl Queue {
    fn sync(&self) {
        self.has_synced.set(true);
        self.bindings.take();
        (0..STREAMS).for_each(|stream| self.device.finish(Stream::new(stream)));
    }
}

pub struct Model<'a, P: Subject> {
    manager: Manager<P>,
    promises: Promises,
    reach: &'a mut Reach,
    queue: Queue,
    blocks: Vec<Block>,
    lock: MemoryLock,
    tags: u64,
    may_fail: bool,
}

impl<'a, P: Subject> Model<'a, P> {
    /// `device` has the streams. A storage of real bytes pays it no heed.
    pub fn new(
        manager: Manager<P>,
        device: &SimDevice,
        promises: Promises,
        reach: &'a mut Reach,
    ) -> Self {
        let queue = Queue {
            device: device.clone(),
            bindings: RefCell::default(),
            has_synced: Cell::new(false),
        };
        Self {
            manager,
            promises,
            reach,
            queue,
            blocks: Vec::new(),
            lock: MemoryLock::new(8),
            tags: 0,
            may_fail: false,
        }
    }

    /// Applies the operations, checks the contents, and hands back the manager with every block freed.
    pub fn run(mut self, ops: &[Op]) -> Manager<P> {
        for &op in ops {
            self.queue.has_synced.set(false);
            self.apply(op);
            self.check(op);
        }
        (0..self.blocks.len()).for_each(|at| self.read(at, self.blocks[at].stream));
        self.manager
    }

    fn apply(&mut self, op: Op) {
        let (device, count) = (&self.queue.device, self.blocks.len());
        match op {
            Op::Reserve {
                bytes,
                align,
                stream,
                is_locked,
            } => self.reserve(bytes, align, Stream::new(stream), is_locked),
            Op::Alloc(bytes) => {
                let outcome = self.manager.alloc(bytes, || self.queue.sync());
                self.admit(outcome, Stream::DEFAULT, 1, true);
            }
            Op::Hold(stream) => device.hold(Stream::new(stream)),
            Op::Advance { stream, keep } => device.advance(Stream::new(stream), keep),
            Op::Finish(stream) => device.finish(Stream::new(stream)),
            Op::Unlock => self.lock.clear_locked(),
            Op::Compact(budget) => self.compact(budget),
            Op::Trim => {
                let outcome = self.manager.trim();
                self.accept(outcome);
            }
            Op::Foreign(bytes) => device.set_foreign_bytes(bytes),
            Op::Fail(nth) => {
                self.may_fail = true;
                self.manager.storage().plan_failure(nth);
            }
            _ if count == 0 => {}
            Op::Dealloc(at) => self.dealloc(at % count),
            Op::CloneHandle(at) => {
                let handles = &mut self.blocks[at % count].handles;
                handles.extend(handles.last().cloned());
            }
            Op::Queue(at) => {
                let Block { tag, binding, .. } = &self.blocks[at % count];
                self.queue
                    .bindings
                    .borrow_mut()
                    .push((*tag, binding.clone()));
            }
            Op::Lease(at) => {
                let block = &mut self.blocks[at % count];
                block
                    .leases
                    .push(self.manager.get_pinned(&block.binding).unwrap().1);
            }
            Op::EndLeases(at) => self.blocks[at % count].leases.clear(),
            Op::DropHandle(at) => drop(self.blocks[at % count].handles.pop()),
            Op::Use { block, stream } => {
                let (at, stream) = (block % count, Stream::new(stream));
                self.manager
                    .record_use(&self.blocks[at].binding, stream)
                    .unwrap();
                self.read(at, stream);
            }
            Op::Lock(at) => self.lock.add_locked(self.blocks[at % count].place.id),
        }
    }

    fn reserve(&mut self, bytes: u64, align: u64, stream: Stream, is_locked: bool) {
        let request = Request::new(bytes).align(align).stream(stream);
        let (manager, sync) = (&mut self.manager, || self.queue.sync());
        let outcome =
            match is_locked.then(|| P::reserve_unlocked(manager, request, &self.lock, sync)) {
                Some(Some(outcome)) => outcome.inspect(|handle| {
                    let place = manager.locate(&handle.binding()).unwrap();
                    assert!(!self.lock.is_locked(&place.id));
                }),
                _ => manager.reserve_on(request, sync),
            };
        self.admit(outcome, stream, align, false);
    }

    fn admit(
        &mut self,
        outcome: Result<Handle, Error>,
        stream: Stream,
        align: u64,
        is_dedicated: bool,
    ) {
        let Some(handle) = self.accept(outcome) else {
            return;
        };
        self.reach.served_after_sync += u64::from(self.queue.has_synced.get());
        self.tags += 1;
        let (tag, binding) = (self.tags, handle.binding());
        self.manager
            .get(binding.clone())
            .fill(&self.queue.device, stream, tag);
        let place = self.manager.locate(&binding).unwrap();
        assert_eq!(place.size(), handle.size());
        self.blocks.push(Block {
            tag,
            stream,
            align,
            is_dedicated,
            handles: vec![handle],
            leases: Vec::new(),
            binding,
            place,
        });
    }

    fn accept<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        match outcome {
            Ok(value) => return Some(value),
            Err(Error::OutOfMemory(_)) => self.reach.refusals += 1,
            // The paged pool aligns addresses, of which it has only so many.
            Err(Error::BadAlignment { align, .. }) if align > 1 << 30 => {}
            Err(Error::Device(_)) if self.may_fail => self.reach.driver_errors += 1,
            Err(error) => panic!("{error}"),
        }
        None
    }

    fn dealloc(&mut self, at: usize) {
        self.read(at, self.blocks[at].stream);
        let block = &self.blocks[at];
        let outcome = self.manager.dealloc(block.binding.clone());
        match (block.is_dedicated, block.leases.is_empty()) {
            (false, _) => assert_eq!(outcome, Err(Error::Pooled)),
            (true, false) => assert_eq!(outcome, Err(Error::Leased)),
            (true, true) => {
                assert_eq!(outcome, Ok(()));
                assert_eq!(
                    self.manager.locate(&block.binding),
                    Err(Error::StaleBinding)
                );
                self.blocks.swap_remove(at);
            }
        }
    }

    fn compact(&mut self, budget: u64) {
        let before = self.manager.stats().moved_bytes;
        let outcome = P::compact(&mut self.manager, budget, || self.queue.sync());
        let moved = self.manager.stats().moved_bytes - before;
        assert!(moved <= budget);
        if let Some(compaction) = outcome.and_then(|outcome| self.accept(outcome)) {
            assert_eq!(compaction.moved_bytes, moved);
            assert_eq!(compaction.moved_blocks == 0, moved == 0);
            self.reach.compactions += u64::from(moved > 0);
        }
    }

    fn read(&mut self, at: usize, stream: Stream) {
        let Block { binding, tag, .. } = &self.blocks[at];
        self.manager
            .get(binding.clone())
            .check(&self.queue.device, stream, *tag);
    }

    fn check(&mut self, op: Op) {
        self.manager.check_invariants();
        let is_asked = matches!(op, Op::Compact(_));
        let may_move = self.queue.has_synced.get() && (is_asked || self.promises.moves_unasked);
        for at in (0..self.blocks.len()).rev() {
            let block = &mut self.blocks[at];
            let place = self.manager.locate(&block.binding).unwrap();
            let has_moved = place != std::mem::replace(&mut block.place, place.clone());
            assert!(!has_moved || may_move && block.leases.is_empty() && !block.is_dedicated);
            if let Some(origin) = self.promises.origin {
                assert_eq!((place.offset() - origin) % block.align, 0);
            }
            assert!(
                block
                    .handles
                    .iter()
                    .all(|handle| handle.can_mut() == (block.handles.len() == 1))
            );
            let is_queued = self
                .queue
                .bindings
                .borrow()
                .iter()
                .any(|(tag, _)| *tag == block.tag);
            let is_freed = block.handles.is_empty() && block.leases.is_empty() && !is_queued;
            self.reach.moves_for_requests += u64::from(has_moved && !is_asked);
            if has_moved || is_freed {
                self.read(at, self.blocks[at].stream);
            }
            if is_freed {
                self.blocks.swap_remove(at);
            }
        }

        let places = self.blocks.iter().map(|block| &block.place);
        let mut places: Vec<_> = places.filter(|place| place.size() > 0).collect();
        places.sort_by_key(|place| (place.id, place.offset()));
        for pair in places.windows(2) {
            assert!(!pair[0].overlaps(pair[1]));
            assert!(self.promises.shares_buffers || pair[0].id != pair[1].id);
        }

        let stats = self.manager.stats();
        assert_eq!(
            stats.live_bytes,
            places.iter().map(|place| place.size()).sum()
        );
        assert_eq!(stats.live_blocks, self.blocks.len() as u64);
        assert_eq!(stats.held_bytes, self.manager.storage().held_bytes());
        assert!(stats.peak_held_bytes <= self.promises.limit);
        self.reach.quarantines += u64::from(stats.quarantined_bytes > 0);
    }
}
