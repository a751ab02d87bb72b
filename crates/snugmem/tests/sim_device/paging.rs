//! Ranges, pages and mappings.

use snugmem::ComputeStorage;

use super::*;

#[test]
fn a_map_over_any_part_of_a_mapping_is_refused() {
    let (mut device, mut range, page) = mapped_page();
    let double = device.create_page(2 * PAGE).unwrap();
    device.map(&mut range, 2 * PAGE, &double).unwrap();
    let base = range.address();
    for (offset, page, blocker) in [(0, &page, 0), (PAGE, &double, 2), (3 * PAGE, &page, 2)] {
        let address = base + blocker * PAGE;
        let rule = Violation::AlreadyMapped { address };
        assert_refused(device.map(&mut range, offset, page), &device, rule);
    }
    device.map(&mut range, PAGE, &page).unwrap();
    assert_eq!(device.mappings(), 3);
}

#[test]
fn bad_sizes_and_offsets_are_refused() {
    let (mut device, mut range, page) = mapped_page();
    let misaligned = |value| Violation::Misaligned { value, unit: PAGE };
    for size in [0, 4096] {
        assert_refused(device.create_page(size), &device, misaligned(size));
        assert_refused(device.reserve_range(size), &device, misaligned(size));
    }
    assert_refused(device.map(&mut range, 1, &page), &device, misaligned(1));
    for offset in [4 * PAGE, u64::MAX - PAGE + 1] {
        let outcome = device.map(&mut range, offset, &page);
        assert_refused(outcome, &device, Violation::OutOfBounds);
    }
    for (offset, size) in [(PAGE, PAGE), (0, 2 * PAGE)] {
        let address = range.address() + offset;
        let rule = Violation::NotMapped { address, size };
        assert_refused(device.unmap(&mut range, offset, size), &device, rule);
    }
}

#[test]
fn an_unmap_must_wait_for_the_work_at_its_own_address_only() {
    let (mut device, mut range, page) = mapped_page();
    device.map(&mut range, PAGE, &page).unwrap();
    device.hold(A);
    device.write(A, &span(&range, PAGE - 1, 1), 1).unwrap();
    device.unmap(&mut range, PAGE, PAGE).unwrap();
    let rule = Violation::InUse { stream: A };
    assert_refused(device.unmap(&mut range, 0, PAGE), &device, rule);
    fence(&mut device, A).wait().unwrap();
    device.unmap(&mut range, 0, PAGE).unwrap();
}

#[test]
fn a_page_is_released_only_when_unmapped_and_only_once() {
    let (mut device, mut range, mut page) = mapped_page();
    let outcome = device.release_page(&mut page);
    assert_refused(outcome, &device, Violation::StillMapped);
    device.unmap(&mut range, 0, PAGE).unwrap();
    device.release_page(&mut page).unwrap();
    assert_refused(device.release_page(&mut page), &device, Violation::Unknown);
    let outcome = device.map(&mut range, 0, &page);
    assert_refused(outcome, &device, Violation::Unknown);
    assert_eq!(device.usage().releases, 1);
}

#[test]
fn a_range_dropped_under_work_is_reported_and_its_page_stays_in_use() {
    let (mut device, range, mut page) = mapped_page();
    device.hold(A);
    device.write(A, &span(&range, 0, 1), 1).unwrap();
    assert_eq!((device.ranges(), device.mappings()), (1, 1));
    drop(range);
    assert_eq!((device.ranges(), device.mappings()), (0, 0));
    let rule = Violation::InUse { stream: A };
    assert_eq!(device.violations(), std::slice::from_ref(&rule));
    assert_refused(device.release_page(&mut page), &device, rule);
    device.finish(A);
    device.release_page(&mut page).unwrap();
}

#[test]
fn another_device_cannot_use_a_page_or_a_range() {
    let (_device, mut range, page) = mapped_page();
    let (mut other, mut its_range, _) = mapped_page();
    let outcome = other.map(&mut its_range, PAGE, &page);
    assert_refused(outcome, &other, Violation::Unknown);
    assert_refused(other.unmap(&mut range, 0, PAGE), &other, Violation::Unknown);
}

#[test]
fn addresses_are_reused_only_once_they_run_out() {
    let mut device = SimDevice::unlimited();
    let size = 1 << 63;
    let first = device.reserve_range(PAGE).unwrap().address();
    let huge = device.reserve_range(size).unwrap();
    assert!(huge.address() > first);
    let outcome = device.reserve_range(size);
    assert_eq!(outcome.unwrap_err(), IoError::OutOfMemory { size });
    drop(huge);
    assert_eq!(device.reserve_range(size).unwrap().address(), first);
}

#[test]
#[should_panic(expected = "past the end")]
fn a_handle_never_resolves_to_other_memory() {
    let (mut device, range, _page) = mapped_page();
    device.get(&part(range.id(), 4 * PAGE, 1));
}
