//! Pages that pass between processes, as file descriptors.

use alloc::format;
use alloc::vec::Vec;
use core::ptr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::error::refusal;
use super::pages::MappedPage;
use super::{CudaDevice, CudaPage};
use crate::IoError;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`, whose type differs between versions of the bindings.
const DESCRIPTOR: u32 = 1;

impl CudaDevice {
    /// The pages that `bytes` at `address` lie in, or `None` if some are not mapped.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn pages_under(&self, address: u64, bytes: u64) -> Option<Vec<MappedPage>> {
        let (memory, mut pages, mut next) = (self.state.memory(), Vec::new(), address);
        while next < address + bytes {
            let (_, &page) = memory.mapped.range(..=next).next_back()?;
            next = Some(page.address + page.size).filter(|&end| end > next)?;
            pages.push(page);
        }
        Some(pages)
    }

    /// A descriptor of the page that is mapped at `address`, for another process to
    /// [import](Self::import_page). The page's memory stays in use until it is closed.
    ///
    /// A pool keeps a page in place only while a block in it is live.
    ///
    /// # Errors
    ///
    /// When no page is mapped there, or this system cannot share pages.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn export_page(&self, address: u64) -> Result<OwnedFd, IoError> {
        if !self.state.properties.can_export {
            return Err(IoError::Unsupported("sharing pages with other processes"));
        }
        let driver = self.state.context.enter()?;
        let (mut handle, mut descriptor) = (0, -1);
        // SAFETY: the driver only looks the address up, and the other pointer is to a local.
        unsafe {
            driver.cuMemRetainAllocationHandle(
                &mut handle,
                ptr::without_provenance_mut(address as usize),
            )
        }
        .check()?;
        // SAFETY: the handle was just retained, and the pointer is to an `int`, as this type needs.
        let call = unsafe {
            driver.cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0)
        };
        // SAFETY: this gives up the reference that was taken above.
        _ = unsafe { driver.cuMemRelease(handle) };
        call.check()?;
        // SAFETY: the driver has just opened the descriptor, for its caller to close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    /// A page of `size` bytes that another process [exported](Self::export_page), ready to map.
    ///
    /// # Errors
    ///
    /// When the descriptor is not a page's, or the size is not a page's.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn import_page(&self, descriptor: BorrowedFd<'_>, size: u64) -> Result<CudaPage, IoError> {
        self.paged_size(size)?;
        if size > self.state.properties.total_memory {
            return Err(refusal(format!("no page can have {size} bytes")));
        }
        let driver = self.state.context.enter()?;
        let (mut handle, value) = (
            0,
            ptr::without_provenance_mut(descriptor.as_raw_fd() as usize),
        );
        // SAFETY: this type is passed by value in place of a pointer. The other is to a local.
        unsafe { driver.cuMemImportFromShareableHandle(&mut handle, value, DESCRIPTOR) }.check()?;
        Ok(self.adopt_page(handle, size, false))
    }
}
