//! Blocks that other processes on this machine can open.
//!
//! Mapped memory passes between processes as one file descriptor for each page. Keeping them all
//! open would exhaust the process's share, and taking them from another process needs rights that
//! containers withhold. So the owner hands them out on demand, over a socket of its own, to
//! processes of the same user that know the pages' secret. A page stays in place while a block in
//! it is live, and the framework keeps the block live while others use it.

mod receiver;
mod sender;
mod wire;

pub use receiver::Received;
pub(crate) use receiver::{drop_closed, grant_access, unmap_closed};
pub(crate) use sender::revoke;
pub use wire::Ticket;
