//! The device as the proxy sees it.
//!
//! Every pointer that is passed below comes from a table of live objects, or is to a local record
//! of the type that the call expects. The `SAFETY` notes refer to this as "live".

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use rustix::event::epoll;
use rustix::process::{Resource, getrlimit};
use univerbs_device::*;

use crate::completions::Cq;
use crate::ffi::verbs::*;
use crate::{Context, HostHca, Qp, Window, convert, created, done, failed, live};

impl HostHca {
    pub(crate) fn query_device(&mut self, name: &str) -> Result<DeviceAttr> {
        let (context, mut attr) = (self.open_context()?, ibv_device_attr::default());
        // SAFETY: live.
        let code = unsafe {
            (self.api.ibv_query_device)(live(&self.contexts, context.0).verbs, &mut attr)
        };
        let outcome = done("ibv_query_device", code);
        self.close(context);
        outcome.map(|()| convert::device(name, &attr))
    }

    fn open_context(&mut self) -> Result<ContextId> {
        // SAFETY: the device list is kept.
        let verbs = created("ibv_open_device", unsafe { (self.api.ibv_open_device)(self.device) })?;
        // SAFETY: live.
        let channel = created("ibv_create_comp_channel", unsafe {
            (self.api.ibv_create_comp_channel)(verbs)
        });
        let context = Context { verbs, channel: *channel.as_ref().unwrap_or(&ptr::null_mut()) };
        let id = ContextId(self.contexts.insert(context));
        let listen = |(kind, fd)| {
            rustix::io::ioctl_fionbio(fd, true)?;
            epoll::add(
                &self.event_source,
                fd,
                epoll::EventData::new_u64(u64::from(id.0) << 1 | kind),
                epoll::EventFlags::IN,
            )
        };
        channel
            .and_then(|_| {
                (0..)
                    .zip(context.descriptors())
                    .try_for_each(listen)
                    .map_err(|error| failed("epoll", error.into()))
            })
            .inspect_err(|_| self.close(id))?;
        Ok(id)
    }

    fn register_once(
        &self,
        pd: PdId,
        memory: &Mapping,
        iova: u64,
        access: Access,
    ) -> Result<*mut ibv_mr> {
        // SAFETY: live; the caller keeps the mapping for as long as the region.
        let mr = unsafe {
            (self.api.ibv_reg_mr_iova2)(
                live(&self.pds, pd.0),
                memory.as_ptr(),
                memory.len(),
                iova,
                access.bits(),
            )
        };
        created("ibv_reg_mr", mr).map_err(|mut error| {
            if let (Errno::ENOMEM | Errno::EPERM, Some(limit)) = (error.errno, getrlimit(Resource::Memlock).current) {
                let (wanted, limit) = (memory.len().div_ceil(1024), limit / 1024);
                error.hint += &format!(
                    ". It cannot lock {wanted} KiB more under a locked-memory limit of {limit} KiB: \
                     raise `ulimit -l`, or memlock in /etc/security/limits.conf"
                );
            }
            error
        })
    }
}

impl Window {
    fn dealloc(&mut self) -> Result<()> {
        // SAFETY: live, or null.
        let code = unsafe {
            self.verbs.as_ref().map_or(0, |mw| {
                (*mw.context).dealloc_mw.map_or(libc::EOPNOTSUPP, |dealloc| dealloc(self.verbs))
            })
        };
        done("ibv_dealloc_mw", code).map(|()| self.verbs = ptr::null_mut())
    }
}

impl Context {
    /// That of completion events, then that of asynchronous ones.
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: both are open while the context is.
        unsafe {
            self.channel.as_ref().map(|channel| {
                [channel.fd, (*self.verbs).async_fd].map(|fd| BorrowedFd::borrow_raw(fd))
            })
        }
        .into_iter()
        .flatten()
    }
}

impl Device for HostHca {
    fn describe(&self) -> DeviceAttr {
        self.attr
    }

    fn locks_memory(&self) -> bool {
        true
    }

    /// As rxe's provider has. Those that take a queue from the heap need no more.
    fn mappings_per_queue(&self) -> u64 {
        1
    }

    fn object_count(&self) -> usize {
        let queues = self.cqs.len() + self.qps.len() + self.srqs.len();
        self.contexts.len()
            + self.pds.len()
            + self.mrs.len()
            + self.mws.len()
            + self.ahs.len()
            + self.connections.ids.len()
            + queues
    }

    fn connections(&mut self) -> &mut dyn ConnectionManager {
        self
    }

    fn open(&mut self, _: GuestId) -> Result<ContextId> {
        self.open_context()
    }

    fn close(&mut self, id: ContextId) {
        let Some(context) = self.contexts.remove(id.0) else { return };
        self.events.retain(|event| event.context != id);
        context.descriptors().for_each(|fd| _ = epoll::delete(&self.event_source, fd));
        // SAFETY: live. A queue that could not be destroyed is forgotten below, before any use.
        unsafe {
            let orphans = self.cqs.iter().filter(|(_, cq)| (*cq.verbs).context == context.verbs);
            for index in orphans.map(|(index, _)| index).collect::<Vec<_>>() {
                self.unwatch(CqId(index));
                self.cqs.remove(index);
            }
            if !context.channel.is_null() {
                (self.api.ibv_destroy_comp_channel)(context.channel);
            }
            (self.api.ibv_close_device)(context.verbs);
        }
    }

    fn query_port(&mut self, context: ContextId, port: u8) -> Result<PortAttr> {
        // The second is room for a library that writes more than it should.
        let mut attr = [ibv_port_attr::default(); 2];
        // SAFETY: live.
        done("ibv_query_port", unsafe {
            (self.api.ibv_query_port)(
                live(&self.contexts, context.0).verbs,
                port,
                attr.as_mut_ptr(),
            )
        })?;
        Ok(convert::port(&attr[0]))
    }

    fn query_gid(&mut self, context: ContextId, port: u8, index: u32) -> Result<GidEntry> {
        let (verbs, mut entry) = (live(&self.contexts, context.0).verbs, ibv_gid_entry::default());
        // SAFETY: live.
        match unsafe {
            (self.api._ibv_query_gid_ex)(
                verbs,
                port.into(),
                index,
                &mut entry,
                0,
                size_of_val(&entry),
            )
        } {
            libc::ENODATA => Ok(GidEntry::default()),
            code => done(&format!("reading GID {index}"), code)
                .map(|()| GidEntry { gid: convert::gid(entry.gid), kind: GidKind(entry.gid_type) }),
        }
    }

    fn query_pkey(&mut self, context: ContextId, port: u8, index: u32) -> Result<u16> {
        let (verbs, mut pkey) = (live(&self.contexts, context.0).verbs, 0);
        // SAFETY: live.
        let code = unsafe { (self.api.ibv_query_pkey)(verbs, port, index as i32, &mut pkey) };
        done(&format!("reading P_Key {index}"), code).map(|()| u16::from_be(pkey))
    }

    fn alloc_pd(&mut self, context: ContextId) -> Result<PdId> {
        // SAFETY: live.
        let pd = created("ibv_alloc_pd", unsafe {
            (self.api.ibv_alloc_pd)(live(&self.contexts, context.0).verbs)
        })?;
        Ok(PdId(self.pds.insert(pd)))
    }

    fn dealloc_pd(&mut self, pd: PdId) -> Result<()> {
        // SAFETY: live.
        done("ibv_dealloc_pd", unsafe { (self.api.ibv_dealloc_pd)(live(&self.pds, pd.0)) })
            .map(|()| _ = self.pds.remove(pd.0))
    }

    fn register(
        &mut self,
        pd: PdId,
        memory: Mapping,
        iova: u64,
        access: Access,
    ) -> Result<Registered> {
        let mut mr = self.register_once(pd, &memory, iova, access)?;
        // SAFETY: live.
        unsafe {
            // Key 0 is privileged on some devices. While it is held, a second try gets another.
            if (*mr).lkey == 0 || (*mr).rkey == 0 && access.intersects(Access::REMOTE) {
                let second = self.register_once(pd, &memory, iova, access);
                (self.api.ibv_dereg_mr)(mr);
                mr = second?;
            }
            Ok(Registered {
                mr: MrId(self.mrs.insert((mr, memory))),
                lkey: (*mr).lkey,
                rkey: (*mr).rkey,
            })
        }
    }

    fn deregister(&mut self, mr: MrId) -> Result<()> {
        let verbs = self.mrs.get(mr.0).expect("the region exists").0;
        // SAFETY: live.
        done("ibv_dereg_mr", unsafe { (self.api.ibv_dereg_mr)(verbs) })
            .map(|()| _ = self.mrs.remove(mr.0))
    }

    fn alloc_window(&mut self, pd: PdId) -> Result<(MwId, u32)> {
        let pd = live(&self.pds, pd.0);
        // SAFETY: live.
        unsafe {
            let alloc = (*(*pd).context)
                .alloc_mw
                .ok_or_else(|| Error::new(Errno::EOPNOTSUPP, "memory windows are unsupported"))?;
            let mw = created("ibv_alloc_mw", alloc(pd, IBV_MW_TYPE_2))?;
            Ok((MwId(self.mws.insert(Window { verbs: mw, bound_through: None })), (*mw).rkey))
        }
    }

    fn dealloc_window(&mut self, id: MwId) -> Result<()> {
        live(&self.mws, id.0).dealloc().map(|()| _ = self.mws.remove(id.0))
    }

    fn create_cq(&mut self, context: ContextId, depth: u32, cookie: Cookie) -> Result<CqId> {
        let (Context { verbs, channel }, index) =
            (live(&self.contexts, context.0), self.cqs.next_index());
        // SAFETY: live.
        let cq = created("ibv_create_cq", unsafe {
            (self.api.ibv_create_cq)(verbs, depth as i32, index as usize, channel, 0)
        })?;
        let id = CqId(self.cqs.insert(Cq::new(cq, cookie)));
        self.watch(id);
        Ok(id)
    }

    fn resize_cq(&mut self, cq: CqId, depth: u32) -> Result<()> {
        // SAFETY: live.
        done("ibv_resize_cq", unsafe { (self.api.ibv_resize_cq)(self.cq(cq).verbs, depth as i32) })
    }

    fn destroy_cq(&mut self, id: CqId) -> Result<()> {
        let (api, cq) = (self.api, self.cq(id));
        // SAFETY: live. The destruction waits for ever unless exactly every event is acknowledged.
        done("ibv_destroy_cq", unsafe {
            (api.ibv_ack_cq_events)(cq.verbs, std::mem::take(&mut cq.unacknowledged));
            (api.ibv_destroy_cq)(cq.verbs)
        })?;
        self.unwatch(id);
        self.cqs.remove(id.0);
        Ok(())
    }

    fn create_qp(&mut self, pd: PdId, init: &QpInit) -> Result<(QpId, u32)> {
        let QpInit { send_cq, recv_cq, capacity, .. } = *init;
        let mut attr = ibv_qp_init_attr {
            qp_context: init.cookie.0 as usize,
            send_cq: self.cq(send_cq).verbs,
            recv_cq: self.cq(recv_cq).verbs,
            srq: init.srq.map_or(ptr::null_mut(), |srq| live(&self.srqs, srq.0)),
            // Inline data needs an entry too.
            cap: QpCapacity { max_send_sge: capacity.max_send_sge.max(1), ..capacity },
            qp_type: init.transport.0.into(),
            sq_sig_all: 0,
        };
        let what = format!("creating a {} QP with {capacity:?}", init.transport);
        // SAFETY: live.
        let verbs =
            created(&what, unsafe { (self.api.ibv_create_qp)(live(&self.pds, pd.0), &mut attr) })?;
        // SAFETY: live.
        Ok((QpId(self.qps.insert(Qp { verbs, send_cq, recv_cq })), unsafe { (*verbs).qp_num }))
    }

    fn modify_qp(&mut self, qp: QpId, attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
        let qp = live(&self.qps, qp.0);
        [qp.send_cq, qp.recv_cq].into_iter().for_each(|cq| self.watch(cq));
        let what = format!("setting {mask:?} (state {:?})", attr.state);
        // SAFETY: live.
        done(&what, unsafe {
            (self.api.ibv_modify_qp)(qp.verbs, &mut convert::qp_to_c(attr), mask.bits())
        })
    }

    fn query_qp(&mut self, qp: QpId) -> Result<QpAttr> {
        let (verbs, mut attr) = (live(&self.qps, qp.0).verbs, ibv_qp_attr::default());
        // SAFETY: live.
        done("ibv_query_qp", unsafe {
            (self.api.ibv_query_qp)(
                verbs,
                &mut attr,
                QpAttrMask::all().bits(),
                &mut Default::default(),
            )
        })?;
        Ok(convert::qp(&attr))
    }

    fn destroy_qp(&mut self, qp: QpId) -> Result<()> {
        let (api, verbs) = (self.api, live(&self.qps, qp.0).verbs);
        // SAFETY: live, until a call succeeds.
        let destroy = || done("ibv_destroy_qp", unsafe { (api.ibv_destroy_qp)(verbs) });
        if let Err(error) = destroy() {
            if error.errno != Errno::EBUSY {
                return Err(error);
            }
            // Some devices keep a QP while a window is bound through it. Left alive, it would serve its peer.
            self.modify_qp(qp, &QpAttr::default(), QpAttrMask::STATE)?;
            // SAFETY: live.
            let owner = Some(unsafe { ((*verbs).context, (*verbs).qp_num) });
            self.mws
                .iter_mut()
                .filter(|(_, window)| window.bound_through == owner)
                .try_for_each(|(_, window)| window.dealloc())?;
            destroy()?;
        }
        self.qps.remove(qp.0);
        Ok(())
    }

    fn attach_multicast(&mut self, qp: QpId, gid: Gid, lid: u16) -> Result<()> {
        // SAFETY: live.
        done("ibv_attach_mcast", unsafe {
            (self.api.ibv_attach_mcast)(live(&self.qps, qp.0).verbs, &convert::gid_words(gid), lid)
        })
    }

    fn detach_multicast(&mut self, qp: QpId, gid: Gid, lid: u16) -> Result<()> {
        // SAFETY: live.
        done("ibv_detach_mcast", unsafe {
            (self.api.ibv_detach_mcast)(live(&self.qps, qp.0).verbs, &convert::gid_words(gid), lid)
        })
    }

    fn create_srq(&mut self, pd: PdId, max_wr: u32, max_sge: u32, cookie: Cookie) -> Result<SrqId> {
        let mut init = ibv_srq_init_attr {
            srq_context: cookie.0 as usize,
            attr: SrqAttr { max_wr, max_sge, limit: 0 },
        };
        // SAFETY: live.
        let srq = created("ibv_create_srq", unsafe {
            (self.api.ibv_create_srq)(live(&self.pds, pd.0), &mut init)
        })?;
        Ok(SrqId(self.srqs.insert(srq)))
    }

    fn set_srq_limit(&mut self, srq: SrqId, limit: u32) -> Result<()> {
        let mut attr = SrqAttr { limit, ..SrqAttr::default() };
        // SAFETY: live.
        let code =
            unsafe { (self.api.ibv_modify_srq)(live(&self.srqs, srq.0), &mut attr, IBV_SRQ_LIMIT) };
        done(&format!("setting the limit {limit}"), code)
    }

    fn query_srq(&mut self, srq: SrqId) -> Result<SrqAttr> {
        let mut attr = SrqAttr::default();
        // SAFETY: live.
        done("ibv_query_srq", unsafe {
            (self.api.ibv_query_srq)(live(&self.srqs, srq.0), &mut attr)
        })
        .map(|()| attr)
    }

    fn destroy_srq(&mut self, srq: SrqId) -> Result<()> {
        // SAFETY: live.
        done("ibv_destroy_srq", unsafe { (self.api.ibv_destroy_srq)(live(&self.srqs, srq.0)) })
            .map(|()| _ = self.srqs.remove(srq.0))
    }

    fn create_ah(&mut self, pd: PdId, address: &AddressAttr) -> Result<AhId> {
        let what = format!("addressing LID {:#x}, GID {}", address.dlid, address.dgid);
        // SAFETY: live.
        let ah = created(&what, unsafe {
            (self.api.ibv_create_ah)(live(&self.pds, pd.0), &mut convert::address_to_c(address))
        })?;
        Ok(AhId(self.ahs.insert(ah)))
    }

    fn destroy_ah(&mut self, ah: AhId) -> Result<()> {
        // SAFETY: live.
        done("ibv_destroy_ah", unsafe { (self.api.ibv_destroy_ah)(live(&self.ahs, ah.0)) })
            .map(|()| _ = self.ahs.remove(ah.0))
    }

    fn post_send(&mut self, qp: QpId, list: &SendList) -> std::result::Result<(), PostRefusal> {
        self.send(qp, list)
    }

    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) -> std::result::Result<(), Errno> {
        self.receive(qp, id, sges)
    }

    fn post_shared_receive(
        &mut self,
        srq: SrqId,
        id: u64,
        sges: &[Sge],
    ) -> std::result::Result<(), Errno> {
        self.shared_receive(srq, id, sges)
    }

    fn poll_cq(
        &mut self,
        cq: CqId,
        into: &mut [WorkCompletion],
    ) -> std::result::Result<usize, Overrun> {
        self.poll(cq, into)
    }

    fn progress(&mut self, progress: &mut Progress) {
        self.look_at_watched(progress);
    }

    fn prepare_to_sleep(&mut self) {
        self.arm_watched();
    }

    fn event_source(&self) -> Option<BorrowedFd<'_>> {
        Some(self.event_source.as_fd())
    }

    fn collect_events(&mut self) {
        self.collect();
    }
}
