//! Signals: what is to be done about each, which are pending, and entering and leaving handlers.

mod fault;
mod frame;
mod report;
mod state;
mod types;

pub use self::fault::on_exception;
pub use self::frame::{deliver, return_from_handler};
pub use self::report::Report;
pub use self::state::{
    add_thread, change_action, change_alternate_stack, change_mask, forget_timer, is_due, pending,
    raise, read_set, remove_thread, send, send_from_timer, take_pending, with_mask,
};
pub use self::types::{Info, Set, Target, is_signal};
