//! Who the program is.

use spin::Once;

/// Its process identifier, which is also that of its first thread. It is not 1, because some
/// programs then take themselves for `init`.
pub const PID: u32 = 2;
/// Its user and its group.
pub const USER: u32 = hermit_app_abi::files::OWNER;

static PATH: Once<&'static str> = Once::new();

pub fn set_path(path: &'static str) {
    PATH.call_once(|| path);
}

/// The file that it was loaded from.
pub fn path() -> &'static str {
    PATH.wait()
}

/// The last part of its path.
pub fn name() -> &'static str {
    path().rsplit('/').next().unwrap_or_default()
}
