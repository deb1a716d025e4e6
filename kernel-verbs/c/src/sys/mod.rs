//! The types and constants of the C headers, under their C names.
//!
//! Each use of [`c_header`] also makes a test, in which the C compiler compares every size, offset
//! and value with the installed header.
#![allow(non_camel_case_types)]

#[cfg(test)]
pub(crate) mod check;
mod context;
mod device;
mod queues;
mod work;

pub(crate) use context::*;
pub(crate) use device::*;
pub(crate) use queues::*;
pub(crate) use work::*;

/// Declares constants and structs of one header. All zeros must be a valid value of each struct.
///
/// - `struct name = "C type"` names a C type other than `struct name`.
/// - `field = "a.b"` names another C member. With `""` the field is padding, and is not compared.
macro_rules! c_header {
    (
        $header:literal;
        $(const $constant:ident: $constant_type:ty = $value:expr;)*
        $($(#[$meta:meta])* struct $name:ident $(= $c_type:literal)? {
            $($field:ident $(= $member:literal)?: $type:ty,)*
        })*
    ) => {
        $(pub(crate) const $constant: $constant_type = $value;)*
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers, optional functions and
                    // aggregates of those, and zero is a value of each.
                    unsafe { core::mem::zeroed() }
                }
            }
        )*

        #[test]
        fn agrees_with_the_installed_header() {
            let mut check = $crate::sys::check::Check::new($header);
            $(check.equal(stringify!($constant), $constant);)*
            $(
                let c_type = [$($c_type,)? concat!("struct ", stringify!($name))][0];
                check.size(c_type, size_of::<$name>());
                $(check.member(
                    c_type,
                    [$($member,)? stringify!($field)][0],
                    core::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                );)*
            )*
            check.compile();
        }
    };
}
pub(crate) use c_header;
