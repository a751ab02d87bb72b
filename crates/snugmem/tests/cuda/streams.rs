//! The paged pool with slow kernels on two streams.
//!
//! Each race runs twice. With real fences no byte may change. With fences that lie, the same
//! steps must corrupt a block: gates fix the order of the kernels, so that is no matter of luck.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use snugmem::{Block, Config, DeviceSpan, Paged, PagedPool, Request, VirtualMemory};

use crate::always_idle::AlwaysIdle;
use crate::gpu::{Gpu, Lane, MIB};
use crate::kernels::Gate;

const PAGE: u64 = 8 * MIB;
const SIZE: u64 = 8 * PAGE;

/// The tag of the block that was freed, and of the one that came after it.
const OLD: u64 = 1;
const NEW: u64 = 2;

#[derive(Clone, Copy)]
enum Race {
    /// A block is freed while its own stream has yet to write it.
    OwnStream,
    /// A block is freed while another stream has yet to read it.
    OtherStream,
    /// As `OwnStream`, but the next block lands elsewhere and wants the freed pages moved there.
    PageMove,
}

/// A pool and two streams.
struct Scene<D: VirtualMemory> {
    pool: PagedPool<D>,
    lanes: [Lane; 2],
}

impl<D: VirtualMemory + 'static> Scene<D> {
    fn new(gpu: &Gpu, device: D, config: Config) -> Self {
        Self {
            pool: PagedPool::with_config(device, config.page_size(PAGE)).unwrap(),
            lanes: [gpu.lane(), gpu.lane()],
        }
    }

    /// Allocates a block and queues its fill.
    fn filled(&self, lane: &Lane, size: u64, tag: u64) -> Block<Paged<D>> {
        let request = Request::new(size).stream(lane.stream);
        let block = self.pool.allocate(request).unwrap();
        lane.fill(&span(&block), tag);
        block
    }

    /// Frees a block while a stalled stream still has work for it, and makes a new one on the
    /// other stream. Gives the tag of the block that was corrupted, if any was.
    fn run(&self, gpu: &Gpu, race: Race) -> Option<u64> {
        let [slow, fast] = &self.lanes;
        let gate = slow.stall();
        let old = match race {
            Race::OwnStream | Race::PageMove => self.filled(slow, SIZE, OLD),
            Race::OtherStream => {
                let old = self.filled(fast, SIZE, OLD);
                fast.finish();
                slow.check(&span(&old), OLD);
                old.record_use(slow.stream).unwrap();
                old
            }
        };
        // This hems in the old block's addresses, so that a larger block cannot have them.
        let _neighbour = self.filled(fast, SIZE, 3);
        let old_address = old.address();
        drop(old);

        let is_move = matches!(race, Race::PageMove);
        let new = self.filled(fast, if is_move { 2 * SIZE } else { SIZE }, NEW);
        assert!(!is_move || new.address().abs_diff(old_address) >= SIZE);
        fast.finish();
        drop(gate);
        slow.finish();
        fast.check(&span(&new), NEW);
        gpu.verdict().map(|mismatch| mismatch.tag)
    }
}

fn span<D: VirtualMemory>(block: &Block<Paged<D>>) -> DeviceSpan {
    DeviceSpan::new(block.address(), block.size())
}

/// How many times a page was mapped somewhere other than where it started.
fn page_moves(gpu: &Gpu) -> u64 {
    let usage = gpu.device.usage();
    usage.maps - usage.allocations
}

fn only_fences_prevent(race: Race, victim: u64) {
    let Some(gpu) = Gpu::open() else { return };
    let scene = Scene::new(&gpu, gpu.device.clone(), Config::new());
    assert_eq!(scene.run(&gpu, race), None);
    drop((scene, gpu));

    let Some(gpu) = Gpu::open() else { return };
    let scene = Scene::new(&gpu, AlwaysIdle(gpu.device.clone()), Config::new());
    assert_eq!(scene.run(&gpu, race), Some(victim));
    assert_eq!(page_moves(&gpu) > 0, matches!(race, Race::PageMove));
}

#[test]
fn a_late_write_never_lands_in_the_next_block() {
    only_fences_prevent(Race::OwnStream, NEW);
}

#[test]
fn a_late_read_on_another_stream_never_sees_the_next_block() {
    only_fences_prevent(Race::OtherStream, OLD);
}

#[test]
fn a_page_never_moves_from_under_a_late_write() {
    only_fences_prevent(Race::PageMove, NEW);
}

#[test]
fn churn_at_the_limit_moves_pages_and_corrupts_nothing() {
    const LIMIT: u64 = 48 * PAGE;
    const MOST_BLOCKS: usize = 6;

    let Some(gpu) = Gpu::open() else { return };
    let scene = Scene::new(&gpu, gpu.device.clone(), Config::new().limit(LIMIT));
    // The pool will wait for stalled streams, so another thread ends the stalls.
    let (stalls, stalled) = mpsc::channel::<Gate>();
    let timer = thread::spawn(move || {
        for _gate in stalled {
            thread::sleep(Duration::from_millis(2));
        }
    });
    let mut state = 1_u64;
    let mut random = |below: u64| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 33) % below
    };

    let mut live = Vec::new();
    for tag in 1..=600 {
        let owner = random(2) as usize;
        let size = 1 + random(if tag % 4 == 0 { 4096 } else { 6 * PAGE });
        let lane = &scene.lanes[owner];
        let block = scene.filled(lane, size, tag);
        live.push((block, tag, owner, lane.cuda.record_event(None).unwrap()));
        if live.len() < MOST_BLOCKS {
            continue;
        }
        let (block, tag, owner, filled) = live.swap_remove(random(MOST_BLOCKS as u64) as usize);
        let reader = random(2) as usize;
        let lane = &scene.lanes[reader];
        stalls.send(lane.stall()).unwrap();
        if reader != owner {
            lane.cuda.wait(&filled).unwrap();
            block.record_use(lane.stream).unwrap();
        }
        lane.check(&span(&block), tag);
    }
    drop(stalls);
    timer.join().unwrap();

    assert_eq!(gpu.verdict(), None);
    assert!(page_moves(&gpu) > 0);
    assert!(scene.pool.stats().peak_pending_bytes > 0);
    assert!(gpu.device.usage().peak_held_bytes <= LIMIT);
    drop((live, scene));
    assert_eq!(gpu.device.usage().held_bytes, 0);
}
