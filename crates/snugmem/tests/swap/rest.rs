//! The pager does no work that leads nowhere. These tests take its steps themselves.

#[path = "../../src/swap/pauses.rs"]
mod pauses;

use std::sync::Arc;

use pauses::Pauses;
use snugmem::internal::Clock;

use super::*;

impl Job {
    fn without_threads(device: u64) -> Self {
        let device = SimDevice::new(device * PAGE);
        let config = Config::new().page_size(PAGE).swap(256 * PAGE);
        let config = config.clock(Arc::new(Pauses::default()));
        let pool = PagedPool::with_config(device.clone(), config).unwrap();
        Self { pool, device }
    }

    fn come_to_rest(&self) {
        let gate = self.pool.swap_gate().unwrap();
        assert!((0..10_000).any(|_| !gate.step().unwrap()), "it never rests");
    }
}

#[test]
fn it_rests_even_if_every_block_is_due_at_once() {
    let job = Job::without_threads(64);
    let blocks = Vec::from_iter((0..66).map(|_| job.filled(1)));
    for some in blocks.chunks(11).cycle().take(200) {
        job.read(some);
        job.come_to_rest();
    }
    drop(blocks);
    job.end();
}

#[test]
fn what_is_fetched_far_ahead_stays_until_it_is_used() {
    let job = Job::without_threads(64);
    let blocks = Vec::from_iter((0..48).map(|_| job.filled(1)));
    for step in 0..6 {
        if step == 3 {
            drop(job.filled(32));
        }
        for block in blocks.iter().flat_map(|it| [it; 8]) {
            job.read([block]);
            job.come_to_rest();
        }
    }
    let stats = job.pool.stats();
    assert!(stats.fetched_bytes <= stats.evicted_bytes, "{stats:#?}");
    drop(blocks);
    job.end();
}
