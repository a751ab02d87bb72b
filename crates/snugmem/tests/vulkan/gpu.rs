//! A device for one test, which any message of the validation layer fails.

use std::env;
use std::sync::{Arc, Mutex, PoisonError};

use snugmem::vulkan::{OpenOptions, VulkanDevice};

use crate::require::skip;

pub const MIB: u64 = 1 << 20;

/// Runs `test` on the first device, or skips. It must leave no memory and cause no message.
pub fn on_gpu(test: impl FnOnce(&VulkanDevice)) {
    let messages = messages_of(|device| {
        test(device);
        assert_eq!(device.usage().held_bytes, 0);
    });
    assert_eq!(messages.unwrap_or_default(), [""; 0]);
}

/// Runs `test` on the first device, or skips, and gives the layer's messages if it was on.
pub fn messages_of(test: impl FnOnce(&VulkanDevice)) -> Option<Vec<String>> {
    // NVIDIA's driver 580 can hang when a dozen threads each open a device, so tests take turns.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (messages, mut options) = (Arc::new(Mutex::new(Vec::new())), OpenOptions::new());
    let is_wanted = env::var("SNUGMEM_VALIDATION").as_deref() != Ok("0");
    let validates = is_wanted && OpenOptions::can_validate();
    if validates {
        let messages = Arc::clone(&messages);
        options = options.validation(move |message| messages.lock().unwrap().push(message.into()));
    } else if is_wanted {
        skip(
            "vulkan",
            "only the validation, which has no layer; SNUGMEM_VALIDATION=0 does without it",
        );
    }
    // The device is closed before the messages are read, since that is when leaks are reported.
    test(
        &options
            .open(0)
            .inspect_err(|why| skip("vulkan", why))
            .ok()?,
    );
    validates.then(|| messages.lock().unwrap().clone())
}
