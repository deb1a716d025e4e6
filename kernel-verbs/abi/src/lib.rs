//! The boundary.
#![no_std]
