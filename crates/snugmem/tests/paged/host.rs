//! Real bytes survive page moves, with blocks freed on other threads.

use std::sync::Mutex;
use std::thread;

use snugmem::host::HostDevice;
use snugmem::{Block, Config, Paged, PagedPool, Stream};

use crate::{KIB, MIB, PAGE, on, pool_on};

const THREADS: u64 = 4;
const STEPS: u64 = 300;
const SHELF: usize = 12;
/// Blocks start at multiples of this, so two that share memory share a stamp.
const STRIDE: usize = 512;

/// A block, and what was written all over it.
struct Stamped {
    block: Block<Paged<HostDevice>>,
    stamp: u64,
}

impl Stamped {
    fn new(mut block: Block<Paged<HostDevice>>, stamp: u64) -> Self {
        for piece in block.bytes_mut().chunks_exact_mut(STRIDE) {
            piece[..8].copy_from_slice(&stamp.to_le_bytes());
        }
        Self { block, stamp }
    }

    fn check(self) {
        let mut pieces = self.block.bytes().chunks_exact(STRIDE);
        assert!(pieces.all(|piece| piece[..8] == self.stamp.to_le_bytes()));
    }
}

#[test]
fn threads_find_their_bytes_intact() {
    let device = HostDevice::new().unwrap();
    let pool = pool_on(device.clone());
    let shelf: [Mutex<Option<Stamped>>; SHELF] = Default::default();
    let work = |thread: u64| {
        for stamp in thread * STEPS..(thread + 1) * STEPS {
            let random = stamp.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            let bytes = random % [256 * KIB, MIB, 7 * MIB][stamp as usize % 3];
            let block = pool.allocate(on(Stream::new(thread), bytes)).unwrap();
            let new = Stamped::new(block, stamp);
            let old = shelf[(random >> 8) as usize % SHELF]
                .lock()
                .unwrap()
                .replace(new);
            old.into_iter().for_each(Stamped::check);
            if stamp % 100 == 0 {
                pool.trim().unwrap();
            }
        }
    };
    thread::scope(|scope| {
        for thread in 0..THREADS {
            scope.spawn(move || work(thread));
        }
    });
    let left = shelf
        .into_iter()
        .filter_map(|place| place.into_inner().unwrap());
    left.for_each(Stamped::check);

    let stats = pool.stats();
    assert!(stats.maps > stats.device_allocations, "no page moved");
    assert_eq!(stats.live_bytes, 0);
    assert_eq!(stats.held_bytes, device.usage().held_bytes);
    drop(pool);
    assert_eq!(device.usage().held_bytes, 0);
}

#[test]
fn real_bytes_survive_a_spill_an_unspill_and_a_sleep() {
    let device = HostDevice::new().unwrap();
    let config = Config::new()
        .page_size(PAGE)
        .limit(4 * PAGE)
        .spill(4 * PAGE);
    let pool = PagedPool::with_config(device.clone(), config).unwrap();
    let spike = pool.allocate(3 * PAGE).unwrap();
    let mut block = pool.allocate(4 * PAGE - 5).unwrap();
    let expected = Vec::from_iter((0..block.size()).map(|at| (at % 251) as u8));
    block.bytes_mut().copy_from_slice(&expected);
    assert_eq!(pool.stats().spilled_bytes, 3 * PAGE);

    drop(spike);
    // SAFETY: there is no reference into the block.
    assert_eq!(unsafe { pool.unspill() }, Ok(3 * PAGE));
    assert!(block.bytes() == expected);

    // SAFETY: there is none now either, nor until the wake.
    unsafe { pool.sleep(&[]) }.unwrap();
    assert_eq!(device.usage().held_bytes, 0);
    pool.wake().unwrap();
    assert!(block.bytes() == expected);
    drop((block, pool));
    assert_eq!(
        (device.usage().held_bytes, device.usage().host_bytes),
        (0, 0)
    );
}
