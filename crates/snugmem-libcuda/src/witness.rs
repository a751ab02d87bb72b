//! A tiny library that `snugmem run` preloads into every process of a job. It is all of ours that a
//! program has which finds the driver by another way, so only it can say that at the exit.

#![cfg_attr(witness, no_std)]

use core::ffi::{c_char, c_int, c_void};
use core::ptr;

/// The start of `dl_phdr_info`.
#[repr(C)]
struct Library {
    _base: usize,
    path: *const c_char,
}

type Visit = extern "C" fn(&Library, usize, *mut c_void) -> c_int;

#[link(name = "c")]
unsafe extern "C" {
    static program_invocation_short_name: *const c_char;
    fn dl_iterate_phdr(visit: Visit, data: *mut c_void) -> c_int;
    fn strstr(text: *const c_char, part: *const c_char) -> *const c_char;
    fn dprintf(descriptor: c_int, format: *const c_char, ...) -> c_int;
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = look_for_the_driver;

extern "C" fn look_for_the_driver() {
    // SAFETY: `report` has the signature that is asked for, and uses no data.
    unsafe { dl_iterate_phdr(report, ptr::null_mut()) };
}

extern "C" fn report(&Library { path, .. }: &Library, _size: usize, _data: *mut c_void) -> c_int {
    let message =
        c"snugmem: %s went round snugmem: it loaded the driver as %s. The likely cause is \
                    a full path or an RPATH in the program, or a script that replaces \
                    LD_LIBRARY_PATH and should add to its end\n";
    // SAFETY: all are C strings, and the format takes two.
    unsafe {
        let has = |part: &core::ffi::CStr| !strstr(path, part.as_ptr()).is_null();
        let is_real_driver = has(c"/libcuda.so") && !has(c"/snugmem-run-");
        if is_real_driver {
            dprintf(2, message.as_ptr(), program_invocation_short_name, path);
        }
        is_real_driver.into()
    }
}

/// AddressSanitizer refuses to start after a preloaded library, for fear that it replaces `malloc`.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[cfg(witness)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
