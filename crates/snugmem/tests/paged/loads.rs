//! Models that are loaded and then partly freed, at the default settings.

use snugmem::Config;

use crate::seeded::Random;
use crate::{GIB, MIB, SimBlock, SimPool, assert_clean, out_of_memory, pool_with};

/// The tensors of 24 layers.
fn model(layer: &[u64]) -> impl Iterator<Item = u64> {
    layer.iter().copied().cycle().take(24 * layer.len())
}

fn load(pool: &SimPool, layer: &[u64]) -> Vec<SimBlock> {
    model(layer).map(|it| pool.allocate(it).unwrap()).collect()
}

/// Frees every other block, and returns how much the pool then cannot give back.
fn waste_after_offloading(pool: &SimPool, blocks: Vec<SimBlock>) -> u64 {
    let _kept = Vec::from_iter(blocks.into_iter().step_by(2));
    pool.trim().unwrap();
    pool.check_invariants();
    pool.stats().held_bytes - pool.stats().live_bytes
}

const LAYER: [u64; 5] = [32 * MIB, 8 * MIB, 86 * MIB, 86 * MIB, 22 * MIB];

#[test]
fn offloaded_tensors_give_all_their_memory_back() {
    let (_, pool) = pool_with(Config::new());
    let _large = pool.allocate(60 * GIB).unwrap();
    assert_eq!(waste_after_offloading(&pool, load(&pool, &LAYER)), 0);
}

#[test]
fn one_odd_size_does_not_shift_the_tensors_after_it() {
    let (_, pool) = pool_with(Config::new());
    let _odd = pool.allocate(101 * MIB).unwrap();
    assert_eq!(waste_after_offloading(&pool, load(&pool, &LAYER)), MIB);
}

#[test]
fn a_load_goes_on_while_each_tensor_is_converted_from_another() {
    let (_, pool) = pool_with(Config::new());
    let converted = model(&LAYER).map(|bytes| {
        let _source = pool.allocate(2 * bytes).unwrap();
        pool.allocate(bytes).unwrap()
    });
    // Those that fit in the room of a source share its pages.
    let waste = waste_after_offloading(&pool, converted.collect());
    assert!(
        waste <= model(&LAYER).sum::<u64>() / 20,
        "{} MiB",
        waste / MIB
    );
}

#[test]
fn a_load_goes_on_while_each_tensor_is_filled_from_a_temporary() {
    let (_, pool) = pool_with(Config::new());
    let filled = model(&[24 * MIB; 8]).map(|bytes| {
        let weight = pool.allocate(bytes).unwrap();
        drop(pool.allocate(8 * MIB).unwrap());
        weight
    });
    assert_eq!(waste_after_offloading(&pool, filled.collect()), 0);
}

#[test]
fn a_model_that_replaces_another_cuts_its_pages_again() {
    let (device, pool) = pool_with(Config::new());
    drop(load(&pool, &[64 * MIB; 4]));
    let before = pool.stats().held_bytes;
    let blocks = load(&pool, &[50 * MIB; 5]);
    assert!(pool.stats().peak_held_bytes <= before + before / 100);
    // The first 16 blocks come before the load is recognised.
    let waste = waste_after_offloading(&pool, blocks);
    assert!(waste <= 8 * 32 * MIB, "{} MiB", waste / MIB);
    drop(pool);
    assert_clean(&device);
}

#[test]
fn a_list_of_temporaries_is_a_load_only_the_first_time() {
    let (_, pool) = pool_with(Config::new());
    drop(pool.allocate(MIB).unwrap());
    drop(load(&pool, &LAYER));
    drop(pool.allocate(MIB).unwrap());
    let _shift = pool.allocate(3 * MIB).unwrap();
    (0..2).for_each(|_| drop(pool.allocate(MIB).unwrap()));
    let before = pool.stats().maps;
    drop(load(&pool, &LAYER));
    assert!(pool.stats().maps - before <= 1);
}

#[test]
fn a_job_whose_every_step_looks_like_a_load_stops_paying_for_that() {
    let (_, pool) = pool_with(Config::new());
    let step = |number: u64| drop(load(&pool, &[(100 - number) * MIB]));
    (0..20).for_each(step);
    let before = pool.stats().maps;
    (20..40).for_each(step);
    assert_eq!(pool.stats().maps, before);
}

#[test]
fn the_error_and_the_statistics_name_the_memory_that_survivors_keep() {
    let (_, pool) = pool_with(Config::new().page_size(32 * MIB).limit(GIB));
    let blocks = Vec::from_iter((0..64).map(|_| pool.allocate(16 * MIB).unwrap()));
    let _kept = Vec::from_iter(blocks.into_iter().step_by(2));
    assert!(pool.stats().peak_waste_bytes < 32 * MIB);

    let report = out_of_memory(pool.allocate(512 * MIB));
    assert_eq!(
        (report.stranded_bytes, pool.stats().peak_waste_bytes),
        (512 * MIB, 512 * MIB)
    );
    assert!(
        report
            .to_string()
            .contains("The cause is 512.00 MiB of free room that live blocks keep")
    );
    assert!(!out_of_memory(pool.allocate(513 * MIB)).is_stranding_the_cause);
}

/// Keeps 200 blocks live, and replaces one at random `count` times.
fn churn(pool: &SimPool, blocks: &mut Vec<SimBlock>, count: u64, size: impl Fn(u64) -> u64) {
    let mut random = Random(count);
    for _ in 0..count {
        if blocks.len() == 200 {
            blocks.swap_remove(random.below(200) as usize);
        }
        blocks.push(pool.allocate(size(random.below(1 << 28))).unwrap());
    }
}

#[test]
fn random_lifetimes_get_pages_of_their_own_until_sizes_repeat() {
    let ((_, pool), mut blocks) = (pool_with(Config::new()), Vec::new());
    churn(&pool, &mut blocks, 6000, |random| MIB + random);
    pool.trim().unwrap();
    let stats = pool.stats();
    assert!(
        stats.held_bytes <= stats.live_bytes * 102 / 100,
        "{stats:?}"
    );

    blocks.clear();
    (0..1000).for_each(|_| drop(pool.allocate(64 * MIB).unwrap()));
    // Under thrift each of these would cut that block's pages again.
    let before = pool.stats().maps;
    (1..64).for_each(|mib| drop(pool.allocate(mib * MIB).unwrap()));
    assert_eq!(pool.stats().maps, before);
    pool.check_invariants();
}
