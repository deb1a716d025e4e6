//! The steps of a queue pair's set-up. The error state arrives at run time.

/// New, or reset.
pub enum Reset {}
/// It takes receives.
pub enum Init {}
/// Ready to receive.
pub enum Rtr {}
/// Ready to send.
pub enum Rts {}

/// Every state after [`Reset`].
pub trait TakesReceives {}
impl TakesReceives for Init {}
impl TakesReceives for Rtr {}
impl TakesReceives for Rts {}
