//! Drops on other threads against the manager's calls, under `loom`.
//!
//! Beside the assertions, `loom` fails a run that leaks a record, or that reuses a record or a
//! block's memory without being ordered after its last user.

use std::vec::Vec;

use loom::cell::Cell;
use loom::thread::{self, JoinHandle};

use crate::{
    BytesStorage, ChunkedManager, Config, Error, Handle, MemoryHandle, MemoryManagement,
    StorageHandle,
};

type Manager = ChunkedManager<BytesStorage>;

/// Under this limit a shared chunk has four blocks of [`BLOCK`] bytes.
const LIMIT: u64 = 1 << 20;
const BLOCK: u64 = 16 << 10;

/// Stands for a block's memory, whose own accesses `loom` cannot see.
type Memory = std::rc::Rc<Cell<()>>;

/// Explores `case`. It says who won its race, and each side must win in some run.
fn race(case: fn() -> bool) {
    let winners = std::sync::Arc::new(std::sync::Mutex::new([false; 2]));
    let seen = winners.clone();
    explore(move || {
        let winner = usize::from(case());
        seen.lock().unwrap()[winner] = true;
    });
    assert_eq!(*winners.lock().unwrap(), [true; 2], "there was no race");
}

/// Runs `case` in every order with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn explore(case: impl Fn() + Clone + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        // The pool needs a larger stack than the first thread of a model has.
        let thread = thread::Builder::new().stack_size(1 << 16);
        thread.spawn(case.clone()).unwrap().join().unwrap();
    });
}

fn manager() -> Manager {
    Manager::with_config(BytesStorage::new(), Config::new().limit(LIMIT)).unwrap()
}

fn no_sync() {
    panic!("sync was not needed");
}

fn place(manager: &Manager, handle: &Handle) -> StorageHandle {
    manager.locate(&handle.binding()).unwrap()
}

/// Starts a thread that reads `memory`, and then drops `owner`.
fn use_and_drop(memory: &Memory, owner: impl Send + 'static) -> JoinHandle<()> {
    let memory = Memory::clone(memory);
    thread::spawn(move || {
        memory.get();
        drop(owner);
    })
}

fn join(threads: impl IntoIterator<Item = JoinHandle<()>>) {
    threads.into_iter().for_each(|it| it.join().unwrap());
}

/// Two chunks with one block in each, filled with its index.
fn sparse(manager: &mut Manager) -> [Handle; 2] {
    let blocks = Vec::from_iter((0..5).map(|_| manager.reserve(BLOCK, no_sync).unwrap()));
    let kept = [0, 4].map(|at| blocks[at].clone());
    for (index, handle) in kept.iter().enumerate() {
        manager.get(handle.binding()).write()[0] = index as u8 + 1;
    }
    assert_ne!(place(manager, &kept[0]).id, place(manager, &kept[1]).id);
    drop(blocks);
    assert_eq!(manager.stats().live_blocks, 2);
    kept
}

#[track_caller]
fn assert_intact(manager: &mut Manager, handle: &Handle, index: u8) {
    assert_eq!(manager.get(handle.binding()).read()[0], index + 1);
}

/// Asserts that every block was freed once, and that none still counts as abandoned.
#[track_caller]
fn assert_empty(mut manager: Manager) {
    assert_eq!(manager.stats().live_blocks, 0);
    assert!(!manager.handles.has_abandoned_blocks());
    manager.trim().unwrap();
    assert_eq!(manager.stats().held_bytes, 0);
}

#[test]
fn a_block_is_reused_only_after_all_its_owners() {
    race(|| {
        let (mut manager, memory) = (manager(), Memory::default());
        let handle = manager.reserve(BLOCK, no_sync).unwrap();
        let (old, binding) = (place(&manager, &handle), handle.binding());
        let threads = [
            use_and_drop(&memory, handle),
            use_and_drop(&memory, binding),
        ];
        let new = manager.reserve(BLOCK, no_sync).unwrap();
        let is_reused = place(&manager, &new) == old;
        if is_reused {
            memory.set(());
        }
        join(threads);
        assert_eq!(manager.stats().live_blocks, 1);
        drop(new);
        assert_empty(manager);
        is_reused
    });
}

#[test]
fn no_drop_is_lost_while_records_go_round() {
    race(|| {
        let mut manager = manager();
        let handles = [(); 2].map(|()| manager.reserve(BLOCK, no_sync).unwrap());
        let threads = handles.map(|handle| thread::spawn(|| drop(handle)));
        drop(manager.reserve(BLOCK, no_sync).unwrap());
        let has_heard_all = manager.stats().live_blocks == 0;
        join(threads);
        assert_empty(manager);
        has_heard_all
    });
}

#[test]
fn a_handle_may_work_in_place_only_after_its_clones() {
    race(|| {
        let (mut manager, memory) = (manager(), Memory::default());
        let handle = manager.reserve(BLOCK, no_sync).unwrap();
        let thread = use_and_drop(&memory, handle.clone());
        let can_mut = handle.can_mut();
        if can_mut {
            memory.set(());
        }
        drop(handle);
        join([thread]);
        assert_empty(manager);
        can_mut
    });
}

#[test]
fn a_request_gets_the_memory_that_its_sync_would_free() {
    race(|| {
        let mut manager = manager();
        let queued = manager.reserve(LIMIT, no_sync).unwrap().binding();
        let mut kernel = Some(thread::spawn(|| drop(queued)));
        manager.reserve(LIMIT, || join(kernel.take())).unwrap();
        let has_synced = kernel.is_none();
        join(kernel);
        assert_empty(manager);
        has_synced
    });
}

#[test]
fn a_block_may_be_dropped_while_it_moves() {
    for dropped in 0..2 {
        explore(move || {
            let mut manager = manager();
            let mut blocks = Vec::from(sparse(&mut manager));
            let handle = blocks.remove(dropped);
            let thread = thread::spawn(|| drop(handle));
            let compaction = manager.compact(u64::MAX, || {}).unwrap();
            assert!(compaction.released_bytes > 0 || manager.stats().live_blocks == 1);
            join([thread]);
            assert_intact(&mut manager, &blocks[0], 1 - dropped as u8);
            assert_eq!(manager.stats().live_blocks, 1);
            drop(blocks);
            assert_empty(manager);
        });
    }
}

#[test]
fn a_block_moves_only_after_its_lease() {
    race(|| {
        let (mut manager, memory) = (manager(), Memory::default());
        let blocks = sparse(&mut manager);
        let [stays, ends] = (blocks.each_ref()).map(|it| manager.get_pinned(&it.binding()));
        let before = blocks.each_ref().map(|it| place(&manager, it));
        let thread = use_and_drop(&memory, ends);
        manager.compact(u64::MAX, || {}).unwrap();
        let has_moved = place(&manager, &blocks[1]) != before[1];
        if has_moved {
            memory.set(());
        }
        join([thread]);
        assert_eq!(place(&manager, &blocks[0]), before[0]);
        assert_intact(&mut manager, &blocks[1], 1);
        drop((blocks, stays));
        assert_empty(manager);
        has_moved
    });
}

#[test]
fn a_request_may_move_blocks_while_they_are_dropped() {
    race(|| {
        let mut manager = manager();
        let [kept, dropped] = sparse(&mut manager);
        let thread = thread::spawn(|| drop(dropped));
        let large = manager.reserve(LIMIT - 6 * BLOCK, || {}).unwrap();
        manager.get(large.binding()).write()[0] = 0;
        join([thread]);
        assert_intact(&mut manager, &kept, 0);
        let has_moved = manager.stats().moved_bytes > 0;
        drop((kept, large));
        assert_empty(manager);
        has_moved
    });
}

#[test]
fn a_lease_ends_before_its_block_is_freed() {
    race(|| {
        let mut manager = manager();
        let handle = manager.reserve(BLOCK, no_sync).unwrap();
        let lease = manager.get_pinned(&handle.binding()).unwrap();
        let thread = thread::spawn(|| drop(lease));
        drop(handle);
        // This block may take the other's id, and must not be the one to lose a pin.
        let new = manager.reserve(BLOCK, no_sync).unwrap();
        let was_freed = manager.stats().live_blocks == 1;
        join([thread]);
        drop(new);
        assert_empty(manager);
        was_freed
    });
}

#[test]
fn a_stale_handle_frees_nothing() {
    race(|| {
        let mut manager = manager();
        let handle = manager.alloc(BLOCK, no_sync).unwrap();
        let binding = handle.binding();
        let lease = manager.get_pinned(&binding).unwrap();
        let thread = thread::spawn(|| drop((lease, handle)));
        let outcome = manager.dealloc(binding);
        assert!(matches!(outcome, Ok(()) | Err(Error::Leased)));
        let new = manager.reserve(BLOCK, no_sync).unwrap();
        join([thread]);
        assert_eq!(manager.stats().live_blocks, 1);
        drop(new);
        assert_empty(manager);
        outcome.is_ok()
    });
}

#[test]
fn handles_may_be_dropped_while_their_manager_is() {
    explore(|| {
        let mut manager = manager();
        let [first, second] = [(); 2].map(|()| manager.reserve(BLOCK, no_sync).unwrap());
        let binding = first.binding();
        let threads = [
            thread::spawn(|| drop(first)),
            thread::spawn(|| drop((binding, second))),
        ];
        drop(manager);
        join(threads);
    });
}
