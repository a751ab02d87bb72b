//! The built-in storages keep the contract.

use snugmem::{BytesResource, BytesStorage, conformance};

#[test]
fn bytes_storage() {
    let write = |resource: &BytesResource, bytes: &[u8]| resource.write().copy_from_slice(bytes);
    let read = |resource: &BytesResource| resource.read().to_vec();
    conformance::check(BytesStorage::new(), write, read).unwrap();
    #[cfg(feature = "std")]
    conformance::check_clones(BytesStorage::new, write, read).unwrap();
}

#[test]
#[cfg(all(feature = "host", target_os = "linux"))]
fn host_device() {
    use std::{ptr, slice};

    use snugmem::DeviceSpan;

    let start = |span: &DeviceSpan| ptr::with_exposed_provenance_mut::<u8>(span.address() as usize);
    let write = |span: &DeviceSpan, bytes: &[u8]| {
        assert_eq!(span.size(), bytes.len() as u64);
        // SAFETY: the span lies in a mapped buffer, which nothing else is using.
        unsafe { start(span).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    };
    let read = |span: &DeviceSpan| {
        // SAFETY: the span lies in a mapped buffer, which nothing else is using.
        unsafe { slice::from_raw_parts(start(span), span.size() as usize) }.to_vec()
    };
    let device = snugmem::host::HostDevice::new().unwrap();
    conformance::check(device.clone(), write, read).unwrap();
    conformance::check_clones(|| device.clone(), write, read).unwrap();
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

/// As above, but the tag comes from the answer to one wrong guess, which fills the device's list of
/// violations. Any other shows as a failed call, or as a buffer that is still held.
#[test]
#[cfg(feature = "sim")]
fn clones_of_a_sim_device() {
    use std::sync::Mutex;

    use snugmem::Stream;
    use snugmem::sim::{SimDevice, Violation};

    let device = SimDevice::new(256 << 20);
    let written = Mutex::new(Vec::<Vec<u8>>::new());
    conformance::check_clones(
        || device.clone(),
        |span, bytes| {
            let mut written = written.lock().unwrap();
            device.hold(Stream::DEFAULT);
            let tag = written.len() as u64;
            device.write(Stream::DEFAULT, span, tag).unwrap();
            written.push(bytes.to_vec());
        },
        |span| {
            let tag = match device.read(Stream::DEFAULT, span, u64::MAX) {
                Err(Violation::WrongTag {
                    found: Some(tag), ..
                }) => tag,
                other => panic!("a read of no block's tag gave {other:?}"),
            };
            device.read(Stream::DEFAULT, span, tag).unwrap();
            device.finish(Stream::DEFAULT);
            written.lock().unwrap()[tag as usize].clone()
        },
    )
    .unwrap();
    assert_eq!((device.usage().held_bytes, device.fences()), (0, 0));
}
