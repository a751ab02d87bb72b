//! Runs a trace on a pool and a device.

#[allow(dead_code)]
mod rig;
