//! The order of the work in a graph that is being captured.

use alloc::vec::Vec;
use core::{ptr, slice};

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as ACTIVE;
use hashbrown::HashSet;
use rustc_hash::FxBuildHasher;

use super::CudaDevice;
use crate::Stream;

/// The nodes that a capturing stream's next work will follow.
#[derive(Debug)]
pub struct Tail {
    capture: u64,
    nodes: Vec<usize>,
}

/// All the nodes that a capturing stream's next work is known to follow.
#[derive(Debug, Default)]
pub struct Ancestors {
    capture: Option<u64>,
    nodes: HashSet<usize, FxBuildHasher>,
}

impl Ancestors {
    /// Whether all the work that came before `tail` is among them.
    pub fn include(&self, tail: &Tail) -> bool {
        self.capture == Some(tail.capture) && tail.nodes.iter().all(|it| self.nodes.contains(it))
    }
}

#[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
impl CudaDevice {
    /// `None` unless the stream is known to be alive, and is capturing.
    pub fn tail(&self, stream: Stream) -> Option<Tail> {
        let driver = self.state.context.enter().ok()?;
        let alive = self.state.streams.alive();
        let handle = alive.handle(stream).ok()?;
        let (mut status, mut capture, mut nodes, mut count) = (0, 0, ptr::null(), 0);
        let no_graph = ptr::null_mut();
        // SAFETY: the stream lives while the table is locked, and the pointers are to locals. The
        // driver's list lasts until the next call on the stream.
        let nodes = unsafe {
            let (status, capture) = (&mut status, &mut capture);
            (driver.cuStreamGetCaptureInfo_v2(
                handle, status, capture, no_graph, &mut nodes, &mut count,
            ))
            .check()
            .ok()?;
            if count == 0 {
                &[]
            } else {
                slice::from_raw_parts(nodes, count)
            }
        };
        let nodes = nodes.iter().map(|node| node.expose_provenance()).collect();
        (status == ACTIVE as u32).then_some(Tail { capture, nodes })
    }

    /// Brings a stream's ancestors up to date. Each node of a capture is visited once.
    pub fn trace_ancestors(&self, stream: Stream, ancestors: &mut Ancestors) {
        let (tail, driver) = (self.tail(stream), self.state.context.enter());
        if ancestors.capture != tail.as_ref().map(|tail| tail.capture) {
            *ancestors = Ancestors::default();
        }
        let (Some(Tail { capture, mut nodes }), Ok(driver)) = (tail, driver) else {
            return;
        };
        ancestors.capture = Some(capture);
        while let Some(node) = nodes.pop() {
            if !ancestors.nodes.insert(node) {
                continue;
            }
            let (node, mut count) = (ptr::with_exposed_provenance_mut(node), 0);
            // SAFETY: a capture's nodes live as long as it does, and the list has `count` places.
            // The driver refuses to list an edge that does not wait for its node to finish.
            let parents = unsafe {
                _ = driver.cuGraphNodeGetDependencies(node, ptr::null_mut(), &mut count);
                if count == 0 {
                    continue;
                }
                let mut parents = alloc::vec![ptr::null_mut(); count];
                let listed =
                    driver.cuGraphNodeGetDependencies(node, parents.as_mut_ptr(), &mut count);
                listed.check().map_or(Vec::new(), |()| parents)
            };
            nodes.extend(parents.iter().map(|node| node.expose_provenance()));
        }
    }
}
