//! Swap: the blocks that the next work uses are on the device, and others may be on the host.
//!
//! Addresses are cut into slots of one size. A gate is told the blocks of each launch, and returns
//! when their slots are mapped. A page is unmapped before it is copied out, and mapped after it has
//! been copied in, so work that the gate was not told of finds the right bytes or faults.
//!
//! | Part | Job | Rules |
//! |---|---|---|
//! | `blocks` | Which block an address lies in | Pure |
//! | `slot`, `table` | Where each slot's contents are, and which pages there are | Pure |
//! | `links` | Which blocks have pointers to which | Pure |
//! | `queues` | How far each stream's launches have come | Pure |
//! | `foresight` | From the launches so far, when each slot is next used | Pure |
//! | `policy` | What to fetch, and what to evict | Pure. It only reads, and returns a plan |
//! | `state` | Those that the lock guards, and the gate's changes to them | Pure |
//! | `backlog` | Changes to the state that can wait, since they need only mapped slots | Pure |
//! | `watch` | The addresses whose launches cannot wait | Pure |
//! | `memory` | The driver's ranges and pages, by number | |
//! | `replanner` | When to plan again | Never plans with the lock held |
//! | `fences` | Asks the device how far launches have come | Never holds the lock in a call |
//! | `mover` | Carries out a plan, one driver call at a time | The same |
//! | `threads` | The locks, the two threads, and all waiting | No policy |
//! | `gate`, `pager` | What a launch calls, and what the pool does | |

#![forbid(unsafe_code)]

mod backlog;
mod blocks;
mod fences;
mod foresight;
mod gate;
mod links;
mod memory;
mod mover;
mod pager;
#[cfg(all(test, feature = "sim"))]
mod pauses;
mod policy;
mod queues;
mod replanner;
mod slot;
mod state;
mod table;
mod threads;
mod watch;

pub use gate::{Gate, Launch, Pass};
pub(crate) use pager::Pager;
pub(crate) use table::Footing;
pub use threads::Clock;
pub(crate) use threads::Setup;

pub(crate) type Map<K, V> = hashbrown::HashMap<K, V, rustc_hash::FxBuildHasher>;
pub(crate) type Set<K> = hashbrown::HashSet<K, rustc_hash::FxBuildHasher>;

/// Smaller blocks never leave the device.
pub const LEAST_SWAPPED: u64 = 1 << 20;

/// Time, as the policy knows it: the bytes that launches have named, and [`LAUNCH_WORK`] for each.
/// Most kernels take about as long as a pass over their blocks does.
type Work = u64;

/// What a device passes over in the time that the host takes for one launch.
const LAUNCH_WORK: Work = 16 << 20;
/// It passes over this many bytes while the bus moves one.
const BUS_WORK: Work = 48;
