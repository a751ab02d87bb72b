//! Blocks that pass between processes. Here one process plays both parts.

use std::cell::Cell;

use snugmem_runtime::Error;

use crate::{LEGACY, MIB, Process, order};

#[test]
fn blocks_in_the_same_pages_cost_one_connection_and_no_wait() {
    let process = Process::new();
    let blocks = [1, 2, 3].map(|tag| process.filled(LEGACY, 1000, tag));
    let shares = blocks.map(|address| process.share(address).unwrap());
    let shares = shares.map(|(ticket, offset)| (ticket.to_text(), offset));
    let receive = |ticket: &str| process.receive(0, ticket.as_bytes()).map(Option::unwrap);
    let received = shares
        .each_ref()
        .map(|(ticket, _)| receive(ticket).unwrap());
    assert_eq!(process.fake.calls("cuMemImport"), 1);

    let (reader, peer) = (process.external().handle, process.fake.stream(1, false));
    process.grant_access(0, 1).unwrap();
    process.fake.hold(reader);
    for (tag, (mapping, (_, offset))) in (1..).zip(received.iter().zip(&shares)) {
        for stream in [reader, peer] {
            (process
                .fake
                .read(stream, mapping.address() + offset, 1000, tag))
            .unwrap();
        }
    }
    drop(received);
    assert_eq!(process.fake.calls("cuMemUnmap"), 0);
    assert_eq!(process.fake.calls("cuEventSynchronize"), 0);
    process.fake.finish(reader);
    process.empty_cache().unwrap();
    assert_eq!(process.fake.calls("cuMemUnmap"), 1);

    // The ticket serves until the last of its blocks is freed.
    process.free(blocks[0]);
    process.free(blocks[1]);
    let again = receive(&shares[2].0).unwrap();
    (process
        .fake
        .read(peer, again.address() + shares[2].1, 1000, 3))
    .unwrap();
    drop(again);
    process.free(blocks[2]);
    let refusal = receive(&shares[2].0).unwrap_err().to_string();
    assert!(refusal.contains("has freed it"), "{refusal}");
}

#[test]
fn a_block_in_other_pages_at_the_same_address_has_another_ticket() {
    let process = Process::new();
    let [first, second] = [1, 2].map(|tag| {
        let address = process.filled(LEGACY, 30 * MIB, tag);
        let (ticket, offset) = process.share(address).unwrap();
        let received = process.redeem(0, ticket).unwrap();
        (process
            .fake
            .read(0, received.address() + offset, 30 * MIB, tag))
        .unwrap();
        process.free(address);
        process.empty_cache().unwrap();
        (address, received)
    });
    assert_eq!(first.0, second.0);
}

#[test]
fn other_handles_are_passed_over_and_a_missing_owner_is_explained() {
    let process = Process::new();
    assert!(process.receive(0, b"\x01c\xff").unwrap().is_none());
    let refusal = |handle| process.receive(0, handle).unwrap_err().to_string();
    assert!(refusal(b"snugmem-1 1 2").contains("damaged"));
    assert!(refusal(b"snugmem-1 1 2 3 2097152").contains("another network namespace"));
}

#[test]
fn a_shared_block_bars_sleep_and_makes_growth_ask_the_front_end() {
    let (process, asked) = (Process::new(), Cell::new(0));
    // SAFETY: that stream always lives.
    let grow = || unsafe {
        process
            .runtime
            .allocate(&order(LEGACY, 50 * MIB), || asked.update(|it| it + 1))
    };
    let address = grow().unwrap().address;
    process.share(address).unwrap();
    grow().unwrap();
    // SAFETY: it is refused.
    let outcome = unsafe { process.sleep(None, &[]) };
    assert!(matches!(outcome, Err(Error::Shared)));
    process.free(address);
    grow().unwrap();
    grow().unwrap();
    assert_eq!(asked.get(), 1);
}
