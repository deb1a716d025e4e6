//! Declarations of C libraries that are loaded at run time. A test holds each structure against the
//! real headers.
#![allow(non_camel_case_types)]

/// Structures, or their first fields, under their C names. A field whose name starts with `_` is
/// filler; one with `@ "path"` has that path in C.
macro_rules! c_structs {
    ($($extent:ident $name:ident { $($field:ident $(@ $path:literal)?: $type:ty),* $(,)? })*) => {
        $(#[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }

        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                // SAFETY: every field is a number, a pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        })*

        /// C expressions that are true if the structures are declared rightly.
        #[cfg(test)]
        pub fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(let name = stringify!($name);
            let relation = if stringify!($extent) == "whole" { "==" } else { ">=" };
            claims.push(format!("sizeof(struct {name}) {relation} {}", size_of::<$name>()));
            $(let path = [$($path,)? stringify!($field)][0];
            if !path.starts_with('_') {
                let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                claims.push(format!("offsetof(struct {name}, {path}) == {offset}"));
                claims.push(format!("sizeof(((struct {name} *)0)->{path}) == {size}"));
            })*)*
            claims
        }
    };
}

/// A table of functions, each at a pinned symbol version.
macro_rules! c_library {
    ($name:ident = $file:literal { $($version:literal fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $name {
            /// Loads the library, once and for good.
            pub fn load() -> Result<&'static Self, String> {
                static TABLE: std::sync::LazyLock<Result<$name, String>> = std::sync::LazyLock::new(|| {
                    let library = super::open_library($file)?;
                    Ok($name { $($function: {
                        let address = super::find_symbol(library, stringify!($function), $version)?;
                        // SAFETY: at this version the symbol has this signature.
                        unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) $(-> $result)?>(address) }
                    },)* })
                });
                TABLE.as_ref().map_err(Clone::clone)
            }
        }
    };
}

pub mod cm;
pub mod verbs;

use std::ffi::{CStr, CString, c_void};

fn open_library(file: &CStr) -> Result<*mut c_void, String> {
    // SAFETY: these libraries' initialisers are harmless.
    checked(unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) })
}

fn find_symbol(library: *mut c_void, name: &str, version: &CStr) -> Result<*mut c_void, String> {
    let name = CString::new(name).expect("an identifier has no zero byte");
    // SAFETY: `library` came from `dlopen`, and is never closed.
    checked(unsafe { libc::dlvsym(library, name.as_ptr(), version.as_ptr()) })
}

fn checked(address: *mut c_void) -> Result<*mut c_void, String> {
    if address.is_null() {
        // SAFETY: a call on this thread has just failed, so there is a message.
        return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into());
    }
    Ok(address)
}
