//! Where a block goes when its best fit is not backed.

use snugmem::Config;

use crate::{A, MIB, PAGE, SimBlock, SimPool, end_load, filled, on, pool_of, pool_with, walled};

/// Allocates on `A`, and counts the pages that were made, mapped and unmapped for the block.
fn placed(pool: &SimPool, bytes: u64) -> (SimBlock, [u64; 3]) {
    let before = pool.stats();
    let block = pool.allocate(on(A, bytes)).unwrap();
    let after = pool.stats();
    let made = after.device_allocations - before.device_allocations;
    let calls = [made, after.maps - before.maps, after.unmaps - before.unmaps];
    (block, calls)
}

#[test]
fn a_block_takes_the_low_end_of_a_hole_though_the_high_end_has_pages() {
    for (pages, calls) in [(2, [0, 2, 0]), (3, [1, 3, 0])] {
        let (_, pool) = pool_of(64);
        let [low, high, _wall] = [4, 2, 1].map(|pages| pool.allocate(pages * PAGE).unwrap());
        let base = low.address();
        drop(low);
        pool.trim().unwrap();
        drop(high);
        let (block, found) = placed(&pool, pages * PAGE);
        assert_eq!((block.address(), found), (base, calls));
    }
}

#[test]
fn the_eight_best_holes_are_compared() {
    // One of nine holes still has two pages.
    for (backed, chosen) in [(0, 0), (1, 1), (7, 7), (8, 0)] {
        for pages in [2, 3] {
            let (_, pool) = pool_of(64);
            let mut rows = Vec::from_iter(
                (0..9).map(|_| [2, 1, 1].map(|pages| pool.allocate(pages * PAGE).ok())),
            );
            let address = rows[chosen][0].as_ref().unwrap().address();
            let last = rows[backed][0].take();
            rows.iter_mut().for_each(|row| row[..2].fill_with(|| None));
            pool.trim().unwrap();
            drop(last);
            let (block, [made, maps, _]) = placed(&pool, pages * PAGE);
            let in_place = if backed == chosen { 2 } else { 0 };
            assert_eq!(block.address(), address);
            assert_eq!((made, maps), (pages - 2, pages - in_place));
        }
    }
}

#[test]
fn a_bare_hole_is_cheaper_than_one_that_must_be_unmapped() {
    let (_, pool) = pool_of(64);
    let (mut holes, _walls) = walled(&pool, &[1, 1]);
    let bare = holes.pop().unwrap().address();
    pool.trim().unwrap();
    drop(holes);
    let _borrower = pool.arena().allocate(PAGE).unwrap();
    let (block, calls) = placed(&pool, PAGE);
    assert_eq!((block.address(), calls), (bare, [1, 1, 0]));
}

#[test]
fn what_a_new_page_would_unmap_beyond_the_block_counts_too() {
    // Two holes of 16 MiB. The middle of the first has the mappings of pages that were lent.
    let (_, pool) = pool_with(Config::new());
    let [low, middle, high, _wall, second, _top] =
        [4, 8, 4, 4, 16, 256].map(|mib| pool.allocate(mib * MIB).unwrap());
    let address = second.address();
    drop((low, high, second));
    pool.trim().unwrap();
    drop(middle);
    let _borrower = pool.arena().allocate(8 * MIB).unwrap();
    let (block, calls) = placed(&pool, 4 * MIB);
    assert_eq!((block.address(), calls), (address, [1, 1, 0]));
}

#[test]
fn sixteen_holes_are_tried_while_unfinished_work_rules_them_out() {
    for (ruled_out, is_at_top) in [(4, false), (15, false), (16, true)] {
        let (device, pool) = pool_of(128);
        device.hold(A);
        let (bare, _walls) = walled(&pool, &[2, 3]);
        let pair = |tag| [tag, 0].map(|tag| filled(&device, &pool, A, PAGE, tag));
        let (busy, _more_walls): (Vec<_>, Vec<_>) =
            (0..ruled_out).map(|tag| pair(tag).into()).unzip();
        let address = bare[0].address();
        drop(bare);
        pool.trim().unwrap();
        drop(busy);
        let borrower = filled(&device, &pool, A, ruled_out * PAGE, 99);
        let address = if is_at_top {
            borrower.address() + borrower.size()
        } else {
            address
        };
        let (block, calls) = placed(&pool, PAGE);
        assert_eq!((block.address(), calls), (address, [1, 1, 0]));
    }
}

#[test]
fn with_unfinished_work_at_both_ends_of_a_hole_a_block_goes_between() {
    let (device, pool) = pool_of(64);
    device.hold(A);
    let low = filled(&device, &pool, A, PAGE, 1);
    let middle = pool.allocate(3 * PAGE).unwrap();
    let [high, _wall] = [2, 3].map(|tag| filled(&device, &pool, A, PAGE, tag));
    let address = middle.address();
    drop(middle);
    pool.trim().unwrap();
    drop((low, high));
    let _borrower = pool.arena().allocate(on(A, 2 * PAGE)).unwrap();
    let (block, calls) = placed(&pool, 2 * PAGE);
    assert_eq!((block.address(), calls), (address, [2, 2, 0]));
}

#[test]
fn pages_are_smaller_while_work_is_unfinished() {
    // 8 GiB is 256 pages of 32 MiB, which is enough only for a job that is not busy.
    for (is_busy, page) in [(false, 32 * MIB), (true, 16 * MIB)] {
        let (device, pool) = pool_with(Config::new());
        end_load(&pool);
        let _job = pool.allocate(8 << 30).unwrap();
        if is_busy {
            device.hold(A);
        }
        drop(filled(&device, &pool, A, 1, 1));
        let before = pool.stats().held_bytes;
        let _block = pool.allocate(MIB).unwrap();
        assert_eq!(pool.stats().held_bytes - before, page);
    }
}
