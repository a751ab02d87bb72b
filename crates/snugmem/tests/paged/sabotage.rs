//! The other tests trust the simulated device to notice a pool's mistakes. These show that it does.

use snugmem::sim::{SimDevice, Violation};
use snugmem::{Fence, IoError, Progress, Stream};

use crate::tampered::{Tamper, Tampered};
use crate::{A, B, PAGE, on, pool_on, span};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lie {
    Nothing,
    SecondSlotIsMapped,
    StreamIsIdle,
    FenceHasPassed,
    WaitIsOver,
}

impl Tamper for Lie {
    fn skips_map(&self, offset: u64) -> bool {
        *self == Self::SecondSlotIsMapped && offset == PAGE
    }

    fn record(&self, device: &mut SimDevice, stream: Stream) -> Result<Progress, IoError> {
        match self {
            Self::StreamIsIdle => Ok(Progress::Idle),
            _ => snugmem::StreamFences::record(device, stream),
        }
    }

    fn has_passed(&self, fence: &dyn Fence) -> Result<bool, IoError> {
        Ok(*self == Self::FenceHasPassed || fence.has_passed()?)
    }

    fn wait(&self, fence: &dyn Fence) -> Result<(), IoError> {
        match self {
            Self::WaitIsOver => Ok(()),
            _ => fence.wait(),
        }
    }
}

/// Passes all the memory of a device from a busy stream to another.
fn hand_over(lie: Lie) -> Result<(), Violation> {
    let device = SimDevice::new(3 * PAGE);
    let pool = pool_on(Tampered::new(&device, lie));
    device.hold(A);
    let first = pool.allocate(on(A, 3 * PAGE)).unwrap();
    device.write(A, &span(&first), 1)?;
    drop(first);
    pool.poll();
    let second = pool.allocate(on(B, 3 * PAGE)).unwrap();
    device.write(B, &span(&second), 2)
}

#[test]
fn an_honest_device_finds_nothing() {
    assert_eq!(hand_over(Lie::Nothing), Ok(()));
}

#[test]
fn a_skipped_map_is_caught() {
    let outcome = hand_over(Lie::SecondSlotIsMapped);
    assert!(
        matches!(outcome, Err(Violation::Unbacked { .. })),
        "{outcome:?}"
    );
}

#[test]
fn a_skipped_fence_is_caught() {
    for lie in [Lie::StreamIsIdle, Lie::FenceHasPassed, Lie::WaitIsOver] {
        let outcome = hand_over(lie);
        let is_race = matches!(
            outcome,
            Err(Violation::Race {
                stream: B,
                other: A,
                ..
            })
        );
        assert!(is_race, "{lie:?}: {outcome:?}");
    }
}

#[test]
fn an_unmap_before_the_fence_is_caught() {
    let device = SimDevice::unlimited();
    let pool = pool_on(Tampered::new(&device, Lie::StreamIsIdle));
    device.hold(A);
    let block = pool.allocate(on(A, PAGE)).unwrap();
    device.write(A, &span(&block), 1).unwrap();
    drop(block);
    pool.trim().unwrap_err();
    assert_eq!(device.violations(), [Violation::InUse { stream: A }]);
}

#[test]
fn safe_code_cannot_pass_any_address_off_as_the_hosts() {
    use snugmem::MemoryResource;

    let pool = pool_on(Tampered::new(&SimDevice::new(PAGE), Lie::Nothing).claiming_host());
    let arena = pool.arena();
    for outcome in [
        MemoryResource::allocate(&pool, 8, 8),
        MemoryResource::allocate(&arena, 8, 8),
    ] {
        assert!(outcome.unwrap_err().to_string().contains("HostMapped"));
    }
    // Its blocks are only numbers, so they do no harm.
    pool.allocate(8).unwrap();
}
