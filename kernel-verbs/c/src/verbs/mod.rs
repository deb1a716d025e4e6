//! libibverbs. The modules follow its objects, and each exports the C functions on one of them.

mod address;
mod async_events;
mod completion_channel;
mod context;
mod convert;
mod cq;
mod cq_ex;
mod device;
mod memory;
mod names;
mod object;
mod open;
mod pd;
mod post;
mod qp;
mod query;
mod srq;
mod unsupported;
mod vendors;
mod window;
mod wr;
mod wr_list;

// What librdmacm uses.
pub(crate) use self::completion_channel::{ibv_create_comp_channel, ibv_destroy_comp_channel};
pub(crate) use self::context::Context;
pub(crate) use self::cq::{ibv_create_cq, ibv_destroy_cq};
pub(crate) use self::device::{ibv_free_device_list, ibv_get_device_list};
pub(crate) use self::object::Object;
pub(crate) use self::open::{ibv_close_device, ibv_open_device};
pub(crate) use self::pd::ibv_alloc_pd;
pub(crate) use self::qp::{Qp, ibv_attach_mcast, ibv_destroy_qp, ibv_detach_mcast};
pub(crate) use self::srq::{ibv_create_srq, ibv_destroy_srq};
pub(crate) use self::wr::create_qp_ex;
