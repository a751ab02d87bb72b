//! Pages in host memory, behind blocks that kernels use.

use snugmem::{ComputeStorage, Config, DeviceSpan, PagedPool, Request, VirtualMemory};

use crate::gpu::{Gpu, MIB};

#[test]
fn kernels_see_the_same_bytes_through_a_spill_an_unspill_and_a_sleep() {
    let Some(gpu) = Gpu::open() else { return };
    let (device, lane) = (gpu.device.clone(), gpu.lane());
    let config = Config::new()
        .page_size(8 * MIB)
        .limit(512 * MIB)
        .spill(256 * MIB);
    let pool = PagedPool::with_config(device.clone(), config).unwrap();
    let allocate = |bytes| {
        pool.allocate(Request::new(bytes).stream(lane.stream))
            .unwrap()
    };
    let spike = allocate(400 * MIB);
    let blocks = [300 * MIB + 5, 1000].map(allocate);
    let spans = blocks
        .each_ref()
        .map(|it| DeviceSpan::new(it.address(), it.size()));
    let check = || {
        (1..)
            .zip(&spans)
            .for_each(|(tag, span)| lane.check(span, tag))
    };
    (1..)
        .zip(&spans)
        .for_each(|(tag, span)| lane.fill(span, tag));
    check();
    assert_eq!(pool.stats().spilled_bytes, 192 * MIB);

    drop(spike);
    // SAFETY: this thread alone queues work.
    assert_eq!(unsafe { pool.unspill() }, Ok(192 * MIB));
    check();
    for _ in 0..2 {
        let (free, held) = (device.available_memory().unwrap(), pool.stats().held_bytes);
        // SAFETY: no work is queued until the wake.
        unsafe { pool.sleep(&[]) }.unwrap();
        assert!(device.available_memory().unwrap() - free >= held / 100 * 98);
        // Whatever the driver gives back at the wake has other bytes in it.
        let other = PagedPool::new(device.clone()).unwrap();
        let scribbled = other
            .allocate(Request::new(held).stream(lane.stream))
            .unwrap();
        lane.fill(&DeviceSpan::new(scribbled.address(), held), 9);
        drop((scribbled, other));
        pool.wake().unwrap();
        check();
    }
    assert_eq!(gpu.verdict(), None);
    drop((blocks, pool));
    assert_eq!(
        (device.usage().held_bytes, device.usage().host_bytes),
        (0, 0)
    );
}

#[test]
fn the_headroom_stays_free() {
    let Some(gpu) = Gpu::open() else { return };
    let headroom = gpu.device.available_memory().unwrap() - 512 * MIB;
    let pool =
        PagedPool::with_config(gpu.device.clone(), Config::new().headroom(headroom)).unwrap();
    let blocks = Vec::from_iter(std::iter::from_fn(|| pool.allocate(30 * MIB).ok()));
    assert!((15..=17).contains(&blocks.len()), "{}", blocks.len());
    // Page tables are made after the pool has asked.
    assert!(gpu.device.available_memory().unwrap() + 4 * MIB >= headroom);
}

#[test]
fn host_pages_are_offered_only_where_they_can_be_made() {
    let Some(gpu) = Gpu::open() else { return };
    let mut device = gpu.device.clone();
    let made = device.create_host_page(device.granularity());
    assert_eq!(device.available_host_memory().is_some(), made.is_ok());
}
