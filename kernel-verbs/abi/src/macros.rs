//! Macros that declare the types which cross the boundary. The other side may send any bytes, so
//! every bit pattern of such a type is valid, and none has padding that could leak memory.

/// An enumeration in which unknown values stay representable. Each value has a phrase for people.
macro_rules! wire_enum {
    ($(#[$meta:meta])* pub struct $name:ident($repr:ty) {
        $($(#[$value_meta:meta])* $value:ident = $code:literal, $phrase:literal;)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name(pub $repr);

        impl $name {
            $(#[doc = concat!("\"", $phrase, "\".")] $(#[$value_meta])*
            pub const $value: Self = Self($code);)*

            /// The words that describe it.
            pub const fn phrase(self) -> &'static str {
                match self {
                    $(Self::$value => $phrase,)*
                    _ => "unknown",
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$value => f.pad(stringify!($value)),)*
                    Self(code) => write!(f, "{}({code})", stringify!($name)),
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$value => f.pad($phrase),)*
                    Self(code) => write!(f, "unknown ({code})"),
                }
            }
        }
    };
}

/// A set of flags that keeps unknown bits.
macro_rules! wire_flags {
    ($(#[$meta:meta])* pub struct $name:ident($repr:ty) { $($flags:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name($repr);

        bitflags::bitflags! { impl $name: $repr { $($flags)* } }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                if self.is_empty() { f.write_str("none") } else { bitflags::parser::to_writer(self, f) }
            }
        }
    };
}

/// Plain records in C layout.
macro_rules! wire_struct {
    ($($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}
