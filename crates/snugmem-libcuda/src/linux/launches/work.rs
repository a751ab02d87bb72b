//! What a launch is, and the words in its arguments that may be addresses.

use std::slice;

use crate::linux::driver::{self, Handle, Outcome};

/// The keys in the `extra` list of a launch.
const END: usize = 0;
const BUFFER: usize = 1;
const BUFFER_BYTES: usize = 2;

/// The start of `CUlaunchConfig`.
#[repr(C)]
pub struct Config {
    _shape: [u32; 7],
    pub stream: Handle,
}

#[derive(Clone, Copy)]
pub enum Work {
    /// A `CUfunction` or a `CUkernel`, with its arguments as a list or else in `extra`.
    Kernel(Handle, *const *const u8, *const usize),
    Graph(Handle),
    Copy(u64, u64),
    Fill(u64),
}

impl Work {
    /// From the words of a `CUDA_MEMCPY2D`.
    #[inline]
    pub fn copy_2d(copy: Option<&[u64; 16]>) -> Self {
        copy.map_or(Self::Copy(0, 0), |words| Self::Copy(words[11], words[4]))
    }

    /// A number that tells its kernel from the others. No handle is as small as the last two.
    pub fn kernel(self) -> u64 {
        match self {
            Self::Kernel(handle, ..) | Self::Graph(handle) => handle as u64,
            Self::Copy(..) => 0,
            Self::Fill(_) => 1,
        }
    }

    /// Each aligned word of its arguments. A graph has none.
    ///
    /// # Safety
    ///
    /// It is as the program gave it to the driver.
    pub unsafe fn words(self) -> Vec<u64> {
        let words = |bytes: &[u8]| {
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)))
        };
        // SAFETY: the caller's promise, and each argument has the size that the driver gives.
        unsafe {
            match self {
                Self::Kernel(function, arguments, _) if !arguments.is_null() => {
                    let sizes = argument_sizes(function).into_iter().enumerate();
                    sizes
                        .flat_map(|(at, size)| {
                            words(slice::from_raw_parts(*arguments.add(at), size))
                        })
                        .collect()
                }
                Self::Kernel(.., extra) => words(buffer_in(extra)),
                Self::Graph(_) => Vec::new(),
                Self::Copy(to, from) => vec![to, from],
                Self::Fill(address) => vec![address],
            }
        }
    }
}

/// They are asked for each time, since an unloaded kernel's handle may become another's.
///
/// # Safety
///
/// The function is alive.
unsafe fn argument_sizes(function: Handle) -> Vec<usize> {
    type Query = unsafe fn(Handle, usize, &mut usize, &mut usize) -> Outcome;
    let sizes = |query: Query| {
        // SAFETY: the caller's promise. Each query refuses the other's kind of handle.
        let size =
            |index| driver::ask(|bytes| unsafe { query(function, index, &mut 0, bytes) }).ok();
        Some(Vec::from_iter((0..).map_while(size))).filter(|sizes| !sizes.is_empty())
    };
    (sizes(driver::cuFuncGetParamInfo).or_else(|| sizes(driver::cuKernelGetParamInfo)))
        .unwrap_or_default()
}

/// # Safety
///
/// `extra` is null, or a list as `cuLaunchKernel` takes it.
unsafe fn buffer_in<'a>(mut extra: *const usize) -> &'a [u8] {
    let (mut buffer, mut bytes) = (std::ptr::null::<u8>(), 0);
    // SAFETY: the caller's promise. Each key but the last is followed by a pointer.
    unsafe {
        while extra.as_ref().is_some_and(|&key| key != END) {
            let value = *extra.add(1).cast::<*const u8>();
            match *extra {
                BUFFER => buffer = value,
                BUFFER_BYTES => bytes = *value.cast::<usize>(),
                _ => {}
            }
            extra = extra.add(2);
        }
        if buffer.is_null() {
            &[]
        } else {
            slice::from_raw_parts(buffer, bytes)
        }
    }
}
