//! The example guests.

use harness::*;

use crate::on_both_devices;

on_both_devices! {
    fn the_examples_do_what_they_say(device) {
        let guest = if device == "soft0" { "qemu" } else { "process" };
        for (example, arguments, output) in [
            ("hello", "world", "Hello, world\n"),
            ("ping-pong", "", "the message made 100 trips\n"),
            ("async-echo", "one two", "ONE\nTWO\n"),
        ] {
            assert_eq!(univerbs!("run @{example} -d {device} --guest {guest} -- {arguments}").success().stdout, output);
        }
    }
}

#[test]
fn multicast_finds_both_members() {
    assert_eq!(
        univerbs!("run @multicast -d soft0").success().stdout,
        "first is here\nsecond is here\n"
    );
}
