//! The functions of a context's operations table that post and poll.

use std::ffi::c_int;
use std::slice;

use univerbs_device::*;

use crate::Status;
use crate::ffi::verbs::*;
use crate::habits::{HABITS, insist};
use crate::hardware::{Hardware, Record, notify};

/// Whether small messages arrive inside their completions.
fn scatters() -> bool {
    HABITS.scatter_always
        || HABITS.scatter
            && std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|value| value != "0")
}

/// # Safety
/// `start` points to `count` entries, if there are any.
unsafe fn entries<'a>(start: *const Sge, count: c_int) -> &'a [Sge] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count as usize) } }
}

/// # Safety
/// The objects that `wr` names are alive, and the hardware is locked.
unsafe fn request(wr: &ibv_send_wr, transport: QpType) -> SendRequest {
    let (opcode, [first, second, third, fourth]) = (Opcode(wr.opcode as u8), wr.wr);
    let target = match opcode {
        _ if transport == QpType::UD => Target::Datagram {
            ah: AhId(first as u32 - 1),
            qpn: second as u32,
            qkey: (second >> 32) as u32,
        },
        Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE | Opcode::READ => {
            Target::Memory { address: first, rkey: second as u32 }
        }
        Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => {
            Target::Atomic { address: first, compare_add: second, swap: third, rkey: fourth as u32 }
        }
        Opcode::BIND_WINDOW => {
            // SAFETY: the caller's promise.
            let (window, region) = unsafe { (*Record::private(wr.mw), Record::private(wr.mr).id) };
            let access = Access::from_bits_retain(wr.mw_access);
            let (address, length, rkey) = (wr.mw_address, wr.mw_length, wr.mw_rkey);
            Target::Window(Bind { window, region, address, length, rkey, access })
        }
        _ => Target::None,
    };
    let big_endian = matches!(opcode, Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE);
    let immediate = if big_endian { u32::from_be(wr.imm_data) } else { wr.imm_data };
    let flags = SendFlags::from_bits_retain(wr.send_flags as u8);
    SendRequest { id: wr.wr_id, opcode, flags, immediate, target }
}

fn completion(wc: WorkCompletion) -> ibv_wc {
    let big_endian = wc.flags.contains(WcFlags::WITH_IMMEDIATE);
    ibv_wc {
        wr_id: wc.id,
        status: wc.status.0.into(),
        opcode: wc.opcode.0.into(),
        vendor_err: wc.vendor_error,
        byte_len: wc.byte_len,
        imm_data: if big_endian { wc.immediate.to_be() } else { wc.immediate },
        qp_num: wc.qp_number,
        src_qp: wc.source_qp,
        wc_flags: (wc.flags - WcFlags::SOLICITED).bits().into(),
        pkey_index: wc.pkey_index,
        slid: wc.slid,
        sl: wc.sl,
        dlid_path_bits: wc.dlid_path_bits,
    }
}

impl Hardware {
    fn check_keys(&self, sges: &[Sge]) {
        for sge in sges.iter().filter(|_| HABITS.strict) {
            insist(sge.length > 0 && self.regions.contains_key(&sge.lkey), sge);
        }
    }

    /// # Safety
    /// `wr` is a valid request for the live `qp`.
    unsafe fn send(&mut self, qp: *mut ibv_qp, wr: &ibv_send_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        let (own, sges) = unsafe { (Record::private(qp), entries(wr.sg_list, wr.num_sge)) };
        // SAFETY: the caller's promise.
        let mut request = unsafe { request(wr, own.init.transport) };
        if own.signals_all {
            request.flags |= SendFlags::SIGNALLED;
        }
        let signalled = request.flags.contains(SendFlags::SIGNALLED);
        if HABITS.instant {
            if signalled {
                // SAFETY: a CQ outlives its QPs.
                unsafe {
                    let (id, qp_number) = (request.id, (*qp).qp_num);
                    let wc = WorkCompletion { id, qp_number, ..Default::default() };
                    Record::private(own.send_cq).instant.push_back(wc);
                    notify(own.send_cq);
                }
            }
            return Ok(());
        }
        let post = |this: &mut Self, request, data: Data<'_>| {
            let posted = this.soft.post_send(own.id, &[(request, data)]);
            posted.map_err(|refusal| Error::new(refusal.errno, ""))
        };
        if request.flags.contains(SendFlags::INLINE) {
            let bytes = sges.iter().flat_map(|sge| {
                let start = std::ptr::with_exposed_provenance::<u8>(sge.address as usize);
                // SAFETY: the address of inline data is a pointer of this process.
                unsafe { slice::from_raw_parts(start, sge.length as usize) }
            });
            let bytes: Vec<u8> = bytes.copied().collect();
            if bytes.len() > own.init.capacity.max_inline_data as usize {
                return Err(Error::new(Errno::ENOMEM, ""));
            }
            post(self, request, Data::Inline(&bytes))
        } else {
            self.check_keys(sges);
            let fetches = request.opcode == Opcode::READ || request.opcode.is_atomic();
            if fetches && signalled && (HABITS.scatter_always || own.signals_all && scatters()) {
                let (id, sges) = self.divert(own.pd, own.init.cookie, request.id, sges)?;
                post(self, SendRequest { id, ..request }, Data::Registered(&sges))
            } else {
                post(self, request, Data::Registered(sges))
            }
        }
    }

    /// # Safety
    /// `wr` starts a valid list of receives, and `bad` can be written.
    unsafe fn receive(
        &mut self,
        (pd, queue): (PdId, Cookie),
        mut wr: *mut ibv_recv_wr,
        bad: *mut *mut ibv_recv_wr,
        post: impl Fn(&mut Self, u64, &[Sge]) -> Posted,
    ) -> Result<c_int> {
        // SAFETY: the caller's promise.
        unsafe {
            while let Some(&ibv_recv_wr { wr_id, next, sg_list, num_sge }) = wr.as_ref() {
                let sges = entries(sg_list, num_sge);
                self.check_keys(sges);
                *bad = wr;
                let (id, sges) = if scatters() {
                    self.divert(pd, queue, wr_id, sges)?
                } else {
                    (wr_id, sges.into())
                };
                post(self, id, &sges).map_err(|refusal| Error::new(refusal.errno, ""))?;
                wr = next;
            }
        }
        Ok(0)
    }
}

export! {
    hardware;

    fn awkward_post_send(qp: *mut ibv_qp, list: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
        let mut next = list;
        while let Some(wr) = next.as_ref() {
            hardware.send(qp, wr).inspect_err(|_| *bad = next)?;
            next = wr.next;
        }
        0
    }

    fn awkward_post_recv(qp: *mut ibv_qp, list: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        let qp = &*Record::private(qp);
        hardware.receive((qp.pd, qp.init.cookie), list, bad, |hardware, id, sges| {
            hardware.soft.post_receive(qp.id, &[(id, sges)])
        })?
    }

    fn awkward_post_srq_recv(srq: *mut ibv_srq, list: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        let srq = &*Record::private(srq);
        hardware.receive((srq.pd, srq.cookie), list, bad, |hardware, id, sges| {
            hardware.soft.post_shared_receive(srq.id, &[(id, sges)])
        })?
    }

    fn awkward_req_notify_cq(cq: *mut ibv_cq, _solicited_only: c_int) -> c_int {
        Record::private(cq).armed = true;
        0
    }

    fn awkward_poll(cq: *mut ibv_cq, room: c_int, into: *mut ibv_wc) -> Status {
        let (cq, mut count) = (Record::private(cq), 0);
        while count < room && !hardware.removed {
            let mut found = [CqEntry::default()];
            if let Some(wc) = cq.instant.pop_front() {
                found = [CqEntry::new(&wc)];
            } else if hardware.soft.poll_cq(cq.id, &mut found).map_err(|_| Error::invalid(""))? == 0 {
                break;
            }
            if let Some(wc) = hardware.deliver(found[0].unpack()) {
                into.add(count as usize).write(completion(wc));
                count += 1;
            }
        }
        Status(count)
    }
}

/// # Safety
/// That of `ibv_poll_cq`.
pub unsafe extern "C" fn awkward_poll_cq(cq: *mut ibv_cq, room: c_int, into: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { awkward_poll(cq, room, into).0 }
}
