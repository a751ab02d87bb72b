//! What each driver call costs, as measured on an H200 with driver 580.

use core::time::Duration;

const MIB: u64 = 1 << 20;

/// The sizes at which the costs were measured.
const SIZES: [u64; 4] = [2 * MIB, 32 * MIB, 128 * MIB, 1024 * MIB];

pub(super) const CREATE: Curve = Curve([16_000, 16_000, 23_000, 50_000]);
pub(super) const MAP: Curve = Curve([42_000, 42_000, 47_000, 105_000]);
pub(super) const UNMAP: Curve = Curve([26_000, 26_000, 27_000, 50_000]);
pub(super) const RELEASE: Curve = Curve([18_000, 42_000, 130_000, 940_000]);
pub(super) const COPY: Curve = Curve([1_600, 17_000, 65_000, 575_000]);
/// A page in host memory, and a copy to or from one: straight lines through 32 and 16 MiB.
pub(super) const CREATE_ON_HOST: Curve = Curve([530_000, 8_500_000, 34_000_000, 272_000_000]);
pub(super) const COPY_OVER_BUS: Curve = Curve([41_000, 660_000, 2_640_000, 21_120_000]);
/// `cudaMalloc`: a straight line across the measured span of 130 to 350 µs.
pub(super) const ALLOC: Curve = Curve([130_000, 136_500, 157_000, 350_000]);

/// Recording or querying a fence, or asking whether a stream is idle.
pub(super) const FENCE: Duration = Duration::from_nanos(350);
/// Asking whether a stream is capturing.
pub(super) const CAPTURE_QUERY: Duration = Duration::from_nanos(90);
/// A barrier or a completion, apart from the work it waits for. An estimate, not a measurement.
pub(super) const SYNCHRONIZE: Duration = Duration::from_micros(10);

/// Nanoseconds at each of [`SIZES`], never falling.
pub(super) struct Curve([u64; 4]);

impl Curve {
    /// The cost for `size` bytes: flat below the first size, straight between two sizes, and
    /// along the last line beyond them.
    pub(super) fn at(&self, size: u64) -> Duration {
        let high = SIZES[1..3].partition_point(|&measured| measured < size) + 1;
        let low = high - 1;
        let rise = u128::from(self.0[high] - self.0[low]);
        let run = u128::from(SIZES[high] - SIZES[low]);
        let extra = u128::from(size.saturating_sub(SIZES[low])) * rise / run;
        Duration::from_nanos_u128(u128::from(self.0[low]) + extra)
    }
}
