//! A process that maps another's pages.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak};

use snugmem::cuda::{CudaDevice, CudaRange};
use snugmem::{AddressRange, Fence, IoError, Progress, StreamFences, VirtualMemory};

use super::wire::{MAGIC, TIMEOUT, Ticket, gone, receive, socket_address};
use crate::{Error, Runtime, lock};

/// Past this many closed mappings whose work is unfinished, the next waits for the oldest.
const MOST_CLOSED: usize = 16;

/// The mappings that are open, by GPU and ticket.
static OPEN: Mutex<BTreeMap<(usize, Ticket), Weak<Received>>> = Mutex::new(BTreeMap::new());
/// Those that work may still be using, oldest first. An unmap does not wait.
static CLOSED: Mutex<Vec<Closed>> = Mutex::new(Vec::new());

/// Another process's pages, mapped here. After the drop they stay until their work has finished.
#[derive(Debug)]
pub struct Received {
    key: (usize, Ticket),
    address: u64,
    /// `None` only during the drop.
    mapping: Mutex<Option<(CudaDevice, CudaRange)>>,
}

struct Closed {
    number: usize,
    device: CudaDevice,
    _range: CudaRange,
    /// `None` until one can be had.
    fence: Option<Arc<dyn Fence>>,
}

impl Runtime {
    /// Maps the pages that another process has shared, unless they are mapped already. `None`
    /// means that the handle is some other allocator's.
    pub fn receive(&self, number: usize, handle: &[u8]) -> Result<Option<Arc<Received>>, Error> {
        if !handle.starts_with(MAGIC.as_bytes()) {
            return Ok(None);
        }
        let bad = || io::Error::new(ErrorKind::InvalidInput, "the handle is damaged");
        let ticket = Ticket::parse(handle).ok_or_else(bad)?;
        self.redeem(number, ticket).map(Some)
    }

    /// The same, for a ticket that has been read.
    pub fn redeem(&self, number: usize, ticket: Ticket) -> Result<Arc<Received>, Error> {
        let key = (number, ticket);
        if let Some(open) = lock(&OPEN).get(&key).and_then(Weak::upgrade) {
            return Ok(open);
        }
        unmap_closed();
        let mut device = self.gpu(number)?.device.clone();
        let mut range = device.reserve_range(ticket.bytes)?;
        let mut socket = UnixStream::connect_addr(&socket_address(ticket.server)?).map_err(gone)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let words = [ticket.share, ticket.secret].map(u64::to_le_bytes);
        socket.write_all(words.as_flattened()).map_err(gone)?;
        let mut offset = 0;
        while offset < ticket.bytes {
            let (descriptor, size) = receive(&socket).map_err(gone)?;
            let page = device.import_page(descriptor.as_fd(), size)?;
            device.map(&mut range, offset, &page)?;
            offset += size;
        }
        let setup = lock(&self.setup);
        for &(_, peer) in setup.peers.range((number, 0)..(number + 1, 0)) {
            device.grant_access(&mut range, peer)?;
        }
        let (address, mapping) = (range.address(), Some((device, range)).into());
        let received = Arc::new(Received {
            key,
            address,
            mapping,
        });
        lock(&OPEN).insert(key, Arc::downgrade(&received));
        Ok(received)
    }
}

impl Received {
    /// The address of the first page.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        let mut open = lock(&OPEN);
        if open.get(&self.key).is_some_and(|it| it.strong_count() == 0) {
            open.remove(&self.key);
        }
        drop(open);
        let (mut closed, fence) = (lock(&CLOSED), None);
        closed.extend(lock(&self.mapping).take().map(|(device, _range)| Closed {
            number: self.key.0,
            device,
            _range,
            fence,
        }));
        let oldest = closed[0]
            .fence
            .clone()
            .filter(|_| closed.len() > MOST_CLOSED);
        drop(closed);
        _ = oldest.map(|fence| fence.wait());
        unmap_closed();
    }
}

/// Lets `peer` reach the mappings that are open on a GPU, as it does that GPU's own memory.
pub(crate) fn grant_access(number: usize, peer: usize) -> Result<(), IoError> {
    let open = Vec::from_iter(lock(&OPEN).values().filter_map(Weak::upgrade));
    for received in open.iter().filter(|it| it.key.0 == number) {
        if let Some((device, range)) = &mut *lock(&received.mapping) {
            device.grant_access(range, peer)?;
        }
    }
    Ok(())
}

/// Unmaps the closed mappings whose work has finished.
pub(crate) fn unmap_closed() {
    // Nothing runs on a lost device.
    lock(&CLOSED)
        .retain_mut(|it| !matches!(it.is_finished(), Ok(true) | Err(IoError::DeviceLost(_))));
}

/// Unmaps the closed mappings of a GPU that has no work left.
pub(crate) fn drop_closed(number: usize) {
    lock(&CLOSED).retain(|it| it.number != number);
}

impl Closed {
    fn is_finished(&mut self) -> Result<bool, IoError> {
        if let Some(fence) = &self.fence {
            return fence.has_passed();
        }
        match self.device.record_device()? {
            Progress::Idle => return Ok(true),
            Progress::Busy(fence) => self.fence = Some(fence),
            _ => {}
        }
        Ok(false)
    }
}
