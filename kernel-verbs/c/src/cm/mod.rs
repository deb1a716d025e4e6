//! librdmacm, over [`kernel_verbs::raw::cm`].
//!
//! Like the original it is a user of libibverbs: it opens a context of its own, and creates and
//! changes queue pairs through the C functions. Unlike the rest of the crate it also calls the
//! program's C library, for `calloc`, `free` and `poll`.

mod addrinfo;
mod connect;
mod device;
mod endpoint;
mod event;
mod id;
mod multicast;
mod queues;
mod resolve;
mod rsocket;
mod sockaddr;
mod sys;
