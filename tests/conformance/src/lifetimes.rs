//! Whatever is dropped or forgotten, memory that the device can reach stays out of use.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::any::Any;

use kernel_verbs::*;

use crate::rig::*;

/// Takes whatever memory has just been freed, and marks it.
fn scribble() -> Vec<Vec<u8>> {
    (0..8).map(|_| alloc::vec![0xee; 4096]).collect()
}

/// One of each object, in the order of their making, with requests outstanding.
fn family(rig: &Rig, members: &mut Vec<Box<dyn Any>>, count: usize) -> Result<()> {
    let Rig { context, port, pd, a: cq, .. } = Rig::new(rig.runtime)?;
    let (srq, region, window) =
        (pd.create_srq(2, 1)?, pd.region(8, Access::MW_BIND)?, pd.alloc_window()?);
    let mut sharing = config(&cq);
    sharing.srq = Some(&srq);
    let qp = pd.create_qp::<RC>(&sharing)?.init(&port, Access::REMOTE)?;
    let connection = rig.connection(qp.number());
    let qp = qp.connect(&connection)?;
    srq.post_receive(0, pd.buffer(8)?)?;
    qp.post(Request::bind(&window, &region, 0..8, Access::REMOTE_READ))?;
    qp.post(Request::send(region.slice(..)))?;
    let all: [Box<dyn Any>; 7] = [
        Box::new(context),
        Box::new(pd),
        Box::new(cq),
        Box::new(srq),
        Box::new(region),
        Box::new(window),
        Box::new(qp),
    ];
    members.extend(all.into_iter().take(count));
    Ok(())
}

tests! {
    /// A guest has 16 contexts, so one that failed to close would soon show.
    fn objects_can_be_dropped_in_any_order(rig) {
        let mut members = Vec::new();
        for order in (0..5040).step_by(131) {
            family(rig, &mut members, 7)?;
            let mut choice = order;
            while !members.is_empty() {
                let count = members.len();
                members.remove(choice % count);
                choice /= count;
            }
        }
        for count in 0..7 {
            family(rig, &mut members, count)?;
            members.clear();
        }
        let contexts: Vec<_> = core::iter::from_fn(|| Context::open().ok()).collect();
        assert_eq!(contexts.len(), 15);
        assert!(refused(Context::open(), Errno::EDQUOT).contains("16 contexts"));
    }

    fn a_posted_source_outlives_its_handle(rig) {
        let ((a, b), region) = (rig.pair::<RC>()?, rig.pd.region(4096, Access::empty())?);
        region.write(0, &pattern(2, 4096));
        a.post(Request::send((&SharedBuffer::from(rig.filled(&pattern(1, 4096))?), region.slice(..))))?;
        drop(region);
        let _reused = scribble();
        b.post_receive(0, rig.pd.buffer(8192)?)?;
        assert!(returns(&rig.b, 0, WcOpcode::RECEIVE)[..] == [pattern(1, 4096), pattern(2, 4096)].concat());
    }

    fn a_posted_target_stays_out_of_use_even_if_its_qp_is_forgotten(rig) {
        let ((a, b), region) = (rig.pair::<RC>()?, rig.pd.region(4096, Access::empty())?);
        b.post_receive(0, region.slice(..))?;
        b.post_receive(1, rig.pd.buffer(4096)?)?;
        drop(region);
        let reused = scribble();
        // The batch is never published by its own end, but by the next post.
        let mut batch = a.batch();
        batch.post(Request::send(rig.filled(&[1; 4096])?))?;
        core::mem::forget(batch);
        core::mem::forget(b);
        a.post(Request::send(rig.filled(&[2; 4096])?))?;
        succeeds(&rig.b, 0, WcOpcode::RECEIVE);
        assert!(returns(&rig.b, 1, WcOpcode::RECEIVE)[..] == [2; 4096]);
        assert!(reused.concat().iter().all(|&byte| byte == 0xee));
    }

    fn a_destroyed_qp_returns_its_buffers_and_gives_no_completions(rig) {
        for _ in 0..3 {
            let (a, _b) = rig.pair::<RC>()?;
            a.post_receive(1, rig.pd.buffer(1)?)?;
            a.post(Request::send(rig.pd.buffer(1)?))?;
            a.flush()?;
            assert_eq!(a.destroy()?.len(), 2);
            // This one takes over the old one's place in the guest's tables.
            let (a, _b) = rig.pair::<RC>()?;
            a.post_receive(2, ())?;
            a.post(Request::write((), Remote::default()).id(3))?;
            succeeds(&rig.a, 3, WcOpcode::WRITE);
        }
    }
}
