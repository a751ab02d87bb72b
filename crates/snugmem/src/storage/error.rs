//! How a device says no.

use alloc::borrow::Cow;
use core::fmt;

/// Why a device could not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IoError {
    /// The device has no room now. A pool answers by giving memory back and trying again.
    #[error("the device has no room for {size} more bytes")]
    OutOfMemory {
        /// The bytes asked for.
        size: u64,
    },
    /// No buffer of this size can exist on the device, however empty it is.
    #[error("{size} bytes is more than the {max} that the device allows in one buffer")]
    TooLarge {
        /// The bytes asked for.
        size: u64,
        /// The most that one buffer can have.
        max: u64,
    },
    /// The device does not offer the named feature.
    #[error("the device does not support {0}")]
    Unsupported(&'static str),
    /// The device cannot be opened: its driver is missing, or there is no such device.
    #[error("{0}")]
    Unavailable(DriverError),
    /// The device has failed for good, and its memory is gone.
    #[error("the device was lost: {0}")]
    DeviceLost(DriverError),
    /// The driver refused a call for any other reason.
    #[error("{0}")]
    Driver(DriverError),
}

/// A failure in the driver's own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverError {
    message: Cow<'static, str>,
    code: Option<i64>,
}

impl DriverError {
    /// An error whose `message` names the call and the cause.
    pub fn new(message: impl Into<Cow<'static, str>>) -> Self {
        Self {
            message: message.into(),
            code: None,
        }
    }

    /// Adds the driver's numeric status.
    #[must_use]
    pub fn with_code(mut self, code: i64) -> Self {
        self.code = Some(code);
        self
    }

    /// The driver's numeric status, if it gave one.
    pub fn code(&self) -> Option<i64> {
        self.code
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl core::error::Error for DriverError {}
