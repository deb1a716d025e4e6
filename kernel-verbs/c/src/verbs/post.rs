//! Posting: from C's linked lists to kernel-verbs' slices.
//!
//! Most posts are a single SEND, WRITE or READ. Each of those has its own copy of the path, in which
//! the compiler knows the opcode and drops the checks that only other opcodes need.

use core::ffi::c_int;
use core::{ptr, slice};

use kernel_verbs::raw::{self, Data, RecvWr, SendWr, Target};
use kernel_verbs::{Errno, Opcode, PostError, QpType, Remote, SendFlags, Sge};
use kernel_verbs_abi::submission::MAX_INLINE;

use super::address::Ah;
use super::convert::narrow;
use super::object::Object;
use super::qp::Qp;
use super::srq::Srq;
use super::window::Window;
use crate::failure::{Failure, INVALID, Result, UNSUPPORTED, or_errno, read, write};
use crate::sys::*;
use crate::system::system;

/// A longer list reaches the proxy in pieces of this many requests.
const BATCH: usize = 32;

const WRITE: u32 = Opcode::WRITE.0 as u32;
const SEND: u32 = Opcode::SEND.0 as u32;
const READ: u32 = Opcode::READ.0 as u32;

impl From<raw::BadRequest> for Failure {
    #[cold]
    #[inline(never)]
    fn from(bad: raw::BadRequest) -> Self {
        system().debug(format_args!("a post failed: {}", bad.error));
        match bad.error {
            PostError::QueueFull(_) | PostError::RingFull => Errno::ENOMEM.into(),
            _ => INVALID,
        }
    }
}

/// # Safety
/// `list` has `count` entries for `'a`, if that is above zero.
#[inline(always)]
unsafe fn sges<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    match count {
        // SAFETY: the caller promises the entries, and the two types have the same layout.
        1.. => Ok(unsafe { slice::from_raw_parts(list.cast(), count as usize) }),
        0 => Ok(&[]),
        _ => Err(INVALID),
    }
}

/// # Safety
/// `sge` describes memory that can be read for `'a`.
#[inline(always)]
unsafe fn bytes_of<'a>(sge: &Sge) -> &'a [u8] {
    let start = ptr::with_exposed_provenance(sge.address as usize);
    // SAFETY: the caller promises the bytes. An empty entry may have a null address.
    if sge.length == 0 { &[] } else { unsafe { slice::from_raw_parts(start, sge.length as usize) } }
}

/// Whether its inline data is in several pieces, which [`request`] cannot join.
#[inline(always)]
fn is_scattered(wr: &ibv_send_wr) -> bool {
    wr.num_sge > 1 && wr.send_flags & u32::from(SendFlags::INLINE.bits()) != 0
}

/// Translates `wr`, whose opcode is `opcode`.
///
/// # Safety
/// What `wr` names lives for `'a`.
#[inline(always)]
unsafe fn request<'a>(transport: QpType, wr: &ibv_send_wr, opcode: Opcode) -> Result<SendWr<'a>> {
    let flags = SendFlags::from_bits_truncate(wr.send_flags as u8);
    // SAFETY: the caller promises what `wr` names. The opcode and the transport say which member of
    // the union the program has set.
    let (data, target) = unsafe {
        let ibv_send_wr { wr: union, .. } = wr;
        let data = match opcode {
            Opcode::BIND_WINDOW | Opcode::LOCAL_INVALIDATE => &[],
            _ => sges(wr.sg_list, wr.num_sge)?,
        };
        // Devices ignore the flag where it means nothing.
        let data = match flags.contains(SendFlags::INLINE) && opcode.carries_data() {
            true => Data::Inline(data.first().map_or(&[], |sge| bytes_of(sge))),
            false => Data::Registered(data),
        };
        let target = match opcode {
            Opcode::SEND | Opcode::SEND_WITH_IMMEDIATE if transport == QpType::UD => {
                let ah = &union.ud.ah.cast::<Ah>().as_ref().ok_or(INVALID)?.raw;
                Target::Datagram { ah, qpn: union.ud.remote_qpn, qkey: union.ud.remote_qkey }
            }
            Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE | Opcode::READ => {
                Target::Memory(Remote { address: union.rdma.remote_addr, rkey: union.rdma.rkey })
            }
            Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => {
                let send_wr_atomic { remote_addr: address, compare_add, swap, rkey } = union.atomic;
                Target::Atomic { remote: Remote { address, rkey }, compare_add, swap }
            }
            Opcode::BIND_WINDOW => match Window::from_c(wr.mw)? {
                window if window.is_type_1 => return Err(INVALID),
                window => window.target(wr.mw_rkey, wr.bind_info)?,
            },
            _ if opcode > Opcode::SEND_WITH_INVALIDATE => return Err(UNSUPPORTED),
            _ => Target::None,
        };
        (data, target)
    };
    let mut request = SendWr::new(opcode, data);
    (request.id, request.flags, request.target) = (wr.wr_id, flags, target);
    request.immediate = match opcode {
        Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE => u32::from_be(wr.imm_data),
        Opcode::SEND_WITH_INVALIDATE | Opcode::LOCAL_INVALIDATE => wr.imm_data,
        _ => 0,
    };
    Ok(request)
}

/// The end of a post that stopped at `wr`.
///
/// # Safety
/// `bad_wr` is null, or may be written.
#[cold]
#[inline(never)]
unsafe fn refuse<W>(wr: *mut W, bad_wr: *mut *mut W, failure: Failure) -> c_int {
    // SAFETY: the caller promises it. Many programs have no use for the result.
    let _ = unsafe { write(bad_wr, wr) };
    failure.report()
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the C contract. Registered memory is the C program's, so Rust has no reference to it.
    unsafe {
        let single = wr.as_ref().filter(|wr| wr.next.is_null() && !is_scattered(wr));
        let (raw, transport) = (&Qp::from_c_unchecked(qp).raw, QpType((*qp).qp_type as u8));
        macro_rules! post {
            ($wr:expr, $opcode:expr) => {
                match request(transport, $wr, $opcode) {
                    Ok(request) => raw.post_send(&[request]).map_err(Failure::from),
                    Err(failure) => Err(failure),
                }
            };
        }
        let posted = match single {
            Some(single) if single.opcode == WRITE => post!(single, Opcode::WRITE),
            Some(single) if single.opcode == SEND => post!(single, Opcode::SEND),
            Some(single) if single.opcode == READ => post!(single, Opcode::READ),
            _ => return post_send_list(qp, wr, bad_wr),
        };
        posted.map_or_else(|failure| refuse(wr, bad_wr, failure), |()| 0)
    }
}

/// [`raw::QueuePair::post_send`], out of line for the paths that are not worth a copy of it.
#[inline(never)]
unsafe fn post_requests(qp: &Qp, list: &[SendWr<'_>]) -> core::result::Result<(), raw::BadRequest> {
    // SAFETY: registered memory is the C program's, so Rust has no reference to it.
    unsafe { qp.raw.post_send(list) }
}

/// # Safety
/// The C contract of `ibv_post_send`.
#[inline(never)]
unsafe fn post_send_list(
    c: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller promises the queue pair, the list, and all that its requests name. The
    // index of a refused request is within the part of the list that has been walked.
    unsafe {
        let (qp, transport) = (Qp::from_c_unchecked(c), QpType((*c).qp_type as u8));
        while !wr.is_null() {
            let (first, mut joined, mut failure) = (wr, heapless::Vec::new(), None);
            let mut batch = heapless::Vec::<SendWr<'_>, BATCH>::new();
            while !wr.is_null() && !batch.is_full() {
                match request(transport, &*wr, Opcode(narrow((*wr).opcode))) {
                    Ok(mut request) if is_scattered(&*wr) && request.opcode.carries_data() => {
                        // There is room for one such request's data, so it ends the batch.
                        failure = join(&*wr, &mut joined).err();
                        if failure.is_none() {
                            request.data = Data::Inline(&joined);
                            (_, wr) = (batch.push(request), (*wr).next);
                        }
                        break;
                    }
                    Ok(request) => (_, wr) = (batch.push(request), (*wr).next),
                    Err(refused) => {
                        failure = Some(refused);
                        break;
                    }
                }
            }
            if let Err(bad) = post_requests(qp, &batch) {
                return refuse((0..bad.index).fold(first, |wr, _| (*wr).next), bad_wr, bad.into());
            } else if let Some(failure) = failure {
                return refuse(wr, bad_wr, failure);
            }
        }
        0
    }
}

/// Copies the inline data of `wr` into one piece.
///
/// # Safety
/// Its entries, and the memory that they describe, can be read.
unsafe fn join(
    wr: &ibv_send_wr,
    into: &mut heapless::Vec<u8, { MAX_INLINE as usize }>,
) -> Result<()> {
    // SAFETY: the caller promises both.
    unsafe {
        let mut pieces = sges(wr.sg_list, wr.num_sge)?.iter();
        pieces.try_for_each(|sge| into.extend_from_slice(bytes_of(sge)).map_err(|_| INVALID))
    }
}

/// Passes a list of receives to `post`, in batches.
///
/// # Safety
/// The C contract of `ibv_post_recv`.
#[inline(never)]
unsafe fn post_recv_list(
    mut wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
    post: impl Fn(&[RecvWr<'_>]) -> core::result::Result<(), raw::BadRequest>,
) -> c_int {
    // SAFETY: the caller promises the list and its entries. The index of a refused receive is within
    // the part of the list that has been walked.
    unsafe {
        while !wr.is_null() {
            let (first, mut batch) = (wr, heapless::Vec::<_, BATCH>::new());
            while let Some(next) = wr.as_ref()
                && let Ok(sges) = sges(next.sg_list, next.num_sge)
                && batch.push(RecvWr { id: next.wr_id, sges }).is_ok()
            {
                wr = next.next;
            }
            if batch.is_empty() {
                return refuse(wr, bad_wr, INVALID);
            } else if let Err(bad) = post(&batch) {
                return refuse((0..bad.index).fold(first, |wr, _| (*wr).next), bad_wr, bad.into());
            }
        }
        0
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the C contract. Registered memory is the C program's, so Rust has no reference to it.
    unsafe {
        let raw = &Qp::from_c_unchecked(qp).raw;
        if let Some(single) = wr.as_ref().filter(|wr| wr.next.is_null())
            && let Ok(sges) = sges(single.sg_list, single.num_sge)
        {
            let posted = raw.post_recv(&[RecvWr { id: single.wr_id, sges }]);
            return posted.map_or_else(|bad| refuse(wr, bad_wr, bad.into()), |()| 0);
        }
        post_recv_list(wr, bad_wr, |batch| raw.post_recv(batch))
    }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the C contract. Registered memory is the C program's, so Rust has no reference to it.
    unsafe { post_recv_list(wr, bad_wr, |batch| Srq::from_c_unchecked(srq).raw.post_recv(batch)) }
}

/// Binds a type 1 window. The library chooses the new key, and stores it in the window's struct.
pub(super) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe {
        let (qp, window, bind) = (Qp::from_c(qp)?, Window::from_c(mw)?, read(bind)?);
        let mut request = SendWr::new(Opcode::BIND_WINDOW, Data::Registered(&[]));
        let rkey = window.next_rkey();
        (request.id, request.target) = (bind.wr_id, window.target(rkey, bind.bind_info)?);
        request.flags = SendFlags::from_bits_truncate(bind.send_flags as u8);
        post_requests(qp, &[request])?;
        (*mw).rkey = rkey;
        Ok(())
    })
}
