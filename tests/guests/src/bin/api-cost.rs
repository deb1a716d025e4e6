//! For `qemu/compare`: times a WRITE with its completion, and prints two ratios. The first is of the
//! safe API to the raw layer, and the second of the time with 1,000 idle QPs and CQs to that without.
#![no_std]
#![no_main]
#![allow(unsafe_code)]

extern crate alloc;

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::*;

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(10);

#[inline(never)]
fn ticks(mut round_trip: impl FnMut() -> Result<()>) -> Result<f64> {
    perftest::placement::start_on_a_page();
    let began = Instant::now();
    for _ in 0..2000 {
        round_trip()?;
    }
    Ok((Instant::now().ticks() - began.ticks()) as f64)
}

fn median(count: usize, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut values = (0..count).map(|_| measure()).collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    Ok(values[count / 2])
}

fn looped(pd: &ProtectionDomain, port: &Port) -> Result<(QueuePair<RC>, CompletionQueue)> {
    let cq = pd.context().create_cq(64)?;
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(port, Access::REMOTE_WRITE)?;
    let itself = Connection::new(port, port.own_address(), qp.number());
    Ok((qp.connect(&itself)?, cq))
}

/// A raw QP with the attributes of `model`.
fn looped_raw(
    pd: &ProtectionDomain,
    model: &QueuePair<RC>,
) -> Result<(raw::QueuePair, raw::CompletionQueue)> {
    use QpAttrMask as Mask;
    let cq = raw::CompletionQueue::create(pd.context(), 64)?;
    let qp = raw::QueuePair::create(pd, &raw::QpInit::new(QpType::RC, &cq, model.capacity()))?;
    let attr = QpAttr { dest_qpn: qp.number(), ..model.query()? };
    let path = Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
    let retries = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY;
    for (state, mask) in [
        (QpState::INIT, Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS),
        (QpState::RTR, path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
        (QpState::RTS, retries | Mask::SQ_PSN | Mask::MAX_RD_ATOMIC),
    ] {
        qp.modify(&QpAttr { state, ..attr }, mask | Mask::STATE)?;
    }
    Ok((qp, cq))
}

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, pd) = (context.port(1)?, context.alloc_pd()?);
    let (region, (qp, cq)) = (pd.region(8, Access::REMOTE_WRITE)?, looped(&pd, &port)?);
    let (raw_qp, raw_cq) = looped_raw(&pd, &qp)?;
    let (to, mut buffer) = (region.remote(0), Some(pd.buffer(2)?));
    // SAFETY: the memory is leaked, and no reference to it is kept.
    let memory = unsafe {
        raw::MemoryRegion::register(&pd, alloc::vec![0; 2].leak().as_mut_ptr(), 2, Access::empty())
    }?;

    let mut safely = || {
        qp.post(Request::write(buffer.take().expect("it has come back"), to))?;
        buffer = cq.wait(TIMEOUT)?.check()?.take_buffer();
        Ok(())
    };
    let rawly = || {
        let (sges, mut wc) = ([memory.sge(0, 2)], [WorkCompletion::default()]);
        let mut request = raw::SendWr::new(Opcode::WRITE, raw::Data::Registered(&sges));
        (request.target, request.flags) = (raw::Target::Memory(to), SendFlags::SIGNALLED);
        // SAFETY: nothing refers to either memory.
        unsafe { raw_qp.post_send(&[request]) }?;
        context.wait_until(
            Wake::COMPLETION,
            TIMEOUT,
            #[inline(always)]
            || match raw_cq.poll(&mut wc) {
                Ok(0) => None,
                outcome => Some(outcome),
            },
        )??;
        assert!(wc[0].status == WcStatus::SUCCESS);
        Ok(())
    };
    let safe_to_raw = median(101, || Ok(ticks(&mut safely)? / ticks(rawly)?))?;

    let crowded_to_alone = median(5, || {
        let alone = median(11, || ticks(&mut safely))?;
        let _idle = (0..1000).map(|_| looped(&pd, &port)).collect::<Result<Vec<_>>>()?;
        Ok(median(11, || ticks(&mut safely))? / alone)
    })?;
    hermit_app::println!("{safe_to_raw} {crowded_to_alone}");
    Ok(())
}
