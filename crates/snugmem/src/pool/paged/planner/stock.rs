//! The idle pages that one request may borrow, by size.

use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Range;

use crate::pool::paged::pages::{Idle, Location, PageId};

/// Each survey of a place starts with the whole stock, and takes from it.
#[derive(Debug, Default)]
pub(super) struct Stock {
    pages: Vec<Idle>,
    /// The largest pages first.
    shelves: Vec<Shelf>,
    /// By page, the number of the last survey that took it.
    taken_in: Vec<u64>,
    surveys: u64,
}

/// The pages of one size and location, as a range of the stock's.
#[derive(Debug)]
struct Shelf {
    location: Location,
    granules: usize,
    pages: Range<usize>,
    /// This survey has taken all the pages before this one.
    next: usize,
}

impl Stock {
    pub(super) fn refill(&mut self, idle: Vec<Idle>) {
        self.pages = idle;
        self.pages
            .sort_unstable_by_key(|idle| (idle.location, Reverse(idle.granules), idle.turn));
        self.shelves.clear();
        let mut next = 0;
        let is_alike = |a: &Idle, b: &Idle| (a.location, a.granules) == (b.location, b.granules);
        for alike in self.pages.chunk_by(is_alike) {
            self.shelves.push(Shelf {
                location: alike[0].location,
                granules: alike[0].granules,
                pages: next..next + alike.len(),
                next,
            });
            next += alike.len();
        }
    }

    pub(super) fn start_survey(&mut self) {
        self.surveys += 1;
        for shelf in &mut self.shelves {
            shelf.next = shelf.pages.start;
        }
    }

    fn is_taken(&self, page: PageId) -> bool {
        self.taken_in.get(page.index()) == Some(&self.surveys)
    }

    /// Takes a certain page, and says whether this survey had not done so already.
    pub(super) fn take(&mut self, page: PageId) -> bool {
        if self.taken_in.len() <= page.index() {
            self.taken_in.resize(page.index() + 1, 0);
        }
        core::mem::replace(&mut self.taken_in[page.index()], self.surveys) != self.surveys
    }

    /// Takes the smallest page whose size in granules is in `sizes`.
    pub(super) fn take_smallest(
        &mut self,
        location: Location,
        sizes: Range<usize>,
    ) -> Option<Idle> {
        let mut shelves = (0..self.shelves.len()).rev();
        shelves.find_map(|shelf| self.take_from(shelf, location, &sizes))
    }

    /// Takes the largest page whose size in granules is in `sizes`.
    pub(super) fn take_largest(&mut self, location: Location, sizes: Range<usize>) -> Option<Idle> {
        (0..self.shelves.len()).find_map(|shelf| self.take_from(shelf, location, &sizes))
    }

    /// The granules in the largest page.
    pub(super) fn largest(&self) -> usize {
        let sizes = self.shelves.iter().map(|shelf| shelf.granules);
        sizes.max().unwrap_or(0)
    }

    /// The granules in the pages that this survey has left.
    pub(super) fn left(&self, location: Location) -> usize {
        let there = self.pages.iter().filter(|idle| idle.location == location);
        let left = there.filter(|idle| !self.is_taken(idle.page));
        left.map(|idle| idle.granules).sum()
    }

    fn take_from(&mut self, at: usize, location: Location, sizes: &Range<usize>) -> Option<Idle> {
        let shelf = &self.shelves[at];
        if shelf.location != location || !sizes.contains(&shelf.granules) {
            return None;
        }
        (shelf.next..shelf.pages.end).find_map(|next| {
            self.shelves[at].next = next + 1;
            let idle = self.pages[next];
            self.take(idle.page).then_some(idle)
        })
    }
}
