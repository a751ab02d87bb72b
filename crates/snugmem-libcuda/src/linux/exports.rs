//! The symbols of the shared library, and `cuGetProcAddress`, by which most programs find them.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use snugmem_runtime::{Options, reports};

use super::driver::{Outcome, Status, ask, call_real};
use super::hooks::{self, HOOKS, is_per_thread};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;

/// Gives the hook of a name, or null.
type Provider = unsafe extern "C" fn(name: *const c_char) -> *const c_void;

/// The Python package's provider, or `None` if the pool is this library's own.
static PROVIDER: OnceLock<Option<Provider>> = OnceLock::new();

/// Defines the symbol `$name`, which passes its calls to the hook of the process's one pool.
macro_rules! export {
    ($name:ident($($argument:ident: $kind:ty),*)) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> Status {
            type Function = unsafe extern "C" fn($($kind),*) -> Status;
            static HOOK: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
            // SAFETY: a hook has the signature of its name, and the arguments are the program's.
            unsafe { HOOK.get_or_init(|| crate::linux::exports::bind(stringify!($name)))($($argument),*) }
        }
    };
}
pub(super) use export;

/// # Safety
///
/// `F` is the type of a pointer to the function `name`, which has a hook.
#[cold]
pub unsafe fn bind<F>(name: &str) -> F {
    let c_name = CString::new(name).unwrap_or_default();
    let address = match PROVIDER.get_or_init(choose_provider) {
        // SAFETY: the name is a C string.
        Some(provider) => match unsafe { provider(c_name.as_ptr()) } {
            // A package of another version may lack it.
            hook if hook.is_null() => snugmem::cuda::internal::installed_function(name),
            hook => hook,
        },
        None => ptr::null(),
    };
    let address = if address.is_null() {
        hooks::hook(&c_name)
    } else {
        address
    };
    // SAFETY: the caller's promise.
    unsafe { mem::transmute_copy(&address) }
}

fn choose_provider() -> Option<Provider> {
    // SAFETY: only the Python package has this symbol, with that type. Null stands for `None`.
    let provider = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"snugmem_python_hook".as_ptr());
        // The failure must not be left for the program's next `dlerror` to find.
        libc::dlerror();
        mem::transmute::<*mut c_void, Option<Provider>>(symbol)
    };
    if provider.is_none() {
        // `run` has checked them, but the job may have changed them since.
        let (options, bad) = Options::resolve(|_| None);
        bad.iter()
            .for_each(|bad| reports::say(format_args!("ignoring the {bad}")));
        if let Err(error) = reports::start(&options) {
            reports::say(format_args!("there will be no trace: {error}"));
        }
    }
    provider
}

/// Whether this library has a pool of its own. The symbol also tells it from the real driver.
#[unsafe(no_mangle)]
extern "C" fn snugmem_stand_in_is_serving() -> bool {
    matches!(PROVIDER.get(), Some(None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
) -> Status {
    // SAFETY: the signature is the driver's, and the arguments are the program's.
    unsafe {
        let real = call_real!(cuGetProcAddress(name: *const c_char, function: *mut usize, version: i32, flags: u64));
        substitute(real, name, function, version, flags)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
    found: usize,
) -> Status {
    // SAFETY: the signature is the driver's, and the arguments are the program's.
    unsafe {
        let real = call_real!(cuGetProcAddress_v2(name: *const c_char, function: *mut usize, version: i32, flags: u64, found: usize));
        substitute(real, name, function, version, flags)
    }
}

/// Puts our function in the place of the one that the driver has found, if that is the very one
/// which it gives for a version whose signature we know.
///
/// # Safety
///
/// If the driver took the pointers, they are valid.
unsafe fn substitute(
    real: Outcome,
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
) -> Status {
    if let Err(status) = real {
        return status;
    }
    // SAFETY: the caller's promise.
    let (c_name, found) = unsafe { (CStr::from_ptr(name), &mut *function) };
    let own = [
        ("cuGetProcAddress", 11030, cuGetProcAddress as *const c_void),
        (
            "cuGetProcAddress_v2",
            12000,
            cuGetProcAddress_v2 as *const c_void,
        ),
    ];
    let all = (HOOKS
        .iter()
        .map(|hook| (hook.name, hook.since, hook.export)))
    .chain(own);
    let named = Vec::from_iter(all.filter(|it| base_name(it.0).as_bytes() == c_name.to_bytes()));
    let wants_per_thread = flags & PER_THREAD != 0 && named.iter().any(|it| is_per_thread(it.0));
    let is_known = |&&(name, since, _): &&(&str, i32, _)| {
        is_per_thread(name) == wants_per_thread
            && since <= version
            && look_up(c_name, since, flags) == Ok(*found)
    };
    // Of two versions that the driver serves with one function, the later is what was asked for.
    if let Some((.., export)) = named
        .iter()
        .filter(is_known)
        .max_by_key(|it| it.1)
        .filter(|_| *found != 0)
    {
        *found = export.expose_provenance();
    }
    0
}

fn look_up(name: &CStr, version: i32, flags: u64) -> Outcome<usize> {
    let name = name.as_ptr();
    // SAFETY: the signature is the driver's, and the pointers are to a C string and to a local.
    ask(|function| unsafe {
        call_real!(cuGetProcAddress(name: *const c_char, function: &mut usize, version: i32, flags: u64))
    })
}

/// The name without its version and its kind of stream. The driver's have no other underscore.
fn base_name(name: &str) -> &str {
    name.split('_').next().unwrap_or(name)
}
