//! Registered memory. The device goes on using its frames even if the program unmaps it, so those
//! frames must serve nothing else until the registration has ended.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use super::page_table::PAGE_BYTES;

const FRAME_BYTES: u64 = PAGE_BYTES as u64;
/// The states of this many neighbouring frames are kept together.
const GROUP: u64 = 512;
/// In a frame's state: the program has unmapped it. The other bits count its pins.
const UNMAPPED: u32 = 1 << 31;

pub struct Pins {
    /// For each handle, its frames as runs of physical addresses.
    pins: BTreeMap<usize, Vec<Range<u64>>>,
    next_handle: usize,
    states: BTreeMap<u64, Box<[u32; GROUP as usize]>>,
}

/// The group of a frame, and its place there.
fn place_of(frame: u64) -> (u64, usize) {
    (frame / FRAME_BYTES / GROUP, (frame / FRAME_BYTES % GROUP) as usize)
}

impl Pins {
    pub const fn new() -> Self {
        Self { pins: BTreeMap::new(), next_handle: 1, states: BTreeMap::new() }
    }

    fn state(&mut self, frame: u64) -> &mut u32 {
        let (group, place) = place_of(frame);
        &mut self.states.entry(group).or_insert_with(|| Box::new([0; _]))[place]
    }

    /// Pins `frames`, and gives the handle.
    pub fn add(&mut self, frames: impl Iterator<Item = u64>) -> usize {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for frame in frames {
            *self.state(frame) += 1;
            match runs.last_mut() {
                Some(run) if run.end == frame => run.end += FRAME_BYTES,
                _ => runs.push(frame..frame + FRAME_BYTES),
            }
        }
        self.pins.insert(self.next_handle, runs);
        self.next_handle += 1;
        self.next_handle - 1
    }

    /// Ends a pin, and calls `free` with each frame that only this pin has kept.
    pub fn remove(&mut self, handle: usize, mut free: impl FnMut(u64)) -> Option<()> {
        for frame in self.pins.remove(&handle)?.into_iter().flat_map(|run| run.step_by(PAGE_BYTES))
        {
            let state = self.state(frame);
            *state -= 1;
            if *state == UNMAPPED {
                *state = 0;
                free(frame);
            }
        }
        Some(())
    }

    pub fn holds(&self, frame: u64) -> bool {
        let (group, place) = place_of(frame);
        self.states.get(&group).is_some_and(|states| states[place] != 0)
    }

    /// Keeps a pinned frame that the program has unmapped, until its last pin ends.
    pub fn keep(&mut self, frame: u64) {
        *self.state(frame) |= UNMAPPED;
    }
}
