//! The back end on a real wgpu device.
#![cfg(not(target_family = "wasm"))]

mod faults;
mod gpu;
mod kernels;
mod storage;
mod uploads;
