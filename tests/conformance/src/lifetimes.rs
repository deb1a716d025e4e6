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

/// Whether a peer can still read at `remote`. Its set-up is made of control verbs.
fn is_registered(rig: &Rig, remote: Remote) -> Result<bool> {
    let cq = rig.context.create_cq(64)?;
    let (a, _b) = rig.pair_of::<RC>([config(&cq), config(&cq)], |_| {})?;
    a.post(Request::read(rig.pd.buffer(1)?, remote))?;
    Ok(cq.wait(TIMEOUT)?.status == WcStatus::SUCCESS)
}

fn hypercalls_in(action: impl FnOnce()) -> u64 {
    let before = counters().hypercalls;
    action();
    counters().hypercalls - before
}

tests! {
    /// Each poll is compared with an empty one, because on the hypercall path all are hypercalls.
    fn no_poll_or_post_destroys_what_was_dropped_while_posted(rig) {
        let (ud, ah) = (rig.datagram_qp(&rig.a)?, rig.pd.create_ah(&rig.port.own_address())?);
        let (shared, region) = (SharedBuffer::from(rig.pd.buffer(1)?), rig.pd.region(1, Access::empty())?);
        let other_ah = rig.pd.create_ah(&rig.port.own_address())?;
        let send_to = |ah| Request::send(()).to(ah, ud.number(), QKEY);
        ud.post(Request::send((&shared, region.slice(..))).to(&ah, ud.number(), QKEY))?;
        let in_a_post = hypercalls_in(|| ud.post(send_to(&other_ah).signalled(false)).unwrap());
        assert_eq!(hypercalls_in(move || drop((shared, region, ah))), 0);

        rig.a.arm(Notify::Any);
        rig.a.wait_event(TIMEOUT)?;
        let in_the_poll = hypercalls_in(|| assert_eq!(rig.a.poll().unwrap().unwrap().status, WcStatus::SUCCESS));
        assert_eq!(in_the_poll, hypercalls_in(|| assert!(rig.a.poll().unwrap().is_none())));
        assert_eq!(hypercalls_in(|| ud.post(send_to(&other_ah)).unwrap()), in_a_post);
        // The next control verb destroys all three.
        assert_eq!(hypercalls_in(|| _ = rig.context.query_port(1)), 4);
    }

    fn a_dropped_region_stays_until_the_last_request_that_names_it(rig) {
        let srq = rig.pd.create_srq(2, 1)?;
        let mut sharing = config(&rig.b);
        sharing.srq = Some(&srq);
        let ((a, b), (to_srq, _with_srq)) = (rig.pair::<RC>()?, rig.pair_of::<RC>([config(&rig.a), sharing], |_| {})?);
        let [first, second] = [(); 2].map(|()| rig.pd.region(1, Access::REMOTE_READ).unwrap());
        let remotes = [first.remote(0), second.remote(0)];
        [&first, &second, &first].into_iter().try_for_each(|region| b.post_receive(0, region.slice(..)))?;
        srq.post_receive(0, first.slice(..))?;
        drop((first, second));

        for (sender, expected) in [(&a, [true, true]), (&a, [true, false]), (&a, [true, false]), (&to_srq, [false, false])] {
            sender.post(Request::send(Inline(&[1])).signalled(false))?;
            succeeds(&rig.b, 0, WcOpcode::RECEIVE);
            assert_eq!([is_registered(rig, remotes[0])?, is_registered(rig, remotes[1])?], expected);
        }
    }

    /// Such a receive would fail, but its key must not pass to other memory while it waits.
    fn a_region_stays_while_another_context_has_it_posted(rig) {
        let other = Rig::new(rig.runtime)?;
        let ((_a, b), region) = (other.pair::<RC>()?, rig.pd.region(1, Access::REMOTE_READ)?);
        let remote = region.remote(0);
        b.post_receive(0, region.slice(..))?;
        drop(region);
        assert!(is_registered(rig, remote)?);
        drop(b);
        assert!(!is_registered(rig, remote)?);
    }

    fn a_region_whose_requests_have_completed_goes_at_once(rig) {
        let ((a, _b), target) = (rig.pair::<RC>()?, rig.pd.region(1, Access::REMOTE_WRITE)?);
        let sources = [(); 2].map(|()| rig.pd.region(1, Access::empty()).unwrap());
        // More changes of region than the queue's record has room for.
        for source in sources.iter().cycle().take(300) {
            a.post(Request::write(source.slice(..), target.remote(0)))?;
            succeeds(&rig.a, 0, WcOpcode::WRITE);
        }
        assert_eq!(hypercalls_in(move || drop(sources)), 2);
    }

    fn binding_a_window_again_lets_its_old_region_go(rig) {
        let ((_a, b), window) = (rig.pair::<RC>()?, rig.pd.alloc_window()?);
        let [old, new] = [(); 2].map(|()| rig.pd.region(8, Access::MW_BIND | Access::REMOTE_READ).unwrap());
        let remote = old.remote(0);
        let bind = |region: &Region| b.post(Request::bind(&window, region, 0..8, Access::REMOTE_READ));
        bind(&old)?;
        drop(old);
        succeeds(&rig.b, 0, WcOpcode::BIND_WINDOW);
        let in_a_post = hypercalls_in(|| b.post(Request::invalidate(&window).signalled(false)).unwrap());
        assert_eq!(hypercalls_in(|| bind(&new).unwrap()), in_a_post);
        assert!(is_registered(rig, remote)?);
        succeeds(&rig.b, 0, WcOpcode::BIND_WINDOW);
        assert!(!is_registered(rig, remote)?);
    }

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
