//! `cuIpcGetMemHandle` and its kin, which in the driver do not cover mapped memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use snugmem_runtime::reports::say;
use snugmem_runtime::sharing::{Received, Ticket};
use snugmem_runtime::{Error, Located, runtime};

use super::cards::{self, Card};
use super::driver::{
    self, Call, INVALID_VALUE, MAP_FAILED, NOT_SUPPORTED, Out, Outcome, Status, ask,
};
use super::pointers::Extent;
use super::{lock, process};

const MAGIC: u64 = u64::from_le_bytes(*b"snugmem1");

/// `CUipcMemHandle`. Ours has [`MAGIC`], a ticket, and the block's offset, size and serial.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle([[u8; 8]; 8]);

struct Opened {
    extent: Extent,
    count: usize,
    _pages: Arc<Received>,
}

/// The blocks of other processes, by their address here.
static OPENED: Mutex<BTreeMap<u64, Opened>> = Mutex::new(BTreeMap::new());

pub fn export(call: Call<'_>, handle: Out<'_, IpcHandle>, address: u64) -> Outcome {
    match (runtime().locate(address), handle) {
        (Located::Inside(block), Some(handle)) => {
            let (
                Ticket {
                    server,
                    share,
                    secret,
                    bytes,
                },
                offset,
            ) = process::without_signals(|| runtime().share(block.address))
                .map_err(|error| fail(&error, NOT_SUPPORTED))?;
            let words = [
                MAGIC,
                server,
                share,
                secret,
                bytes,
                offset,
                block.bytes,
                block.serial,
            ];
            handle.write(IpcHandle(words.map(u64::to_le_bytes)));
            Ok(())
        }
        (Located::Foreign, _) => call.pass(),
        _ => Err(INVALID_VALUE),
    }
}

pub fn open(call: Call<'_>, address: Out<'_, u64>, handle: &IpcHandle) -> Outcome {
    let [
        MAGIC,
        server,
        share,
        secret,
        all_bytes,
        offset,
        bytes,
        serial,
    ] = handle.0.map(u64::from_le_bytes)
    else {
        return call.pass();
    };
    let is_sound = offset
        .checked_add(bytes)
        .is_some_and(|end| end <= all_bytes);
    let out = address.filter(|_| is_sound).ok_or(INVALID_VALUE)?;
    let device = cards::current()?.map_or_else(
        |_| ask(driver::cuCtxGetDevice).map(|it| it as usize),
        |it| Ok(it.number),
    )?;
    let ticket = Ticket {
        server,
        share,
        secret,
        bytes: all_bytes,
    };
    let _pages = runtime()
        .redeem(device, ticket)
        .map_err(|error| fail(&error, MAP_FAILED))?;
    let (address, id) = (_pages.address() + offset, 1 << 63 | secret ^ serial);
    let extent = Extent {
        address,
        bytes,
        device,
        id,
        pool: None,
    };
    let mut opened = lock(&OPENED);
    let entry = opened.entry(address).or_insert(Opened {
        extent,
        count: 0,
        _pages,
    });
    (entry.extent, entry.count) = (extent, entry.count + 1);
    out.write(address);
    Ok(())
}

/// As the driver does, it waits for the work that may use the block, since its owner may then free it.
pub fn close(call: Call<'_>, address: u64) -> Outcome {
    let mut opened = lock(&OPENED);
    let Some(entry) = opened.get_mut(&address) else {
        drop(opened);
        return call.pass();
    };
    entry.count -= 1;
    let closed = (entry.count == 0).then(|| opened.remove(&address));
    drop(opened);
    match (&closed, cards::current()?) {
        (None, _) => Ok(()),
        (_, Ok(card)) => card
            .gpu
            .device()
            .synchronize()
            .map(drop)
            .map_err(|it| process::report(&it.into())),
        (_, Err(_)) => driver::cuCtxSynchronize(),
    }
}

/// The opened block that `address` lies in.
pub fn extent_around(address: u64) -> Option<Extent> {
    let extent = lock(&OPENED).range(..=address).next_back()?.1.extent;
    (address - extent.address < extent.bytes).then_some(extent)
}

/// Closes all that is open on a card.
pub fn forget(card: &Card) {
    lock(&OPENED).retain(|_, opened| opened.extent.device != card.number);
}

fn fail(error: &Error, status: Status) -> Status {
    say(error);
    status
}
