//! The built-in storages keep the contract.

use snugmem::{BytesStorage, conformance};

#[test]
fn bytes_storage() {
    conformance::check(
        BytesStorage::new(),
        |resource, bytes| resource.write().copy_from_slice(bytes),
        |resource| resource.read().to_vec(),
    )
    .unwrap();
}

#[test]
#[cfg(all(feature = "host", target_os = "linux"))]
fn host_device() {
    use std::{ptr, slice};

    use snugmem::DeviceSpan;

    let start = |span: &DeviceSpan| ptr::with_exposed_provenance_mut::<u8>(span.address() as usize);
    let device = snugmem::host::HostDevice::new().unwrap();
    conformance::check(
        device.clone(),
        |span, bytes| {
            assert_eq!(span.size(), bytes.len() as u64);
            // SAFETY: the span lies in a mapped buffer, which nothing else is using.
            unsafe { start(span).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        },
        // SAFETY: the span lies in a mapped buffer, which nothing else is using.
        |span| unsafe { slice::from_raw_parts(start(span), span.size() as usize) }.to_vec(),
    )
    .unwrap();
    assert_eq!(device.usage().held_bytes, 0);
}

/// The simulated device has tags in place of bytes, so each write's bytes are kept here under its
/// tag. The device in turn checks that the check itself keeps to the protocol.
#[test]
#[cfg(feature = "sim")]
fn sim_device() {
    use std::cell::RefCell;

    use snugmem::Stream;
    use snugmem::sim::{SimDevice, Violation};

    let device = SimDevice::new(64 << 20);
    let written = RefCell::new(Vec::<Vec<u8>>::new());
    conformance::check(
        device.clone(),
        |span, bytes| {
            let mut written = written.borrow_mut();
            device.hold(Stream::DEFAULT);
            let tag = written.len() as u64;
            device.write(Stream::DEFAULT, span, tag).unwrap();
            written.push(bytes.to_vec());
        },
        |span| {
            device.finish(Stream::DEFAULT);
            let written = written.borrow();
            let found = written.iter().enumerate().rfind(|(tag, bytes)| {
                bytes.len() as u64 == span.size()
                    && device.read(Stream::DEFAULT, span, *tag as u64).is_ok()
            });
            found.map(|(_, bytes)| bytes.clone()).unwrap_or_default()
        },
    )
    .unwrap();

    // Finding a span's tag takes wrong guesses. The device lists only so many violations.
    let mut violations = device.violations();
    assert!(violations.len() < 1024);
    violations.retain(|violation| !matches!(violation, Violation::WrongTag { .. }));
    assert_eq!(violations, []);
    assert_eq!((device.usage().held_bytes, device.fences()), (0, 0));
}
