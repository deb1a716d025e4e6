//! Contexts, and what is asked of a device through one.

use std::ptr;

use rustix::event::epoll;
use univerbs_device::*;

use crate::errors::{created, done, failed};
use crate::ffi::verbs::*;
use crate::limits::{Limits, PortLimits, in_table};
use crate::objects::Context;
use crate::outstanding::Queue;
use crate::provider::Provider;
use crate::{HostHca, convert};

impl HostHca {
    /// Finds the device's provider, attributes and limits.
    pub(crate) fn examine(&mut self, name: &str) -> Result<()> {
        let context = self.open_context()?;
        let outcome = self.examine_through(context, name);
        self.close_context(context);
        outcome
    }

    fn examine_through(&mut self, context: ContextId, name: &str) -> Result<()> {
        let (verbs, mut attr) = (self.contexts[context.index()].verbs, ibv_device_attr::default());
        // SAFETY: the context is in its table, and the call writes only `attr`.
        done("ibv_query_device", unsafe { (self.api.ibv_query_device)(verbs, &mut attr) })?;
        // SAFETY: the context is in its table.
        let poll_cq = unsafe { (*verbs).poll_cq };
        self.provider = Provider::owning(poll_cq.map_or(ptr::null(), |poll| poll as _));
        self.attr = convert::device(name, &attr);

        let mut ports = Vec::new();
        for number in 1..=attr.phys_port_cnt {
            let port = self.raw_port(context, number)?;
            let is_flagged = port.flags & IBV_QPF_GRH_REQUIRED != 0;
            let is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
            if is_flagged && !is_roce {
                self.attr.features |= DeviceFeatures::GRH_REQUIRED;
            }
            let (gid_table_len, pkey_table_len) = (port.gid_tbl_len, port.pkey_tbl_len.into());
            ports.push(PortLimits {
                gid_table_len,
                pkey_table_len,
                requires_grh: is_flagged || is_roce,
            });
        }
        let ibv_device_attr { max_qp_rd_atom, max_qp_init_rd_atom, .. } = attr;
        self.limits = Limits { ports, max_qp_rd_atom, max_qp_init_rd_atom };
        Ok(())
    }

    pub(crate) fn open_context(&mut self) -> Result<ContextId> {
        // SAFETY: `self` keeps the list that the device is in.
        let verbs = created("ibv_open_device", unsafe { (self.api.ibv_open_device)(self.device) })?;
        // SAFETY: the context was just opened, and nothing else knows of it.
        let channel = unsafe {
            created("ibv_create_comp_channel", (self.api.ibv_create_comp_channel)(verbs))
                .inspect_err(|_| _ = (self.api.ibv_close_device)(verbs))?
        };
        let id = ContextId(self.contexts.insert(Context { verbs, channel, decoy: None }) as u32);
        let listen = |(kind, fd)| {
            rustix::io::ioctl_fionbio(fd, true)?;
            let token = epoll::EventData::new_u64(u64::from(id.0) << 1 | kind);
            epoll::add(&self.event_source, fd, token, epoll::EventFlags::IN)
        };
        let outcome = (0..).zip(self.contexts[id.index()].descriptors()).try_for_each(listen);
        outcome
            .map(|()| id)
            .map_err(|error| failed("epoll", error.into()))
            .inspect_err(|_| self.close_context(id))
    }

    pub(crate) fn close_context(&mut self, id: ContextId) {
        let Some(context) = self.contexts.try_remove(id.index()) else { return };
        context.descriptors().into_iter().for_each(|fd| _ = epoll::delete(&self.event_source, fd));
        // SAFETY: the context has just left its table, and its other objects leave theirs below.
        // Only the context knows of the decoy and its domain.
        unsafe {
            if let Some(mr) = context.decoy {
                let pd = (*mr).pd;
                (self.api.ibv_dereg_mr)(mr);
                (self.api.ibv_dealloc_pd)(pd);
            }
            (self.api.ibv_destroy_comp_channel)(context.channel);
            (self.api.ibv_close_device)(context.verbs);
        }

        // Linux has now destroyed whatever a failed verb had left.
        self.progress.events.retain(|event| event.context != id);
        self.watched.retain(|cq| self.cqs[cq.index()].verbs.context != id);
        if let Some(outstanding) = &mut self.outstanding {
            for (index, _) in self.qps.iter().filter(|(_, qp)| qp.verbs.context == id) {
                outstanding.remove_queue(Queue::Send(QpId(index as u32)));
                outstanding.remove_queue(Queue::Receive(QpId(index as u32)));
            }
            for (index, _) in self.srqs.iter().filter(|(_, srq)| srq.verbs.context == id) {
                outstanding.remove_queue(Queue::Shared(SrqId(index as u32)));
            }
        }
        self.qps.retain(|_, qp| qp.verbs.context != id);
        self.qps_by_number.retain(|_, qp| self.qps.contains(qp.index()));
        self.srqs.retain(|_, srq| srq.verbs.context != id);
        self.cqs.retain(|_, cq| cq.verbs.context != id);
        self.mws.retain(|_, window| window.verbs.context != id);
        self.ahs.retain(|_, ah| ah.context != id);
        self.pds.retain(|_, pd| pd.context != id);
        self.regions.remove_all_of(id);
    }

    fn raw_port(&self, context: ContextId, port: u8) -> Result<ibv_port_attr> {
        // The second is room for a library that writes more than it should.
        let mut attr = [ibv_port_attr::default(); 2];
        let verbs = self.contexts[context.index()].verbs;
        // SAFETY: the context is in its table, and the call writes only `attr`.
        let code = unsafe { (self.api.ibv_query_port)(verbs, port, attr.as_mut_ptr()) };
        done("ibv_query_port", code).map(|()| attr[0])
    }

    pub(crate) fn read_port(&self, context: ContextId, port: u8) -> Result<PortAttr> {
        self.limits.port(port)?;
        self.raw_port(context, port).map(|attr| convert::port(&attr))
    }

    pub(crate) fn read_gid(&self, context: ContextId, port: u8, index: u32) -> Result<GidEntry> {
        in_table("the GID index", index, self.limits.port(port)?.gid_table_len)?;
        let (verbs, mut entry) = (self.contexts[context.index()].verbs, ibv_gid_entry::default());
        let (what, size) = (format!("reading GID {index}"), size_of_val(&entry));
        // SAFETY: the context is in its table, and the call writes only `size` bytes of `entry`.
        match unsafe {
            (self.api._ibv_query_gid_ex)(verbs, port.into(), index, &mut entry, 0, size)
        } {
            libc::ENODATA => Ok(GidEntry::default()),
            code => done(&what, code)
                .map(|()| GidEntry { gid: convert::gid(entry.gid), kind: GidKind(entry.gid_type) }),
        }
    }

    pub(crate) fn read_pkey(&self, context: ContextId, port: u8, index: u32) -> Result<u16> {
        in_table("the P_Key index", index, self.limits.port(port)?.pkey_table_len)?;
        let (verbs, mut pkey) = (self.contexts[context.index()].verbs, 0);
        let what = format!("reading P_Key {index}");
        // SAFETY: the context is in its table, and the call writes only `pkey`.
        let code = unsafe { (self.api.ibv_query_pkey)(verbs, port, index as i32, &mut pkey) };
        done(&what, code).map(|()| u16::from_be(pkey))
    }
}
