//! The conformance check passes the built-in storages, and catches broken ones.

mod broken;
mod devices;
mod queued;
