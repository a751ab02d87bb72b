//! Streams, fences, and the work that reads and writes tags.

use super::*;

#[test]
fn a_skipped_map_is_caught() {
    let (device, range, _page) = mapped_page();
    let address = range.address() + PAGE;
    let rule = Violation::Unbacked { address };
    let outcome = device.write(A, &span(&range, 512, PAGE), 1);
    assert_eq!(outcome, Err(rule.clone()));
    assert_eq!(device.violations(), [rule]);

    let outcome = device.read(A, &DeviceSpan::new(address, u64::MAX), 1);
    assert_eq!(outcome, Err(Violation::Unbacked { address }));
    device.read(A, &DeviceSpan::new(0, 0), 1).unwrap();
}

#[test]
fn tags_belong_to_the_page_and_not_to_the_address() {
    let (mut device, mut range, page) = mapped_page();
    let second = device.create_page(PAGE).unwrap();
    device.map(&mut range, PAGE, &second).unwrap();
    device.map(&mut range, 2 * PAGE, &page).unwrap();
    let block = span(&range, 0, 2 * PAGE);
    let wrong = |offset, found| Violation::WrongTag {
        address: block.address() + offset,
        expected: 1,
        found,
    };
    assert_eq!(device.read(A, &block, 1), Err(wrong(0, None)));
    device.write(A, &block, 1).unwrap();
    device.read(B, &block, 1).unwrap();

    let alias = span(&range, 2 * PAGE + 100, 1);
    device.read(A, &alias, 1).unwrap();
    device.write(A, &alias, 2).unwrap();
    assert_eq!(device.read(A, &block, 1), Err(wrong(100, Some(2))));
}

#[test]
fn a_skipped_fence_is_caught_through_an_alias() {
    let (mut device, mut range, page) = mapped_page();
    device.map(&mut range, PAGE, &page).unwrap();
    device.write(A, &span(&range, 512, 512), 1).unwrap();
    device.hold(A);
    device.read(A, &span(&range, 512, 512), 1).unwrap();
    let fence = fence(&mut device, A);
    device.write(A, &span(&range, 4096, 512), 3).unwrap();

    device.write(B, &span(&range, PAGE, 512), 2).unwrap();
    let race = Violation::Race {
        address: range.address() + PAGE + 512,
        stream: B,
        other: A,
    };
    assert_eq!(device.write(B, &span(&range, PAGE, 1024), 2), Err(race));
    fence.wait().unwrap();
    device.write(B, &span(&range, PAGE, 1024), 2).unwrap();
    // The work that came after the fence is still running.
    let outcome = device.write(B, &span(&range, PAGE, PAGE), 2);
    assert!(matches!(outcome, Err(Violation::Race { .. })));
}

#[test]
fn reuse_on_one_stream_and_sharing_under_one_tag_do_not_race() {
    let (device, range, _page) = mapped_page();
    let block = span(&range, 0, 512);
    device.hold(A);
    device.hold(B);
    device.write(A, &block, 1).unwrap();
    device.write(A, &block, 2).unwrap();
    device.read(B, &block, 2).unwrap();
    let outcome = device.write(A, &block, 3);
    assert!(matches!(outcome, Err(Violation::Race { other: B, .. })));
}

#[test]
fn fences_pass_in_order() {
    let mut device = SimDevice::unlimited();
    assert!(matches!(device.record(A), Ok(Progress::Idle)));
    device.hold(A);
    let fences = [(); 3].map(|()| fence(&mut device, A));
    let passed = || fences.each_ref().map(|it| it.has_passed().unwrap());
    assert_eq!(passed(), [false; 3]);
    device.advance(A, 2);
    device.advance(A, usize::MAX);
    assert_eq!(passed(), [true, false, false]);
    fences[1].wait().unwrap();
    assert_eq!(passed(), [true, true, false]);
    device.finish(A);
    assert!(matches!(device.record(A), Ok(Progress::Idle)));

    device.hold(A);
    let later = fence(&mut device, A);
    fences[2].wait().unwrap();
    assert_eq!((passed(), later.has_passed()), ([true; 3], Ok(false)));
    assert_eq!(device.fences(), 4);
    drop((fences, later));
    assert_eq!(device.fences(), 0);
}

#[test]
fn a_capturing_stream_gives_no_fence() {
    let mut device = SimDevice::unlimited();
    device.hold(A);
    device.set_capturing(A, true);
    assert!(matches!(device.record(A), Ok(Progress::Capturing)));
    device.set_capturing(A, false);
    assert!(matches!(device.record(A), Ok(Progress::Busy(_))));
}

#[test]
fn a_destroyed_stream_takes_nothing_new_but_its_work_goes_on() {
    let (mut device, range, _page) = mapped_page();
    let stream = Stream::new(u64::MAX);
    device.hold(stream);
    let last = fence(&mut device, stream);
    device.destroy_stream(stream);
    assert!(!device.has_stream(stream) && device.has_stream(A));
    let rule = Violation::DestroyedStream { stream };
    assert_refused(device.record(stream), &device, rule.clone());
    assert_eq!(device.write(stream, &span(&range, 0, 1), 1), Err(rule));
    assert_eq!(last.has_passed(), Ok(false));
    last.wait().unwrap();
    assert_eq!(last.has_passed(), Ok(true));
}

#[test]
fn the_record_of_violations_is_bounded() {
    let device = SimDevice::unlimited();
    for address in 0..2000 {
        device.read(A, &DeviceSpan::new(address, 1), 1).unwrap_err();
    }
    let violations = device.violations();
    assert_eq!(violations.len(), 1024);
    assert_eq!(violations[0], Violation::Unbacked { address: 0 });
}
