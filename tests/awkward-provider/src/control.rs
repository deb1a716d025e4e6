//! The exported functions of libibverbs.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use univerbs_device::*;

use crate::data_path::*;
use crate::ffi::verbs::*;
use crate::habits::{self, HABITS, LITTLE_INLINE_BYTES, STUCK_BYTES, insist};
use crate::hardware::{Context, Cq, Events, Hardware, Qp, Record, Region, Srq, create};
use crate::{Status, convert, memory};

const IBV_TRANSPORT_UNSPECIFIED: c_int = 4;
const AMAZON: u32 = 0x1d0f;
const HUAWEI: u32 = 0x19e5;
const MELLANOX: u32 = 0x02c9;
/// As on mlx5. It leaves soft0 room for the entry that `scatter` adds.
const MAX_SGE: u32 = 30;
const MAX_INLINE_BYTES: u32 = 828;

static DEVICE: LazyLock<ibv_device> = LazyLock::new(|| {
    let transport_type = match () {
        () if HABITS.iwarp => IBV_TRANSPORT_IWARP,
        () if HABITS.efa => IBV_TRANSPORT_UNSPECIFIED,
        () => IBV_TRANSPORT_IB,
    };
    ibv_device { transport_type, ..Default::default() }
});

fn rounded(wanted: u32) -> u32 {
    if HABITS.round_up && wanted > 0 { wanted.next_power_of_two() } else { wanted }
}

fn device_attr(own: &DeviceAttr) -> ibv_device_attr {
    let DeviceAttr {
        max_mr_size, max_qp, max_qp_wr, max_cq, max_cqe, max_mr, max_pd, max_mw, ..
    } = *own;
    let DeviceAttr {
        max_qp_rd_atom, max_qp_init_rd_atom, max_mcast_grp, max_mcast_qp_attach, ..
    } = *own;
    let DeviceAttr { max_ah, max_srq, max_srq_wr, .. } = *own;
    ibv_device_attr {
        fw_ver: own.firmware,
        node_guid: own.node_guid.to_be(),
        vendor_id: match () {
            () if HABITS.efa => AMAZON,
            () if HABITS.scatter_always => HUAWEI,
            () => MELLANOX,
        },
        device_cap_flags: IBV_DEVICE_MEM_WINDOW_TYPE_2,
        atomic_cap: 1,
        phys_port_cnt: 1,
        max_pkeys: 2,
        max_sge: MAX_SGE,
        max_sge_rd: MAX_SGE,
        max_srq_sge: MAX_SGE,
        max_mr_size,
        max_qp,
        max_qp_wr,
        max_cq,
        max_cqe,
        max_mr,
        max_pd,
        max_mw,
        max_qp_rd_atom,
        max_qp_init_rd_atom,
        max_mcast_grp,
        max_mcast_qp_attach,
        max_ah,
        max_srq,
        max_srq_wr,
        ..Default::default()
    }
}

fn port_attr(own: PortAttr) -> ibv_port_attr {
    let PortAttr { lid, sm_lid, lmc, subnet_timeout, active_width, active_speed, .. } = own;
    ibv_port_attr {
        state: own.state.0.into(),
        max_mtu: own.max_mtu.0.into(),
        active_mtu: own.active_mtu.0.into(),
        gid_tbl_len: own.gid_table_len,
        max_msg_sz: own.max_message_size,
        pkey_tbl_len: own.pkey_table_len,
        phys_state: own.physical_state,
        link_layer: own.link_layer.0,
        flags: if HABITS.grh { IBV_QPF_GRH_REQUIRED } else { 0 },
        lid,
        sm_lid,
        lmc,
        subnet_timeout,
        active_width,
        active_speed,
        ..Default::default()
    }
}

fn check_attributes(attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
    let ranges = [
        (QpAttrMask::STATE, attr.state <= QpState::ERROR),
        (QpAttrMask::CURRENT_STATE, attr.current_state <= QpState::ERROR),
        (QpAttrMask::PORT, attr.port == 1),
        (QpAttrMask::PKEY_INDEX, attr.pkey_index < 2),
        (QpAttrMask::PATH_MTU, attr.path_mtu.bytes() > 0),
        (QpAttrMask::TIMEOUT, attr.timeout < 32),
        (QpAttrMask::MIN_RNR_TIMER, attr.min_rnr_timer < 32),
        (QpAttrMask::RETRY_COUNT, attr.retry_count < 8),
        (QpAttrMask::RNR_RETRY, attr.rnr_retry < 8),
        (QpAttrMask::DEST_QPN, attr.dest_qpn < 1 << 24),
    ];
    ranges
        .into_iter()
        .for_each(|(field, fits)| insist(fits || !mask.contains(field), (field, attr)));
    if mask.contains(QpAttrMask::ADDRESS) { habits::check_address(&attr.address) } else { Ok(()) }
}

impl Hardware {
    pub fn open(&mut self) -> Result<*mut ibv_context> {
        let (events, id) = (Events::new()?, self.kernel()?.open(GuestId(0))?);
        let public = ibv_context {
            device: ptr::from_ref(&*DEVICE).cast_mut(),
            alloc_mw: Some(awkward_alloc_mw),
            dealloc_mw: Some(awkward_dealloc_mw),
            poll_cq: Some(awkward_poll_cq),
            req_notify_cq: Some(awkward_req_notify_cq),
            post_srq_recv: Some(awkward_post_srq_recv),
            post_send: Some(awkward_post_send),
            post_recv: Some(awkward_post_recv),
            async_fd: events.fd(),
            ..Default::default()
        };
        let context = create(public, Context { id, events, channel: ptr::null_mut() });
        Ok(*self.contexts.entry(id).or_insert(context))
    }

    fn add_queue<T>(&mut self, cookie: Cookie, queue: *mut T) -> *mut T {
        self.queues.insert(cookie, queue.cast());
        queue
    }

    /// # Safety
    /// `queue` is alive, belongs to the open `context`, and is not used again.
    unsafe fn free_queue(
        &mut self,
        context: *mut ibv_context,
        cookie: Cookie,
        queue: *mut impl Record,
    ) {
        self.queues.remove(&cookie);
        self.scatter.forget(cookie);
        // SAFETY: the caller's promise.
        unsafe {
            Record::private(context)
                .events
                .discard(|event| event.element == queue.cast::<c_void>());
            Record::free(queue);
        }
    }
}

/// # Safety
/// That of `ibv_reg_mr_iova2`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    start: *mut u8,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // The hardware is not locked yet, and so goes on meanwhile.
    habits::before_registration(length);
    // SAFETY: the caller's promise.
    unsafe { awkward_reg_mr(pd, start, length, iova, access) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(_: *mut ibv_device) -> *const c_char {
    c"awkward0".as_ptr()
}

export! {
    hardware;

    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
        *count = (!hardware.removed).into();
        Box::into_raw(Box::new(ptr::from_ref(&*DEVICE).cast_mut()))
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) {
        drop(Box::from_raw(list));
    }

    fn ibv_open_device(_device: *mut ibv_device) -> *mut ibv_context {
        hardware.open()?
    }

    /// Linux unpins the regions that are left. Other leftovers leak, as libibverbs' records do.
    fn ibv_close_device(context: *mut ibv_context) -> c_int {
        for (_, mr) in hardware.regions.extract_if(|_, mr| (**mr).context == context) {
            let _ = hardware.soft.deregister(Record::private(mr).id);
            Record::free(mr);
        }
        let id = Record::private(context).id;
        hardware.soft.close(id);
        hardware.contexts.remove(&id);
        Record::free(context);
        0
    }

    fn ibv_query_device(_context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int {
        *attr = device_attr(&hardware.kernel()?.describe());
        0
    }

    fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut ibv_port_attr) -> c_int {
        insist(port == 1, port);
        *attr = port_attr(hardware.kernel()?.query_port(Record::private(context).id, port)?);
        0
    }

    fn _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry, _flags: u32, _size: usize) -> c_int {
        insist((port, index) == (1, 0), (port, index));
        let found = hardware.kernel()?.query_gid(Record::private(context).id, port as u8, index)?;
        *entry = ibv_gid_entry { gid: convert::gid_words(found.gid), gid_type: found.kind.0, ..Default::default() };
        0
    }

    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut u16) -> c_int {
        insist(port == 1 && (0..2).contains(&index), (port, index));
        *pkey = hardware.kernel()?.query_pkey(Record::private(context).id, port, index as u32)?.to_be();
        0
    }

    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> Status {
        *event = Record::private(context).events.pop().ok_or_else(|| hardware.no_event())?;
        Status(0)
    }

    fn ibv_ack_async_event(_event: *mut ibv_async_event) {}

    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        create(ibv_pd { context }, hardware.kernel()?.alloc_pd(Record::private(context).id)?)
    }

    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
        let id = *Record::private(pd);
        if hardware.regions.values().any(|&mr| Record::private(mr).pd == id) {
            return Err(Error::new(Errno::EBUSY, ""));
        }
        hardware.release_slots(id)?;
        hardware.kernel()?.dealloc_pd(id)?;
        Record::free(pd);
        0
    }

    fn awkward_reg_mr(pd: *mut ibv_pd, start: *mut u8, length: usize, iova: u64, access: u32) -> *mut ibv_mr {
        let public = ibv_mr { context: (*pd).context, pd, ..Default::default() };
        let (pd, access) = (*Record::private(pd), Access::from_bits_retain(access));
        // No data moves under `instant`, and Valgrind cannot map pages a second time.
        let memory = if HABITS.instant { memory::blank(length) } else { memory::pin(start, length) }?;
        let Registered { mr: id, lkey, rkey } = hardware.kernel()?.register(pd, memory.clone(), iova, access)?;
        let mr = create(ibv_mr { lkey, rkey, ..public }, Region { id, pd, iova, memory, access });
        hardware.regions.insert(lkey, mr);
        mr
    }

    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
        if HABITS.stuck && Record::private(mr).memory.len() == STUCK_BYTES {
            return Err(Error::new(Errno::EBUSY, ""));
        }
        hardware.kernel()?.deregister(Record::private(mr).id)?;
        hardware.regions.remove(&(*mr).lkey);
        Record::free(mr);
        0
    }

    fn awkward_alloc_mw(pd: *mut ibv_pd, _kind: u32) -> *mut ibv_mw {
        let (id, rkey) = hardware.kernel()?.alloc_window(*Record::private(pd))?;
        create(ibv_mw { context: (*pd).context, pd, rkey }, id)
    }

    fn awkward_dealloc_mw(mw: *mut ibv_mw) -> c_int {
        hardware.kernel()?.dealloc_window(*Record::private(mw))?;
        Record::free(mw);
        0
    }

    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        let events = Events::<*mut ibv_cq>::new()?;
        let channel = create(ibv_comp_channel { context, fd: events.fd() }, events);
        Record::private(context).channel = channel;
        channel
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
        Record::private((*channel).context).channel = ptr::null_mut();
        Record::free(channel);
        0
    }

    fn ibv_create_cq(context: *mut ibv_context, depth: c_int, cq_context: usize, channel: *mut ibv_comp_channel, _vector: c_int) -> *mut ibv_cq {
        let cookie = hardware.new_cookie();
        let id = hardware.kernel()?.create_cq(Record::private(context).id, rounded(depth as u32), cookie)?;
        let private = Cq { id, cookie, armed: false, instant: Default::default() };
        hardware.add_queue(cookie, create(ibv_cq { context, channel, cq_context }, private))
    }

    fn ibv_resize_cq(cq: *mut ibv_cq, depth: c_int) -> c_int {
        hardware.kernel()?.resize_cq(Record::private(cq).id, rounded(depth as u32))?;
        0
    }

    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
        hardware.kernel()?.destroy_cq(Record::private(cq).id)?;
        Record::private((*cq).channel).discard(|&other| other == cq);
        hardware.free_queue((*cq).context, Record::private(cq).cookie, cq);
        0
    }

    fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut usize) -> Status {
        *cq = Record::private(channel).pop().ok_or_else(|| hardware.no_event())?;
        *cq_context = (**cq).cq_context;
        Status(0)
    }

    fn ibv_ack_cq_events(_cq: *mut ibv_cq, _count: u32) {}

    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        let (attr, cookie) = (&mut *attr, hardware.new_cookie());
        let transport = QpType(attr.qp_type as u8);
        let inline_room = if HABITS.little_inline { LITTLE_INLINE_BYTES } else { MAX_INLINE_BYTES };
        if HABITS.efa && transport != QpType::UD {
            return Err(Error::new(Errno::EOPNOTSUPP, ""));
        } else if attr.cap.max_inline_data > inline_room {
            return Err(Error::invalid(""));
        }
        attr.cap.max_send_wr = rounded(attr.cap.max_send_wr);
        attr.cap.max_recv_wr = rounded(attr.cap.max_recv_wr);
        attr.cap.max_inline_data = rounded(attr.cap.max_inline_data).min(inline_room);
        let init = QpInit {
            transport,
            send_cq: Record::private(attr.send_cq).id,
            recv_cq: Record::private(attr.recv_cq).id,
            srq: (!attr.srq.is_null()).then(|| Record::private(attr.srq).id),
            capacity: attr.cap,
            cookie,
        };
        let (context, pd) = ((*pd).context, *Record::private(pd));
        let (id, qp_num) = hardware.kernel()?.create_qp(pd, &init)?;
        let private = Qp { id, pd, init, send_cq: attr.send_cq, signals_all: attr.sq_sig_all != 0 };
        let public = ibv_qp { context, qp_context: attr.qp_context, qp_num, ..Default::default() };
        hardware.add_queue(cookie, create(public, private))
    }

    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int {
        let (qp, mask) = (Record::private(qp), QpAttrMask::from_bits_retain(mask));
        let attr = QpAttr { current_state: QpState((*attr).cur_qp_state as u8), ..convert::qp(&*attr) };
        check_attributes(&attr, mask)?;
        hardware.kernel()?.modify_qp(qp.id, &attr, mask)?;
        if mask.contains(QpAttrMask::STATE) && attr.state == QpState::RESET {
            hardware.scatter.forget(qp.init.cookie);
        }
        0
    }

    fn ibv_query_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, _mask: u32, _init: *mut ibv_qp_init_attr) -> c_int {
        let found = hardware.kernel()?.query_qp(Record::private(qp).id)?;
        *attr = ibv_qp_attr { sq_draining: found.sq_draining, ..convert::qp_to_c(&found) };
        0
    }

    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
        hardware.kernel()?.destroy_qp(Record::private(qp).id)?;
        hardware.free_queue((*qp).context, Record::private(qp).init.cookie, qp);
        0
    }

    fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const [u64; 2], lid: u16) -> c_int {
        hardware.kernel()?.attach_multicast(Record::private(qp).id, convert::gid(*gid), lid)?;
        0
    }

    fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const [u64; 2], lid: u16) -> c_int {
        hardware.kernel()?.detach_multicast(Record::private(qp).id, convert::gid(*gid), lid)?;
        0
    }

    fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        let (ibv_srq_init_attr { srq_context, attr }, cookie) = (&mut *init, hardware.new_cookie());
        let (context, pd) = ((*pd).context, *Record::private(pd));
        attr.max_wr = rounded(attr.max_wr);
        let id = hardware.kernel()?.create_srq(pd, attr.max_wr, attr.max_sge, cookie)?;
        hardware.add_queue(cookie, create(ibv_srq { context, srq_context: *srq_context }, Srq { id, pd, cookie }))
    }

    fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut SrqAttr, _mask: c_int) -> c_int {
        let (soft, id) = (hardware.kernel()?, Record::private(srq).id);
        insist((*attr).limit <= soft.query_srq(id)?.max_wr, *attr);
        soft.set_srq_limit(id, (*attr).limit)?;
        0
    }

    fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut SrqAttr) -> c_int {
        *attr = hardware.kernel()?.query_srq(Record::private(srq).id)?;
        0
    }

    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
        hardware.kernel()?.destroy_srq(Record::private(srq).id)?;
        hardware.free_queue((*srq).context, Record::private(srq).cookie, srq);
        0
    }

    /// The handle is opaque, so it is just soft0's number, plus one so that it is not null.
    fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
        let address = convert::address(&*attr);
        habits::check_address(&address)?;
        if HABITS.neighbour {
            habits::look_up_neighbour()?;
        }
        ptr::without_provenance_mut(hardware.kernel()?.create_ah(*Record::private(pd), &address)?.0 as usize + 1)
    }

    fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
        hardware.kernel()?.destroy_ah(AhId(ah.addr() as u32 - 1))?;
        0
    }
}
