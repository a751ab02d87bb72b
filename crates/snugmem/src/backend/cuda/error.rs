//! Turns the driver's status codes into [`IoError`]s.

use alloc::borrow::Cow;
use alloc::format;
use alloc::string::ToString;
use core::ffi::c_uint;

use super::driver::Driver;
use crate::{DriverError, IoError};

/// A `CUresult`. It is a plain number, since a newer driver has codes that no enum here would.
pub(super) type Status = c_uint;

pub(super) const SUCCESS: Status = 0;
pub(super) const INVALID_VALUE: Status = 1;
pub(super) const OUT_OF_MEMORY: Status = 2;
pub(super) const NOT_FOUND: Status = 500;
const NOT_READY: Status = 600;
pub(super) const STREAM_CAPTURE_IMPLICIT: Status = 906;
pub(super) const CAPTURED_EVENT: Status = 907;

/// After these every later call in the context fails too: a driver that has shut down, a context
/// that is gone, errors of the hardware, and the faults of kernels.
const FATAL: [Status; 17] = [
    4, 709, 214, 220, 226, 810, 911, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721,
];

/// How a call to the driver ended.
#[must_use]
pub(super) struct Call<'a> {
    driver: &'a Driver,
    function: &'static str,
    pub status: Status,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(driver: &'a Driver, function: &'static str, status: Status) -> Self {
        Self {
            driver,
            function,
            status,
        }
    }

    #[inline]
    pub fn check(self) -> Result<(), IoError> {
        match self.status {
            SUCCESS => Ok(()),
            _ => Err(self.failure()),
        }
    }

    /// Checks a call that asked for `size` bytes.
    pub fn check_allocation(self, size: u64) -> Result<(), IoError> {
        match self.status {
            OUT_OF_MEMORY => Err(IoError::OutOfMemory { size }),
            _ => self.check(),
        }
    }

    /// Checks a call that asked whether work has finished, and gives its answer.
    pub fn check_query(self) -> Result<bool, IoError> {
        match self.status {
            NOT_READY => Ok(false),
            _ => self.check().map(|()| true),
        }
    }

    #[cold]
    fn failure(self) -> IoError {
        let (function, status) = (self.function.trim_end_matches("_v2"), self.status);
        let name = self.driver.name_of(status);
        let name = name.map_or_else(|| status.to_string().into(), |it| it.to_string_lossy());
        let error = DriverError::new(format!("{function} failed with {name}"));
        match FATAL.contains(&status) {
            true => IoError::DeviceLost(error.with_code(status.into())),
            false => IoError::Driver(error.with_code(status.into())),
        }
    }
}

/// The error for a request that never reached the driver.
pub(super) fn refusal(reason: impl Into<Cow<'static, str>>) -> IoError {
    IoError::Driver(DriverError::new(reason))
}

/// Restates an error from opening a device.
pub(super) fn unavailable(cause: IoError) -> IoError {
    let error = DriverError::new(format!("CUDA is unavailable: {cause}"));
    let code = match &cause {
        IoError::Driver(cause) | IoError::DeviceLost(cause) => cause.code(),
        _ => None,
    };
    IoError::Unavailable(match code {
        Some(code) => error.with_code(code),
        None => error,
    })
}
