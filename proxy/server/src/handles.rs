//! Tables whose handles carry a generation, so that a stale one names nothing.

use std::collections::VecDeque;

use kernel_verbs_abi::Handle;

pub(crate) const INDEX_BITS: u32 = 20;
pub(crate) const MAX_HANDLES: u32 = 1 << INDEX_BITS;

pub(crate) fn index_of(handle: Handle) -> u32 {
    handle.bits % MAX_HANDLES
}

pub(crate) struct Handles<T> {
    entries: Vec<(Handle, Option<T>)>,
    /// First in, first out, so that a generation comes round as late as it can.
    free: VecDeque<u32>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: VecDeque::new() }
    }
}

impl<T> Handles<T> {
    /// The index of the next insertion.
    pub fn next_index(&self) -> u32 {
        self.free.front().copied().unwrap_or(self.entries.len() as u32)
    }

    /// The quotas keep the number of values within [`MAX_HANDLES`].
    pub fn insert(&mut self, value: T) -> Handle {
        let index = self.next_index();
        if self.free.pop_front().is_none() {
            self.entries.push((Handle { bits: index }, None));
        }
        let (handle, place) = &mut self.entries[index as usize];
        // Generation 0 is skipped, so no handle is zero.
        handle.bits = handle.bits.checked_add(MAX_HANDLES).unwrap_or(MAX_HANDLES + index);
        *place = Some(value);
        *handle
    }

    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        self.get_mut(handle)?;
        self.free.push_back(index_of(handle));
        self.entries[index_of(handle) as usize].1.take()
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.entries.get(index_of(handle) as usize).filter(|entry| entry.0 == handle)?.1.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.at(index_of(handle)).filter(|entry| entry.0 == handle).map(|entry| entry.1)
    }

    /// The value at an index, whatever its generation.
    #[inline(always)]
    pub fn at(&mut self, index: u32) -> Option<(Handle, &mut T)> {
        let (handle, value) = self.entries.get_mut(index as usize)?;
        Some((*handle, value.as_mut()?))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.entries.iter().filter_map(|(handle, value)| Some((*handle, value.as_ref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_handle_names_nothing_and_no_handle_is_zero() {
        let mut table = Handles::default();
        let mut stale = Handle::NONE;
        for round in 0..10_000 {
            let handle = table.insert(round);
            assert_ne!(handle, Handle::NONE);
            assert_eq!(table.get(stale).copied().or(table.remove(stale)), None);
            assert_eq!(table.remove(handle), Some(round));
            stale = handle;
        }
    }
}
