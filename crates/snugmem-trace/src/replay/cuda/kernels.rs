//! Launches the embedded kernels, which fill a block, check it, and hold a stream at a gate.

use std::ffi::{CStr, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cudarc::driver::{self, CudaContext, CudaStream, result, sys};
use snugmem::{DeviceSpan, DriverError, IoError};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// The bytes that a thread fills or checks at a time.
const CELL: u64 = 16;
const THREADS_PER_GROUP: u32 = 256;
const MAX_GROUPS: u64 = 8192;
const MAX_SHUT_GATES: usize = 1024;

/// How long a gate stays shut before it gives up, so that no mistake can hang the GPU.
const GATE_PATIENCE: Duration = Duration::from_secs(15);

/// Host memory that the kernels reach too, so that reading it waits for nothing.
#[repr(C, align(16))]
struct Board {
    /// The tag and the offset of the first failed check, or zeros.
    mismatch: [AtomicU64; 2],
    gave_up: AtomicU64,
    /// The ticket of each shut gate. A latch that holds zero is free.
    latches: [AtomicU64; MAX_SHUT_GATES],
}

/// A place where a check did not find its pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mismatch {
    pub tag: u64,
    pub offset: u64,
}

/// The kernels, loaded into one context.
pub(crate) struct Kernels {
    context: Arc<CudaContext>,
    module: sys::CUmodule,
    fill: sys::CUfunction,
    check: sys::CUfunction,
    gate: sys::CUfunction,
    board: *mut Board,
    board_on_device: u64,
    next_ticket: AtomicU64,
}

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Kernels {}
// SAFETY: the driver allows launches from many threads at once, and the board is all atomics.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Loads the kernels and runs each once. The driver may put loading off until a first
    /// launch, and then wait for the whole device, which a shut gate would never allow.
    pub fn load(context: &Arc<CudaContext>) -> Result<Arc<Self>, IoError> {
        let kernels = Self::compile(context).map_err(failed("loading the kernels"))?;
        let kernels = Arc::new(kernels);
        let (stream, nothing) = (context.default_stream(), DeviceSpan::new(0, 0));
        kernels.fill(&stream, &nothing, 1)?;
        kernels.check(&stream, &nothing, 1)?;
        drop(kernels.shut_gate(&stream)?);
        let finished = stream.synchronize();
        finished.map_err(failed("running the kernels"))?;
        Ok(kernels)
    }

    fn compile(context: &Arc<CudaContext>) -> Result<Self, driver::DriverError> {
        context.bind_to_thread()?;
        let mut kernels = Self {
            context: Arc::clone(context),
            // SAFETY: the text ends with a zero byte.
            module: unsafe { result::module::load_data(PTX.as_ptr().cast()) }?,
            fill: ptr::null_mut(),
            check: ptr::null_mut(),
            gate: ptr::null_mut(),
            board: ptr::null_mut(),
            board_on_device: 0,
            next_ticket: AtomicU64::new(1),
        };
        let module = kernels.module;
        // SAFETY: the module is loaded.
        let find = |name: &CStr| unsafe { result::module::get_function(module, name.into()) };
        kernels.fill = find(c"fill")?;
        kernels.check = find(c"check")?;
        kernels.gate = find(c"gate")?;
        // SAFETY: the memory is page-aligned and as large as a board, and is zeroed before use.
        unsafe {
            let host = result::malloc_host(size_of::<Board>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            kernels.board = host.cast();
            kernels.board.write_bytes(0, 1);
            sys::cuMemHostGetDevicePointer_v2(&mut kernels.board_on_device, host, 0).result()?;
        }
        Ok(kernels)
    }

    /// Queues a write of the pattern of `tag`, which is not zero.
    pub fn fill(&self, stream: &CudaStream, block: &DeviceSpan, tag: u64) -> Result<(), IoError> {
        let arguments = [block.address(), block.size(), tag];
        self.launch(self.fill, stream, shape_for(block), arguments)
    }

    /// Queues a check for the pattern of `tag`. A failure shows in [`mismatch`](Self::mismatch).
    pub fn check(&self, stream: &CudaStream, block: &DeviceSpan, tag: u64) -> Result<(), IoError> {
        let mismatch = self.on_device(offset_of!(Board, mismatch));
        let arguments = [block.address(), block.size(), tag, mismatch];
        self.launch(self.check, stream, shape_for(block), arguments)
    }

    /// Keeps `stream` busy, and its later work from starting, until the gate is dropped.
    pub fn shut_gate(self: &Arc<Self>, stream: &CudaStream) -> Result<Gate, IoError> {
        let ticket = self.next_ticket.fetch_add(1, SeqCst);
        let take = |latch: &AtomicU64| latch.compare_exchange(0, ticket, SeqCst, SeqCst).is_ok();
        let latch = self.board().latches.iter().position(take);
        let latch = latch.ok_or(IoError::Unsupported("so many busy streams at once"))?;
        let kernels = Arc::clone(self);
        let gate = Gate { kernels, latch };
        let arguments = [
            self.on_device(offset_of!(Board, latches) + latch * size_of::<AtomicU64>()),
            ticket,
            GATE_PATIENCE.as_nanos() as u64,
            self.on_device(offset_of!(Board, gave_up)),
        ];
        self.launch(self.gate, stream, (1, 1), arguments)?;
        Ok(gate)
    }

    /// The first failure among the checks that have run.
    pub fn mismatch(&self) -> Option<Mismatch> {
        let words = self.board().mismatch.each_ref();
        let [tag, offset] = words.map(|word| word.load(SeqCst));
        (tag != 0).then_some(Mismatch { tag, offset })
    }

    /// Fails if a gate has given up.
    pub fn check_gates(&self) -> Result<(), IoError> {
        if self.board().gave_up.load(SeqCst) == 0 {
            return Ok(());
        }
        Err(IoError::Driver(DriverError::new(format!(
            "a stream was kept busy for over {GATE_PATIENCE:?}, and its gate gave up"
        ))))
    }

    fn board(&self) -> &Board {
        // SAFETY: `compile` made and zeroed the board, and it is freed only by the drop.
        unsafe { &*self.board }
    }

    fn on_device(&self, offset_in_board: usize) -> u64 {
        self.board_on_device + offset_in_board as u64
    }

    fn launch<const N: usize>(
        &self,
        kernel: sys::CUfunction,
        stream: &CudaStream,
        (groups, threads): (u32, u32),
        mut arguments: [u64; N],
    ) -> Result<(), IoError> {
        let mut pointers = arguments
            .each_mut()
            .map(|argument| ptr::from_mut(argument).cast::<c_void>());
        let (grid, group, stream) = ((groups, 1, 1), (threads, 1, 1), stream.cu_stream());
        let launched = self.context.bind_to_thread().and_then(|()| {
            // SAFETY: each caller passes the kernel's parameters, all of 64 bits. Its addresses
            // are the board's or the device's, and a stale one faults the device, not the host.
            unsafe { result::launch_kernel(kernel, grid, group, 0, stream, &mut pointers) }
        });
        launched.map_err(failed("launching a kernel"))
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // Every gate is open by now. If the wait fails the context is lost, with all it held.
        if self.context.synchronize().is_err() {
            return;
        }
        // SAFETY: no kernel is running, and neither the module nor the board is used again.
        unsafe {
            sys::cuModuleUnload(self.module);
            if !self.board.is_null() {
                sys::cuMemFreeHost(self.board.cast());
            }
        }
    }
}

/// A shut gate. Dropping it opens it, on any thread and with no driver call.
pub(crate) struct Gate {
    kernels: Arc<Kernels>,
    latch: usize,
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.kernels.board().latches[self.latch].store(0, SeqCst);
    }
}

/// The groups, and the threads in each, that fill or check `block`.
fn shape_for(block: &DeviceSpan) -> (u32, u32) {
    let groups = block.size().div_ceil(CELL * u64::from(THREADS_PER_GROUP));
    (groups.clamp(1, MAX_GROUPS) as u32, THREADS_PER_GROUP)
}

/// Restates one of cudarc's errors, which came from `action`.
pub(crate) fn failed(action: &'static str) -> impl Fn(driver::DriverError) -> IoError {
    move |driver::DriverError(status)| {
        let error = DriverError::new(format!("{action} failed with {status:?}"));
        IoError::Driver(error.with_code(status as i64))
    }
}
