//! Tickets, and the socket over which pages pass.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// How a ticket begins, which tells it from the handles of PyTorch's own allocator.
pub const MAGIC: &str = "snugmem-1";
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// All that another process needs to open some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// The name of the owner's socket.
    pub server: u64,
    /// Which of its shares.
    pub share: u64,
    /// What the owner asks for in return.
    pub secret: u64,
    /// The bytes in all the pages, each of which comes with its own size.
    pub bytes: u64,
}

impl Ticket {
    /// The form that PyTorch passes on.
    pub fn to_text(self) -> String {
        let Self {
            server,
            share,
            secret,
            bytes,
        } = self;
        format!("{MAGIC} {server} {share} {secret} {bytes}")
    }

    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let words = str::from_utf8(text)
            .ok()?
            .strip_prefix(MAGIC)?
            .split_whitespace();
        let numbers: Vec<u64> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
        let [server, share, secret, bytes] = numbers[..] else {
            return None;
        };
        Some(Self {
            server,
            share,
            secret,
            bytes,
        })
    }
}

/// Says what it means that the owner's socket is closed. Any other error is this process's own.
pub fn gone(error: io::Error) -> io::Error {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let cause = match error.kind() {
        ConnectionRefused => {
            "its owner has ended, or is in another network namespace, as another container is"
        }
        BrokenPipe | ConnectionReset | UnexpectedEof => {
            "its owner has freed it, has ended, or is another user"
        }
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{cause} ({error})"))
}

/// Sends one page: its descriptor, attached to its size.
pub fn send(socket: &UnixStream, descriptor: &OwnedFd, size: u64) -> io::Result<()> {
    let (mut space, descriptors) = (
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        [descriptor.as_fd()],
    );
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    retry_on_intr(|| {
        net::sendmsg(
            socket,
            &[IoSlice::new(&size.to_le_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )
    })?;
    Ok(())
}

pub fn receive(socket: &UnixStream) -> io::Result<(OwnedFd, u64)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut size = [0; 8];
    let received = retry_on_intr(|| {
        net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut size)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match descriptor {
        Some(descriptor) if received.bytes == size.len() => {
            Ok((descriptor, u64::from_le_bytes(size)))
        }
        // The system drops a descriptor that this process has no room for.
        None if received.bytes > 0 => Err(Errno::MFILE.into()),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

pub fn socket_address(name: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("snugmem-{name:016x}"))
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(u64::from_le_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn a_ticket_is_read_back_and_other_handles_are_not() {
        let ticket = Ticket {
            server: u64::MAX,
            share: 2,
            secret: 3,
            bytes: 4,
        };
        assert_eq!(Ticket::parse(ticket.to_text().as_bytes()), Some(ticket));
        for other in [
            &b"\x01c\xff"[..],
            b"snugmem-1 1 2 3",
            b"snugmem-1 1 2 3 x",
            b"",
        ] {
            assert_eq!(Ticket::parse(other), None);
        }
    }

    #[test]
    fn a_descriptor_that_was_dropped_is_not_blamed_on_the_owner() {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        ours.write_all(&[0; 8]).unwrap();
        drop(ours);
        let error = || receive(&theirs).map_err(gone).unwrap_err();
        assert_eq!(error().raw_os_error(), Some(Errno::MFILE.raw_os_error()));
        assert!(error().to_string().starts_with("its owner has freed it"));
    }

    #[test]
    fn descriptors_arrive_one_by_one_and_then_the_end_does() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        for position in [3, 5] {
            let mut file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
            file.seek_relative(position).unwrap();
            send(&ours, &file.into(), (position as u64) << 32).unwrap();
        }
        drop(ours);
        let position = || {
            let (descriptor, size) = receive(&theirs).unwrap();
            let position = std::fs::File::from(descriptor).stream_position().unwrap();
            assert_eq!(size, position << 32);
            position
        };
        assert_eq!([position(), position()], [3, 5]);
        assert_eq!(
            receive(&theirs).unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
    }
}
