//! Has the C compiler compare layouts with a header.

use std::fmt::Display;
use std::format;
use std::io::Write;
use std::process::{Command, Stdio};
use std::string::String;

/// C source that consists of static assertions.
pub(crate) struct Check(String);

impl Check {
    pub fn new(header: &str) -> Self {
        Self(format!("#include <stddef.h>\n#include <{header}>\n"))
    }

    pub fn equal(&mut self, expression: &str, ours: impl Display) {
        self.0 += &format!("_Static_assert(({expression}) == {ours}, \"ours is {ours}\");\n");
    }

    pub fn size(&mut self, c_type: &str, size: usize) {
        self.equal(&format!("sizeof({c_type})"), size);
    }

    pub fn member(&mut self, c_type: &str, member: &str, offset: usize, size: usize) {
        if !member.is_empty() {
            self.equal(&format!("offsetof({c_type}, {member})"), offset);
            self.size(&format!("(({c_type} *)0)->{member}"), size);
        }
    }

    pub fn compile(self) {
        let mut cc = Command::new("cc");
        cc.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut cc = cc.spawn().expect("cc runs");
        cc.stdin.take().unwrap().write_all(self.0.as_bytes()).unwrap();
        let output = cc.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
