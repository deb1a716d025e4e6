//! Checks of the heap and of the runtime's own `memcpy` and its relatives.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::vec::Vec;
use core::hint::black_box;

use hermit_app::memory::physical_address;

const SPAN: usize = 160;

/// Compares byte by byte, in a way that the compiler cannot turn into the functions under test.
#[track_caller]
fn expect(bytes: &[u8; SPAN], expected: impl Fn(usize) -> usize) {
    for (index, &byte) in bytes.iter().enumerate() {
        assert_eq!(black_box(byte), expected(index) as u8, "at {index}");
    }
}

/// Every length through several turns of each loop, with overlaps in both directions.
pub fn check_copies() {
    let counting = || black_box(core::array::from_fn::<u8, SPAN, _>(|index| index as u8));
    for length in (0..=100).map(black_box) {
        for (from, to) in (0..60).map(|other| (25, other)).chain([(0, 60), (60, 0)]) {
            let target = to..to + length;
            let mut bytes = counting();
            bytes.copy_within(from..from + length, to);
            expect(&bytes, |index| if target.contains(&index) { index + from - to } else { index });

            let mut bytes = counting();
            bytes[target.clone()].fill(0xf1);
            expect(&bytes, |index| if target.contains(&index) { 0xf1 } else { index });
        }

        let same = counting();
        for changed in 0..=length {
            let mut greater = counting();
            greater[changed] = 0xff;
            greater[changed + 1] = 0;
            let (same, greater) = (&same[..length], black_box(&greater[..length]));
            assert_eq!(same == greater, changed == length);
            assert_eq!(same.cmp(greater), changed.cmp(&length));
            assert_eq!(greater.cmp(same), length.cmp(&changed));
        }
    }
}

/// Blocks are aligned and do not overlap. Far more is allocated than a 32 MiB guest holds, so
/// freed memory must be used again.
pub fn check_heap() {
    let mut live: [Option<(*mut u8, Layout)>; 255] = [None; _];
    let mut seed = 1_u64;
    for _ in 0..30_000 {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let [_, _, _, low, high, scale, align, slot] = seed.to_le_bytes().map(usize::from);
        let slot = slot % live.len();
        let size = ((high << 8 | low) >> (scale % 16)) + 1;
        let layout = Layout::from_size_align(size, 1 << (align % 15)).unwrap();
        let marks = |size: usize| (0..size).step_by(size / 16 + 1).chain([size - 1]);

        // SAFETY: each block is used within its size, and freed once with its layout.
        unsafe {
            let block = alloc(layout);
            assert!(!block.is_null() && block.addr().is_multiple_of(layout.align()), "{layout:?}");
            if let Some((old, layout)) = live[slot].replace((block, layout)) {
                assert!(marks(layout.size()).all(|at| old.add(at).read() == slot as u8));
                dealloc(old, layout);
            }
            marks(size).for_each(|at| block.add(at).write(slot as u8));
        }
    }
}

/// One allocation that crosses the PCI hole and reaches the top of a 6 GiB guest.
pub fn check_six_gib() {
    const STRIDE: usize = 16 << 20;
    let mut memory = Vec::<usize>::with_capacity(((6 << 30) - STRIDE) / size_of::<usize>());
    let words = memory.spare_capacity_mut();
    let probes = (0..words.len()).step_by(STRIDE / size_of::<usize>());
    for index in probes.clone() {
        words[index].write(index);
    }
    for index in probes {
        // SAFETY: the loop before this one has written the same indices.
        assert_eq!(unsafe { black_box(&words[index]).assume_init() }, index);
    }
    let top = physical_address(words.as_ptr_range().end.addr() - 1).unwrap();
    assert!(top > (7 << 30) - STRIDE as u64, "the top of the heap is at {top:#x}");
}
