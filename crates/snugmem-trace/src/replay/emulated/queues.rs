//! The work that busy streams have put off, and the fences in it.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use snugmem::{Fence, IoError, Progress, Stream};

use super::{Fault, Memory, Resource};

/// Something to do to a block, with the block's tag.
pub(super) enum Work<M: Memory> {
    Fill(Resource<M>, u64),
    Check(Resource<M>, u64),
}

/// Numbers the fences of all streams in order. Work has the ticket of the next fence to come.
type Ticket = u64;

/// A busy stream.
struct Queue<M: Memory> {
    work: VecDeque<(Ticket, Work<M>)>,
    /// Every fence of this stream up to here has passed.
    passed: Ticket,
}

pub(super) struct Queues<M: Memory> {
    pub(super) memory: M,
    busy: BTreeMap<Stream, Queue<M>>,
    last_ticket: Ticket,
    /// The tags of the blocks whose fill is still queued. They have no contents to check yet.
    unfilled: HashSet<u64>,
    /// The first failure that has not been reported. A wait by the pool cannot report one.
    fault: Option<Fault>,
}

impl<M: Memory> Queues<M> {
    pub(super) fn hold(&mut self, stream: Stream) {
        self.busy.entry(stream).or_insert(Queue {
            work: VecDeque::new(),
            passed: self.last_ticket,
        });
    }

    pub(super) fn submit(&mut self, stream: Stream, work: Work<M>) -> Result<(), Fault> {
        if let Some(queue) = self.busy.get_mut(&stream) {
            if let Work::Fill(_, tag) = work {
                self.unfilled.insert(tag);
            }
            queue.work.push_back((self.last_ticket + 1, work));
        } else {
            self.run(work);
        }
        self.take_fault()
    }

    pub(super) fn finish(&mut self, stream: Stream) -> Result<(), Fault> {
        self.run_until(stream, self.last_ticket + 1);
        self.busy.remove(&stream);
        self.take_fault()
    }

    pub(super) fn finish_all(&mut self) -> Result<(), Fault> {
        self.run_all();
        self.busy.clear();
        self.take_fault()
    }

    /// Runs all the queued work. The streams stay busy.
    pub(super) fn run_all(&mut self) {
        self.last_ticket += 1;
        for stream in Vec::from_iter(self.busy.keys().copied()) {
            self.run_until(stream, self.last_ticket);
        }
        if let Err(fault) = self.memory.finish() {
            self.fault.get_or_insert(fault);
        }
    }

    fn run_until(&mut self, stream: Stream, ticket: Ticket) {
        while let Some(queue) = self.busy.get_mut(&stream) {
            queue.passed = queue.passed.max(ticket);
            match queue.work.pop_front_if(|(queued, _)| *queued <= ticket) {
                Some((_, work)) => self.run(work),
                None => break,
            }
        }
    }

    fn run(&mut self, work: Work<M>) {
        let outcome = match work {
            Work::Fill(block, tag) => {
                self.unfilled.remove(&tag);
                self.memory.fill(&block, tag)
            }
            Work::Check(_, tag) if self.unfilled.contains(&tag) => Ok(()),
            Work::Check(block, tag) => self.memory.check(&block, tag),
        };
        if let Err(fault) = outcome {
            self.fault.get_or_insert(fault);
        }
    }

    fn take_fault(&mut self) -> Result<(), Fault> {
        self.fault.take().map_or(Ok(()), Err)
    }
}

/// The queues, as the rig, the pool's storage and every fence share them.
pub(super) struct SharedQueues<M: Memory>(Arc<Mutex<Queues<M>>>);

impl<M: Memory> SharedQueues<M> {
    pub(super) fn new(memory: M) -> Self {
        Self(Arc::new(Mutex::new(Queues {
            memory,
            busy: BTreeMap::new(),
            last_ticket: 0,
            unfilled: HashSet::new(),
            fault: None,
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Queues<M>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn record(&self, stream: Stream) -> Progress {
        let mut queues = self.lock();
        if !queues.busy.contains_key(&stream) {
            return Progress::Idle;
        }
        queues.last_ticket += 1;
        Progress::Busy(Arc::new(QueueFence {
            queues: self.clone(),
            stream,
            ticket: queues.last_ticket,
        }))
    }
}

impl<M: Memory> Clone for SharedQueues<M> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

struct QueueFence<M: Memory> {
    queues: SharedQueues<M>,
    stream: Stream,
    ticket: Ticket,
}

impl<M: Memory> Fence for QueueFence<M> {
    fn has_passed(&self) -> Result<bool, IoError> {
        let queues = self.queues.lock();
        let queue = queues.busy.get(&self.stream);
        Ok(queue.is_none_or(|queue| queue.passed >= self.ticket))
    }

    fn wait(&self) -> Result<(), IoError> {
        self.queues.lock().run_until(self.stream, self.ticket);
        Ok(())
    }
}

impl<M: Memory> fmt::Debug for QueueFence<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fence {} on {:?}", self.ticket, self.stream)
    }
}
