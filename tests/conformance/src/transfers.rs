//! Bytes arrive whole, where they should and nowhere else.

use alloc::vec::Vec;

use kernel_verbs::transport::{Connected, Supports};
use kernel_verbs::*;

use crate::rig::*;

/// Around a word, a packet, and the chunks of a long copy.
const SIZES: [usize; 9] = [1, 7, 8, 255, 4095, 4096, 4097, 131_073, 300_000];

fn sends<T: Connected>(rig: &Rig) -> Result<()> {
    let (a, b) = rig.pair::<T>()?;
    for (seed, size) in (0..).zip(SIZES) {
        b.post_receive(2, rig.pd.buffer(size + 3)?)?;
        a.post(Request::send(rig.filled(&pattern(seed, size))?).id(1))?;
        let (sent, mut received) =
            (succeeds(&rig.a, 1, WcOpcode::SEND), succeeds(&rig.b, 2, WcOpcode::RECEIVE));
        assert_eq!(
            (sent.qp_number, received.qp_number, received.byte_len),
            (a.number(), b.number(), size as u32)
        );
        assert!(!received.flags.intersects(WcFlags::WITH_IMMEDIATE | WcFlags::WITH_INVALIDATE));
        assert!(
            received.take_buffer().unwrap()[..] == [pattern(seed, size), [0; 3].into()].concat()
        );
    }
    Ok(())
}

fn writes<T: Connected + Supports<operation::Write>>(rig: &Rig) -> Result<()> {
    let (a, _b) = rig.pair::<T>()?;
    for (seed, size) in (0..).zip(SIZES) {
        let target = rig.pd.region(size + 6, Access::REMOTE_WRITE)?;
        a.post(Request::write(rig.filled(&pattern(seed, size))?, target.remote(3)).id(1))?;
        assert!(returns(&rig.a, 1, WcOpcode::WRITE)[..] == pattern(seed, size));
        rig.expect_landing(&target, &[&[0; 3], &pattern(seed, size)[..], &[0; 3]].concat());
    }
    stays_empty(&rig.b);
    Ok(())
}

fn immediates<T: Connected + Supports<operation::Write>>(rig: &Rig) -> Result<()> {
    let ((a, b), target) = (rig.pair::<T>()?, rig.pd.region(5000, Access::REMOTE_WRITE)?);
    b.post_receive(1, rig.pd.buffer(8)?)?;
    b.post_receive(2, rig.pd.buffer(8)?)?;
    a.post(Request::send(Inline(b"hi")).immediate(0x0102_0304).signalled(false))?;
    a.post(
        Request::write(rig.filled(&pattern(1, 5000))?, target.remote(0)).immediate(0xfffe_fdfc),
    )?;
    for (id, opcode, immediate, length) in [
        (1, WcOpcode::RECEIVE, 0x0102_0304, 2),
        (2, WcOpcode::RECEIVE_WRITE_IMMEDIATE, 0xfffe_fdfc, 5000),
    ] {
        let mut received = succeeds(&rig.b, id, opcode);
        assert!(received.flags.contains(WcFlags::WITH_IMMEDIATE));
        assert_eq!((received.immediate, received.byte_len), (immediate, length));
        assert_eq!(received.take_buffer().unwrap()[..2], *if id == 1 { b"hi" } else { b"\0\0" });
    }
    assert!(contents(&target) == pattern(1, 5000));
    Ok(())
}

/// Every verb, between `local` and `remote`.
fn all_verbs_on(rig: &Rig, local: &Region, remote: &Region) -> Result<()> {
    let ((a, b), size) = (rig.pair::<RC>()?, local.len());
    local.write(0, &pattern(1, size));
    a.post(Request::write(local.slice(..), remote.remote(0)))?;
    succeeds(&rig.a, 0, WcOpcode::WRITE);
    assert!(contents(remote) == pattern(1, size));
    remote.write(0, &pattern(2, size));
    a.post(Request::read(local.slice(..), remote.remote(0)))?;
    succeeds(&rig.a, 0, WcOpcode::READ);
    assert!(contents(local) == pattern(2, size));
    local.write(0, &pattern(3, size));
    b.post_receive(0, remote.slice(..))?;
    a.post(Request::send(local.slice(..)).signalled(false))?;
    succeeds(&rig.b, 0, WcOpcode::RECEIVE);
    assert!(contents(remote) == pattern(3, size));
    let word = size - 8 - remote.remote(size).address as usize % 8;
    remote.store_u64(word, 40);
    a.post(Request::fetch_add(rig.pd.buffer(8)?, remote.remote(word), 2))?;
    assert_eq!(
        (&returns(&rig.a, 0, WcOpcode::FETCH_ADD)[..], remote.load_u64(word)),
        (&40_u64.to_ne_bytes()[..], 42)
    );
    Ok(())
}

tests! {
    fn rc_send(rig) { sends::<RC>(rig)?; }
    fn uc_send(rig) { sends::<UC>(rig)?; }
    fn rc_write(rig) { writes::<RC>(rig)?; }
    fn uc_write(rig) { writes::<UC>(rig)?; }
    fn rc_immediate_data(rig) { immediates::<RC>(rig)?; }
    fn uc_immediate_data(rig) { immediates::<UC>(rig)?; }

    fn read(rig) {
        let (a, _b) = rig.pair::<RC>()?;
        for (seed, size) in (0..).zip(SIZES) {
            let source = rig.pd.region(size + 1, Access::REMOTE_READ)?;
            source.write(1, &pattern(seed, size));
            a.post(Request::read(rig.pd.buffer(size)?, source.remote(1)).id(7))?;
            let mut done = succeeds(&rig.a, 7, WcOpcode::READ);
            assert!(done.byte_len as usize == size && done.take_buffer().unwrap()[..] == pattern(seed, size));
        }
    }

    fn atomics(rig) {
        let ((a, _b), words) = (rig.pair::<RC>()?, rig.pd.region(24, Access::REMOTE_ATOMIC)?);
        words.store_u64(8, u64::MAX - 1);
        a.post(Request::fetch_add(rig.pd.buffer(8)?, words.remote(8), 5))?;
        a.post(Request::compare_swap(rig.pd.buffer(8)?, words.remote(8), 4, 100))?;
        a.post(Request::compare_swap(rig.pd.buffer(8)?, words.remote(8), 3, 1 << 40))?;
        for (opcode, old) in [(WcOpcode::FETCH_ADD, u64::MAX - 1), (WcOpcode::COMPARE_SWAP, 3), (WcOpcode::COMPARE_SWAP, 3)] {
            assert_eq!(returns(&rig.a, 0, opcode)[..], old.to_ne_bytes());
        }
        assert_eq!([0, 8, 16].map(|offset| words.load_u64(offset)), [0, 1 << 40, 0]);
        assert_eq!([words.fetch_add(0, 2), words.compare_swap(0, 2, 9), words.compare_swap(0, 2, 7)], [0, 2, 9]);
    }

    fn inline_data_is_copied_at_the_post(rig) {
        let (a, b) = rig.pair::<RC>()?;
        for size in [0, 1, 8, 31, 32, 33, 88, 89, 256] {
            let mut bytes = pattern(9, size);
            a.post(Request::send(Inline(&bytes)))?;
            bytes.fill(0);
            b.post_receive(0, rig.pd.buffer(size)?)?;
            assert_eq!(returns(&rig.b, 0, WcOpcode::RECEIVE)[..], pattern(9, size));
            succeeds(&rig.a, 0, WcOpcode::SEND);
        }
    }

    fn scatter_and_gather(rig) {
        let ((a, b), message) = (rig.pair::<RC>()?, pattern(5, 150_000));
        let (shared, region) = (SharedBuffer::from(rig.filled(&message)?), rig.pd.region(150_000, Access::REMOTE)?);
        region.write(0, &message);
        let pieces = || Ok::<_, Error>([rig.pd.buffer(1)?, rig.pd.buffer(140_000)?, rig.pd.buffer(0)?, rig.pd.buffer(9_999)?]);
        let joined = |buffers: Buffers| buffers.into_iter().map(|buffer| buffer.to_vec()).collect::<Vec<_>>().concat();

        b.post_receive(0, pieces()?)?;
        a.post(Request::send((rig.filled(&message[..10])?, shared.slice(10..5000), region.slice(5000..))))?;
        assert!(joined(succeeds(&rig.b, 0, WcOpcode::RECEIVE).take_buffers()) == message);
        assert_eq!(returns(&rig.a, 0, WcOpcode::SEND).len(), 10);
        a.post(Request::read(pieces()?.into_iter().collect::<Buffers>(), region.remote(0)))?;
        assert!(joined(succeeds(&rig.a, 0, WcOpcode::READ).take_buffers()) == message);
        a.post(Request::write([shared.slice(100..), shared.slice(..100)], region.remote(0)))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        assert!(contents(&region) == [&message[100..], &message[..100]].concat());
    }

    fn empty_messages_need_no_memory_and_no_key(rig) {
        let ((a, b), nowhere) = (rig.pair::<RC>()?, Remote::default());
        b.post_receive(1, ())?;
        b.post_receive(2, ())?;
        a.post(Request::send(()))?;
        a.post(Request::write((), nowhere))?;
        a.post(Request::read((), nowhere))?;
        a.post(Request::write((), nowhere).immediate(7))?;
        for opcode in [WcOpcode::SEND, WcOpcode::WRITE, WcOpcode::READ, WcOpcode::WRITE] {
            succeeds(&rig.a, 0, opcode);
        }
        assert_eq!(succeeds(&rig.b, 1, WcOpcode::RECEIVE).byte_len, 0);
        assert_eq!(succeeds(&rig.b, 2, WcOpcode::RECEIVE_WRITE_IMMEDIATE).immediate, 7);
    }

    fn a_fenced_write_sends_what_the_read_before_it_fetched(rig) {
        let ((a, _b), size) = (rig.pair::<RC>()?, 200_000);
        let [source, staging, target] = [(); 3].map(|()| rig.pd.region(size, Access::REMOTE).unwrap());
        source.write(0, &pattern(8, size));
        let mut batch = a.batch();
        batch.post(Request::read(staging.slice(..), source.remote(0)).signalled(false))?;
        batch.post(Request::write(staging.slice(..), target.remote(0)).fenced())?;
        drop(batch);
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        assert!(contents(&target) == pattern(8, size));
    }

    fn scattered_pages(rig) {
        let [local, remote] = [(); 2].map(|()| &mut (rig.runtime.scattered)(300_000)[1001..]);
        all_verbs_on(rig, &rig.pd.region_in(local, Access::empty())?, &rig.pd.region_in(remote, Access::REMOTE)?)?;
    }

    fn the_largest_message(rig) {
        all_verbs_on(rig, &rig.pd.region(1 << 21, Access::empty())?, &rig.pd.region(1 << 21, Access::REMOTE)?)?;
    }

    fn two_contexts_reach_each_other(rig) {
        let other = Rig::new(rig.runtime)?;
        let (a, b) = rig.join::<RC>(rig.new_qp(&config(&rig.a))?, other.new_qp(&config(&other.b))?, |_| {})?;
        b.post_receive(0, other.pd.buffer(4)?)?;
        a.post(Request::send(Inline(b"ping")))?;
        assert_eq!(&returns(&other.b, 0, WcOpcode::RECEIVE)[..], b"ping");
    }
}
