//! Memory windows.

use kernel_verbs::*;

use crate::quirks::Quirk;
use crate::rig::*;

/// Side B has bound bytes 8 to 16 of a region that is otherwise closed to its peer.
struct Bound {
    a: QueuePair<RC>,
    b: QueuePair<RC>,
    window: MemoryWindow,
    region: Region,
    start: Remote,
}

impl Bound {
    fn new(rig: &Rig) -> Result<Self> {
        let ((a, b), window, region) =
            (rig.pair()?, rig.pd.alloc_window()?, rig.pd.region(64, Access::MW_BIND)?);
        let mut bound = Self { a, b, window, region, start: Remote::default() };
        bound.bind(rig).map(|()| bound)
    }

    fn bind(&mut self, rig: &Rig) -> Result<()> {
        self.b.post(Request::bind(&self.window, &self.region, 8..16, Access::REMOTE_WRITE))?;
        succeeds(&rig.b, 0, WcOpcode::BIND_WINDOW);
        assert_ne!(self.window.rkey(), self.start.rkey);
        self.start = Remote { rkey: self.window.rkey(), ..self.region.remote(8) };
        Ok(())
    }

    #[track_caller]
    fn write(&self, rig: &Rig, to: Remote, status: WcStatus) -> Result<()> {
        self.region.write(0, &[0; 64]);
        self.a.post(Request::write(Inline(&[1; 8]), to))?;
        completes(&rig.a, 0, status);
        let written = if status == WcStatus::SUCCESS { 0x0101_0101_0101_0101 } else { 0 };
        assert_eq!([0, 8, 16].map(|offset| self.region.load_u64(offset)), [0, written, 0]);
        Ok(())
    }
}

const DENIED: WcStatus = WcStatus::REMOTE_ACCESS_ERROR;

tests! {
    fn a_window_grants_only_its_range_access_and_qp(rig) {
        let bound = Bound::new(rig)?;
        bound.write(rig, bound.start, WcStatus::SUCCESS)?;
        if !rig.has(Quirk::WindowRangeIsNotChecked) {
            bound.write(rig, bound.start.offset(1), DENIED)?;
        }
        let bound = Bound::new(rig)?;
        bound.a.post(Request::read(rig.pd.buffer(8)?, bound.start))?;
        completes(&rig.a, 0, DENIED);
        let (bound, (a, _b)) = (Bound::new(rig)?, rig.pair::<RC>()?);
        let bound = Bound { a, ..bound };
        bound.write(rig, bound.start, DENIED)?;
    }

    fn a_local_invalidation_takes_the_key_back(rig) {
        let mut bound = Bound::new(rig)?;
        let old = bound.start;
        bound.b.post(Request::invalidate(&bound.window))?;
        succeeds(&rig.b, 0, WcOpcode::LOCAL_INVALIDATE);
        bound.bind(rig)?;
        bound.write(rig, bound.start, WcStatus::SUCCESS)?;
        bound.write(rig, old, DENIED)?;
    }

    fn a_send_can_invalidate_the_window(rig) {
        let bound = Bound::new(rig)?;
        bound.b.post_receive(0, ())?;
        bound.a.post(Request::send(()).invalidating(bound.start.rkey))?;
        let wc = succeeds(&rig.b, 0, WcOpcode::RECEIVE);
        let named = wc.flags.contains(WcFlags::WITH_INVALIDATE).then_some(wc.immediate);
        assert_eq!(named, rig.unless(Quirk::InvalidationIsNotFlagged, Some(bound.start.rkey), None));
        succeeds(&rig.a, 0, WcOpcode::SEND);
        bound.write(rig, bound.start, DENIED)?;
    }

    fn a_bad_bind_fails(rig) {
        for (access, range) in [(Access::REMOTE_WRITE, 0..8), (Access::MW_BIND, 60..68)] {
            let ((_a, b), window, region) = (rig.pair::<RC>()?, rig.pd.alloc_window()?, rig.pd.region(64, access)?);
            b.post(Request::bind(&window, &region, range, Access::REMOTE_READ))?;
            completes(&rig.b, 0, WcStatus::WINDOW_BIND_ERROR);
        }
        let bound = Bound::new(rig)?;
        bound.b.post(Request::bind(&bound.window, &bound.region, 0..8, Access::REMOTE_READ))?;
        completes(&rig.b, 0, WcStatus::WINDOW_BIND_ERROR);
    }

    fn a_qp_can_be_destroyed_under_its_window(rig) {
        let Bound { b, window, region, .. } = Bound::new(rig)?;
        b.destroy()?;
        if rig.has(Quirk::WindowsGoWithTheirQp) {
            let (_a, b) = rig.pair::<RC>()?;
            b.post(Request::bind(&window, &region, 0..8, Access::REMOTE_READ))?;
            completes(&rig.b, 0, WcStatus::LOCAL_QP_OPERATION_ERROR);
        }
    }

    fn a_window_keeps_its_region_alive(rig) {
        let Bound { a, b: _b, window, region, start } = Bound::new(rig)?;
        drop(region);
        a.post(Request::write(Inline(&[1]), start))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        drop(window);
        a.post(Request::write(Inline(&[1]), start))?;
        completes(&rig.a, 0, DENIED);
    }
}
