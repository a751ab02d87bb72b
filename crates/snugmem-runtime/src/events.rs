//! What the trace and the history are told.

use std::sync::Arc;

use rangemap::RangeSet;

use crate::gpu::State;
use crate::{Block, Gpu};

/// Hears of each GPU's events in order, under that GPU's lock. It must not call the runtime.
pub type Listener = Arc<dyn Fn(&Event) + Send + Sync>;

/// Who listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// The recorder of a trace.
    Trace,
    /// A framework's history. Only while there is one do changes to segments become events.
    History,
}

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum EventKind {
    /// A block was allocated.
    Allocate,
    /// A block was freed.
    Free,
    /// A block is used on another stream too, which stands in the place of its own.
    Use,
    /// Addresses got memory behind them.
    Map,
    /// Addresses lost their memory.
    Unmap,
}

/// One thing that happened on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The block, or else only the GPU and the addresses.
    pub block: Block,
}

#[derive(Clone, Default)]
pub(crate) struct Listeners([Option<Listener>; 2]);

impl Listeners {
    pub fn set(&mut self, audience: Audience, listener: Option<Listener>) {
        self.0[audience as usize] = listener;
    }

    #[inline]
    pub fn tell(&self, kind: EventKind, &block: &Block) {
        for listener in self.0.iter().flatten() {
            listener(&Event { kind, block });
        }
    }

    #[inline]
    fn has_history(&self) -> bool {
        self.0[Audience::History as usize].is_some()
    }
}

impl Gpu {
    pub(crate) fn listen(&self, listeners: &Listeners) {
        let State { pool, table } = &mut *self.lock();
        pool.follow_segments(listeners.has_history());
        table.listeners = listeners.clone();
    }

    /// Takes in whatever the last call did to the pool's pages.
    #[inline]
    pub(crate) fn follow_pages(&self, state: &mut State) {
        state.table.stats.set_held(state.pool.on_device());
        if state.table.listeners.has_history() {
            self.tell_changes(state);
        }
    }

    #[cold]
    fn tell_changes(&self, State { pool, table }: &mut State) {
        let mut runs = [RangeSet::new(), RangeSet::new()];
        for change in pool.take_changes() {
            let slot = change.address..change.address + change.bytes;
            let (same, opposite) = (
                usize::from(change.is_backed),
                usize::from(!change.is_backed),
            );
            // Addresses that lost one page and got another have not changed.
            let net = Vec::from_iter(runs[opposite].gaps(&slot));
            runs[opposite].remove(slot);
            runs[same].extend(net);
        }
        // A page that moved leaves its old addresses first, so the total never overshoots.
        for (kind, runs) in [EventKind::Unmap, EventKind::Map].into_iter().zip(runs) {
            for run in runs {
                let addresses = Block {
                    device: self.number,
                    address: run.start,
                    bytes: run.end - run.start,
                    ..Block::default()
                };
                table.listeners.tell(kind, &addresses);
            }
        }
    }
}
