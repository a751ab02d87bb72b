//! The devices: driver calls and no policy. They use only the storage layer.

#[cfg(feature = "std")]
mod meter;

#[cfg(feature = "std")]
pub use meter::DeviceUsage;
