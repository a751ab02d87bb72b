//! How a call says no: a status, a message for the thread, and never a panic.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use snugmem::{Error, IoError};

/// How a call went. Later versions may add causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum Status {
    /// It succeeded.
    Ok = 0,
    /// A null pointer, a bad enum value, struct size or setting, or the wrong kind of handle.
    BadArgument = 1,
    /// The alignment is not a power of two, or is more than the resource can give.
    BadAlignment = 2,
    /// There is no room now. Freeing memory could help.
    OutOfMemory = 3,
    /// No allocation of this size can exist, however much is freed.
    TooLarge = 4,
    /// The allocation is another resource's, or has been freed.
    UnknownAllocation = 5,
    /// The allocation was made with another size.
    WrongSize = 6,
    /// The stream is capturing a graph.
    Capturing = 7,
    /// The device or the platform does not offer this.
    Unsupported = 8,
    /// The driver is missing, or there is no such device.
    Unavailable = 9,
    /// The device has failed for good, and its memory is gone.
    DeviceLost = 10,
    /// The driver refused a call for any other reason.
    Driver = 11,
    /// A bug in snugmem, such as a panic.
    Internal = 12,
    /// The resource's tag is asleep.
    Asleep = 13,
}

/// A status with its message.
#[derive(Debug)]
pub(crate) struct Failure {
    pub status: Status,
    message: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }

    pub fn bad_argument(message: impl Into<String>) -> Self {
        Self::new(Status::BadArgument, message)
    }

    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let reason = match payload.downcast::<String>() {
            Ok(text) => *text,
            Err(other) => {
                let text = other.downcast_ref::<&str>().copied();
                // Its destructor could panic too.
                mem::forget(other);
                text.unwrap_or("no reason given").to_owned()
            }
        };
        Self::new(Status::Internal, format!("snugmem panicked: {reason}"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match &error {
            _ if error.is_out_of_memory() => Status::OutOfMemory,
            Error::TooLarge { .. } | Error::Device(IoError::TooLarge { .. }) => Status::TooLarge,
            Error::BadAlignment { .. } => Status::BadAlignment,
            Error::UnknownAllocation | Error::UnknownAddress { .. } => Status::UnknownAllocation,
            Error::WrongSize { .. } => Status::WrongSize,
            Error::BadSetting { .. } | Error::UnknownStream(_) | Error::UnknownTag(_) => {
                Status::BadArgument
            }
            Error::Asleep(_) => Status::Asleep,
            Error::Capturing(_) => Status::Capturing,
            Error::Device(IoError::Unsupported(_)) => Status::Unsupported,
            Error::Device(IoError::Unavailable(_)) => Status::Unavailable,
            Error::Device(IoError::DeviceLost(_)) => Status::DeviceLost,
            Error::Device(_) => Status::Driver,
            _ => Status::Internal,
        };
        Self::new(status, error.to_string())
    }
}

impl From<IoError> for Failure {
    fn from(error: IoError) -> Self {
        Error::Device(error).into()
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function. Every one that can fail or panic goes through here.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(failure)) => report(failure),
        Err(payload) => report(Failure::from_panic(payload)),
    }
}

#[cold]
fn report(failure: Failure) -> Status {
    let message = CString::new(failure.message.replace('\0', " ")).unwrap_or_default();
    // A call from a destructor may come after the thread's variables have gone.
    _ = LAST_ERROR.try_with(|last| last.replace(message));
    failure.status
}

/// Describes this thread's last failure, or is empty. It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;
    use std::{panic, ptr, thread};

    use snugmem::{Allocation, DriverError, MemoryResource, ResourceId};

    use super::*;
    use crate::arguments::Growable;
    use crate::{Resource, snugmem_allocate, snugmem_resource_destroy};

    fn last_error() -> String {
        // SAFETY: the text lasts until this thread's next failure.
        let text = unsafe { CStr::from_ptr(snugmem_last_error()) };
        text.to_str().unwrap().to_owned()
    }

    struct Explosive;

    // SAFETY: it never gives out memory.
    unsafe impl MemoryResource for Explosive {
        const IS_HOST_ACCESSIBLE: bool = false;
        const IS_DEVICE_ACCESSIBLE: bool = false;

        fn allocate(&self, bytes: u64, _: u64) -> Result<Allocation, Error> {
            panic!("asked for\0{bytes}")
        }

        unsafe fn deallocate(&self, _: Allocation, _: u64, _: u64) -> Result<(), Error> {
            Err(Error::UnknownAllocation)
        }

        fn id(&self) -> ResourceId {
            ResourceId::of::<Self>(0)
        }
    }

    impl Drop for Explosive {
        fn drop(&mut self) {
            panic!("dropped");
        }
    }

    #[test]
    fn a_panic_in_a_resource_becomes_a_status() {
        let resource = Box::into_raw(Box::new(Resource::plain(Explosive, None)));
        let mut allocation = crate::Allocation::empty();
        // SAFETY: the handle is alive, and the struct is a local.
        let status = unsafe { snugmem_allocate(resource, 7, 1, ptr::null_mut(), &mut allocation) };
        assert_eq!(status, Status::Internal);
        assert_eq!(last_error(), "snugmem panicked: asked for 7");

        // SAFETY: the handle came from a box, and is not used again.
        unsafe { snugmem_resource_destroy(resource) };
        assert_eq!(last_error(), "snugmem panicked: dropped");
    }

    #[test]
    fn a_payload_that_would_panic_again_is_not_dropped() {
        assert_eq!(guard(|| panic::panic_any(Explosive)), Status::Internal);
    }

    #[test]
    fn the_message_is_the_threads_own_and_outlasts_a_success() {
        let lost = IoError::DeviceLost(DriverError::new("unplugged"));
        assert_eq!(guard(|| Err(lost.into())), Status::DeviceLost);
        assert_eq!(guard(|| Ok(())), Status::Ok);
        assert_eq!(thread::spawn(last_error).join().unwrap(), "");
        assert_eq!(last_error(), "the device was lost: unplugged");
    }
}
