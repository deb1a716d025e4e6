//! Opening and closing a context, and getting its asynchronous events.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ffi::c_int;
use core::{mem, ptr};

use kernel_verbs::EventKind;

use super::async_events::AsyncEvents;
use super::context::Context;
use super::cq::{self, Cq};
use super::object::Object;
use super::qp::Qp;
use super::srq::Srq;
use super::{cq_ex, post, query, window, wr};
use crate::event_thread;
use crate::failure::{INVALID, or_minus_one, or_null, write};
use crate::sys::*;
use crate::system::{Process, system};

fn c_context(device: *mut ibv_device, async_fd: c_int) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(query::ibv_query_device),
        _compat_query_port: Some(query::ibv_query_port),
        alloc_mw: Some(window::alloc_mw),
        bind_mw: Some(post::bind_mw),
        dealloc_mw: Some(window::dealloc_mw),
        poll_cq: Some(cq::poll_cq),
        req_notify_cq: Some(cq::req_notify_cq),
        post_srq_recv: Some(post::post_srq_recv),
        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        ..ibv_context_ops::default()
    };
    let context = ibv_context {
        device,
        ops,
        // It takes no commands, but programs expect a descriptor that is open.
        cmd_fd: async_fd,
        async_fd,
        num_comp_vectors: 1,
        // This value says that a `verbs_context` surrounds the struct.
        abi_compat: ptr::without_provenance_mut(usize::MAX),
        ..ibv_context::default()
    };
    verbs_context {
        query_port: Some(query::query_port),
        create_cq_ex: Some(cq_ex::create_cq_ex),
        query_device_ex: Some(query::query_device_ex),
        create_qp_ex: Some(wr::create_qp_ex),
        sz: size_of::<verbs_context>(),
        context,
        ..verbs_context::default()
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    or_null(|| {
        if device.is_null() {
            return Err(INVALID);
        }
        // The list may be that of a parent process.
        system().attach()?;
        let (raw, events) = (kernel_verbs::Context::open()?, Arc::new(AsyncEvents::new()?));
        let context = Context {
            c: c_context(device, events.fd()).into(),
            process: Process::current(),
            objects: Default::default(),
            _fetch_events: event_thread::spawn(events.clone().fetch(raw.clone()))?,
            events,
            raw,
        };
        Ok(Box::leak(Box::new(context)).as_c())
    })
}

/// As in Linux, this also destroys the objects that the program has left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let context = unsafe { Context::from_c_of_any_process(context) }?;
        if context.process.is_current() {
            let objects = mem::take(&mut *context.objects.lock());
            for ((_, address), free) in objects {
                // SAFETY: the table pairs each object with its destructor. By the C contract the
                // program is done with the objects of a context that it closes.
                unsafe { free(address) };
            }
            // SAFETY: `ibv_open_device` leaked this box, and its last user is gone.
            drop(unsafe { Box::from_raw(ptr::from_ref(context).cast_mut()) });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe { write(event, Context::from_c(context)?.events.get()?) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: by the C contract it came from `ibv_get_async_event`, so its type says what its
    // element is. That queue is not destroyed before this acknowledgement.
    let unacknowledged = unsafe {
        let Some(&ibv_async_event { element, event_type }) = event.as_ref() else { return };
        match EventKind(event_type) {
            EventKind::CQ_ERROR => Cq::from_c(element.cast()).map(|cq| &cq.unacknowledged),
            EventKind::SRQ_ERROR | EventKind::SRQ_LIMIT_REACHED => {
                Srq::from_c(element.cast()).map(|srq| &srq.unacknowledged)
            }
            EventKind::QP_FATAL
            | EventKind::QP_REQUEST_ERROR
            | EventKind::QP_ACCESS_ERROR
            | EventKind::COMMUNICATION_ESTABLISHED
            | EventKind::SQ_DRAINED
            | EventKind::PATH_MIGRATED
            | EventKind::PATH_MIGRATION_ERROR
            | EventKind::QP_LAST_WQE_REACHED => {
                Qp::from_c(element.cast()).map(|qp| &qp.unacknowledged)
            }
            _ => return,
        }
    };
    if let Ok(events) = unacknowledged {
        events.acknowledge(1);
    }
}
