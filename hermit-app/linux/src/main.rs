//! The image that runs a Linux program.

#![no_std]
#![no_main]

hermit_app::entry!(hermit_app_linux::main);
