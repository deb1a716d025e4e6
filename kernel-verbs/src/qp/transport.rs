//! The transports, and the operations that each takes.

use kernel_verbs_abi::verbs::QpType;

use crate::request::operation;

/// Reliable connection.
pub enum RC {}
/// Unreliable connection.
pub enum UC {}
/// Unreliable datagram.
pub enum UD {}

mod sealed {
    pub trait Sealed<T = ()> {}
}

/// [`RC`], [`UC`] or [`UD`].
pub trait Transport: sealed::Sealed {
    /// Its code.
    const TYPE: QpType;
}

/// [`RC`] or [`UC`].
pub trait Connected: Transport + Supports<operation::Send> {}

/// The transport takes requests of kind `Op`.
#[diagnostic::on_unimplemented(message = "the transport `{Self}` has no such operation")]
pub trait Supports<Op>: sealed::Sealed<Op> {}

macro_rules! transports {
    ($($name:ident: $($op:ident)*;)*) => {$(
        impl sealed::Sealed for $name {}
        impl Transport for $name {
            const TYPE: QpType = QpType::$name;
        }
        $(impl sealed::Sealed<operation::$op> for $name {}
        impl Supports<operation::$op> for $name {})*
    )*};
}

transports! {
    RC: Send Write Window Reliable;
    UC: Send Write Window;
    UD: Datagram;
}

impl Connected for RC {}
impl Connected for UC {}
