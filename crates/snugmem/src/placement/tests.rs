use alloc::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const fn mark(lane: u32, epoch: u64) -> Mark {
    Mark {
        lane: Lane(lane),
        epoch,
    }
}

fn one_hole(offset: u64, size: u64) -> (Placement, IntervalId) {
    let mut placement = Placement::new();
    let region = placement.add_region(offset, size);
    placement.release(region, Mark::OPEN);
    (placement, region)
}

fn allocate(placement: &mut Placement, lane: u32, size: u64, align: u64) -> Option<IntervalId> {
    let hole = placement.best_fit(Lane(lane), size, align)?;
    let offset = lowest_start(&placement[hole], size, align).unwrap();
    Some(placement.take(hole, offset, size))
}

fn intervals(placement: &Placement, region: IntervalId) -> Vec<Interval> {
    placement.region(region).map(|id| placement[id]).collect()
}

#[test]
fn a_repeated_size_gets_its_own_hole_among_sizes_of_one_bin() {
    let (mut placement, _) = one_hole(0, 1 << 40);
    let blocks: Vec<_> = (0..100)
        .map(|extra| {
            allocate(&mut placement, 1, 1, 1);
            allocate(&mut placement, 1, (1 << 30) + extra, 1).unwrap()
        })
        .collect();
    allocate(&mut placement, 1, 1, 1);
    let freed: Vec<_> = blocks.iter().map(|&id| placement[id]).collect();
    for block in blocks {
        placement.release(block, mark(1, 1));
    }
    for old in freed.iter().rev() {
        let again = allocate(&mut placement, 1, old.size, 1).unwrap();
        assert_eq!(placement[again].offset, old.offset);
    }
}

#[test]
fn the_ends_of_the_number_range_do_not_wrap() {
    let (mut placement, _) = one_hole(1, u64::MAX - 1);
    assert_eq!(allocate(&mut placement, 1, u64::MAX, 1), None);
    assert_eq!(allocate(&mut placement, 1, 1 << 63, 1 << 63), None);
    let block = allocate(&mut placement, 1, (1 << 63) - 1, 1 << 63).unwrap();
    assert_eq!(
        (placement[block].offset, placement[block].end()),
        (1 << 63, u64::MAX)
    );
}

#[test]
fn a_hole_serves_other_lanes_only_once_its_epoch_has_passed() {
    let (mut placement, _) = one_hole(0, 100);
    let block = allocate(&mut placement, 1, 100, 1).unwrap();
    placement.release(block, mark(1, 5));
    assert!(placement.best_fit(Lane(1), 100, 1).is_some());
    placement.open(None, |_| 4);
    assert_eq!(placement.best_fit(Lane(2), 1, 1), None);
    placement.open(None, |_| 5);
    assert!(placement.best_fit(Lane(2), 100, 1).is_some());
}

#[test]
fn equal_holes_in_address_order_make_a_shallow_tree() {
    fn depth(placement: &Placement, node: IntervalId) -> u32 {
        let Some(node) = node.get() else { return 0 };
        1 + depth(placement, placement[node].smaller).max(depth(placement, placement[node].larger))
    }
    let (mut placement, _) = one_hole(0, 1 << 40);
    let blocks: Vec<_> = (0..1 << 15)
        .map(|_| allocate(&mut placement, 1, 512, 1))
        .collect();
    let holes: Vec<_> = blocks
        .iter()
        .step_by(2)
        .map(|id| placement.release(id.unwrap(), mark(1, 1)))
        .collect();
    let deepest = holes
        .iter()
        .map(|&hole| depth(&placement, hole))
        .max()
        .unwrap();
    assert!(
        (14..=42).contains(&deepest),
        "2^14 holes lie {deepest} deep"
    );
}

#[derive(Clone, Debug)]
enum Step {
    Allocate { lane: u32, size: u64, align: u64 },
    Free(prop::sample::Index),
    Pass { lane: u32 },
}

fn step() -> impl Strategy<Value = Step> {
    let size = prop_oneof![1..40u64, 500..540u64, Just(64), 1..3000u64];
    let align = prop_oneof![4 => Just(1u64), 1 => (0..9).prop_map(|bits| 1u64 << bits)];
    prop_oneof![
        6 => (1..4u32, size, align).prop_map(|(lane, size, align)| Step::Allocate { lane, size, align }),
        5 => any::<prop::sample::Index>().prop_map(Step::Free),
        1 => (1..4u32).prop_map(|lane| Step::Pass { lane }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The model is a search through every hole, and a mark for every byte.
    #[test]
    fn agrees_with_a_search_through_every_hole(steps in prop::collection::vec(step(), 0..300)) {
        const SIZE: u64 = 20_000;
        let (mut placement, region) = one_hole(0, SIZE);
        let mut bytes = alloc::vec![Some(Mark::OPEN); SIZE as usize];
        let (mut passed, mut live) = ([0; 4], Vec::new());
        for step in steps {
            match step {
                Step::Allocate { lane, size, align } => {
                    let mut holes = intervals(&placement, region);
                    holes.retain(|hole| hole.is_free_for(Lane(lane)) && hole.size >= size);
                    holes.sort_by_key(Interval::rank);
                    let listed: Vec<_> = placement.fits(Lane(lane), size).map(|id| placement[id].rank()).collect();
                    prop_assert_eq!(listed, holes.iter().map(Interval::rank).collect::<Vec<_>>());
                    let largest = placement.largest(Lane(lane)).map(|id| placement[id].rank());
                    prop_assert_eq!(largest.filter(|rank| rank.0 >= size), holes.last().map(Interval::rank));

                    let expected = holes.first().and_then(|hole| lowest_start(hole, size, align)).or_else(|| {
                        lowest_start(holes.iter().find(|hole| hole.size >= size + align - 1)?, size, align)
                    });
                    let block = allocate(&mut placement, lane, size, align);
                    prop_assert_eq!(block.map(|id| placement[id].offset), expected);
                    if let Some(id) = block {
                        prop_assert_eq!((placement[id].size, placement[id].offset % align), (size, 0));
                        for byte in &mut bytes[placement[id].offset as usize..][..size as usize] {
                            let last = byte.take().expect("a byte given out twice");
                            prop_assert!(last.lane.0 == lane || last.epoch <= passed[last.lane.index()]);
                        }
                        live.push((id, lane));
                    }
                }
                Step::Free(which) if !live.is_empty() => {
                    let (id, lane) = live.swap_remove(which.index(live.len()));
                    let now = mark(lane, passed[lane as usize] + 1);
                    bytes[placement[id].offset as usize..placement[id].end() as usize].fill(Some(now));
                    placement.release(id, now);
                }
                Step::Free(_) => {}
                Step::Pass { lane } => {
                    passed[lane as usize] += 1;
                    placement.open(None, |lane| passed[lane.index()]);
                    prop_assert!(intervals(&placement, region).iter().all(|interval| interval.lane != Lane(lane)));
                }
            }
            placement.check_invariants([region].into_iter());
            let all = intervals(&placement, region);
            prop_assert_eq!(all.iter().map(|interval| interval.size).sum::<u64>(), SIZE);
            for pair in all.windows(2) {
                prop_assert_eq!(pair[0].end(), pair[1].offset);
                prop_assert!(pair[0].mark().is_none() || pair[0].lane != pair[1].lane);
            }
        }
        for (id, _) in live {
            placement.release(id, Mark::OPEN);
        }
        placement.open(None, |_| u64::MAX);
        prop_assert_eq!(intervals(&placement, region).len(), 1);
    }
}
