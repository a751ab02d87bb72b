//! Puts the uses of one buffer in order, across streams and the host.

use alloc::vec::Vec;

use crate::cuda::CudaDevice;
use crate::{Error, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// The streams that may have unfinished work on a buffer.
///
/// Nothing is recorded until the buffer changes hands, so its use on one stream costs no event.
#[derive(Debug)]
pub(super) struct Users {
    writer: Option<Stream>,
    /// Each of these already comes after the writer.
    readers: Vec<Stream>,
}

impl Users {
    pub fn new(writer: Option<Stream>) -> Self {
        let readers = Vec::new();
        Self { writer, readers }
    }

    /// Makes the next work on `stream` come after the work that it conflicts with.
    pub fn admit(
        &mut self,
        device: &CudaDevice,
        stream: Stream,
        access: Access,
    ) -> Result<(), Error> {
        if access == Access::Read && self.readers.contains(&stream) {
            return Ok(());
        }
        for rival in self.rivals(access).filter(|&rival| rival != stream) {
            device.order(rival, stream)?;
        }
        match access {
            Access::Read => self.readers.push(stream),
            Access::Write => {
                self.writer = Some(stream);
                self.readers.clear();
            }
        }
        Ok(())
    }

    /// Waits for the work that an access by the host would conflict with.
    pub fn settle(&mut self, device: &CudaDevice, access: Access) -> Result<(), Error> {
        for rival in self.rivals(access) {
            if !device.wait_for(rival)? {
                return Err(Error::Capturing(rival));
            }
        }
        self.writer = None;
        if access == Access::Write {
            self.readers.clear();
        }
        Ok(())
    }

    fn rivals(&self, access: Access) -> impl Iterator<Item = Stream> {
        let readers = self.readers.iter().filter(move |_| access == Access::Write);
        self.writer.iter().chain(readers).copied()
    }
}
